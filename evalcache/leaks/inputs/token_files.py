"""Reads and writes token files: llm.c's `.bin`, Megatron's `.bin` with `.idx`, and `.npy`."""

import dataclasses
import math
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import EvalcacheError, InputError
from evalcache.leaks.inputs import storage
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.text.hashing import Indices

# The number of tokens that are read at a time.
CHUNK_TOKENS = 4 << 20
_LLMC_BYTES = 1024
_LLMC_TYPES = {struct.pack("<ii", 20240520, 1): "<u2", struct.pack("<ii", 20240801, 7): "<u4"}
# A Megatron index opens with its magic and version, the type of a token, and the numbers of
# sequences and of document bounds.
_INDEX = struct.Struct("<17sBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0" + struct.pack("<Q", 1)
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}


@dataclasses.dataclass(frozen=True)
class TokenFile:
    """Where the tokens are in a file, and their type. A Megatron file has an `index`."""

    source: Source
    dtype: np.dtype[Any]
    # The byte at which its tokens start, and how many there are.
    offset: int
    count: int
    # The length of a row, in an array of two dimensions.
    width: int = 0
    index: Source | None = None

    def chunks(self, size: int = CHUNK_TOKENS) -> Iterator[Any]:
        """Yield all its tokens, in arrays of `size`."""
        yield from self.read_arrays(min(size, self.count - at) for at in range(0, self.count, size))

    def read_arrays(self, sizes: Iterable[int], start: int = 0) -> Iterator[Any]:
        """Yield consecutive arrays of these sizes, beginning at token number `start`."""
        with self.source.open() as (file, _):
            file.seek(self.offset + start * self.dtype.itemsize)
            for size in sizes:
                yield np.frombuffer(file.read(size * self.dtype.itemsize), self.dtype)

    def token(self, position: int) -> int:
        """Return one token. A negative position counts from the end."""
        return int(next(self.read_arrays([1], position % self.count))[0])


class Index(NamedTuple):
    """The content of a Megatron `.idx` file."""

    dtype: np.dtype[Any]
    # The length of each sequence. Document n has the sequences from firsts[n] to firsts[n + 1].
    sizes: Any
    firsts: Any

    @property
    def bounds(self) -> Indices:
        """The token at which each document starts, and the end of the last."""
        ends = np.concatenate([[0], np.cumsum(self.sizes, dtype=np.intp)])
        return ends.take(np.asarray(self.firsts, np.intp))


def read_header(source: Source) -> TokenFile:
    """Read a token file's header or index, and check it against the file's size."""
    found = (
        _read_npy_header(source)
        if source.path.lower().endswith(".npy")
        else _read_bin_header(source)
    )
    size = source.stamp.size - found.offset
    if size != found.count * found.dtype.itemsize:
        raise InputError(
            f"The {'index' if found.index else 'header'} of {source.path} promises "
            f"{found.count:,} tokens, and it has {size:,} bytes of them. Copy or write it again."
        )
    return found


def _read_npy_header(source: Source) -> TokenFile:
    with source.open() as (file, _):
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, by_column, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, by_column, dtype = np.lib.format.read_array_header_2_0(file)
        except ValueError as error:
            raise InputError(
                f"{source.path} has no NumPy header, which would tell the size of a token. "
                "Save it with numpy.save."
            ) from error
        if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
            order = ", by column" if by_column else ""
            raise InputError(
                f"{source.path} is not a token shard: it holds {dtype} in the shape {shape}"
                f"{order}. To leave it unchecked, add: --exclude GLOB"
            )
        width = shape[1] if len(shape) == 2 else 0
        return TokenFile(source, dtype, file.tell(), math.prod(shape), width)


def _read_bin_header(source: Source) -> TokenFile:
    path = source.path[: -len(".bin")] + ".idx"
    if stamp := storage.stamp_of(path):
        index = Source(path, "index").with_stamp(stamp)
        dtype, sizes, _ = read_index(index)
        return TokenFile(source, dtype, 0, int(sizes.sum(dtype=np.int64)), index=index)
    with source.open() as (file, _):
        start = file.read(_LLMC_BYTES)
    if len(start) < _LLMC_BYTES or start[:8] not in _LLMC_TYPES:
        raise InputError(
            f"{source.path} is not a token shard: it has neither llm.c's header nor an .idx file "
            "beside it. Save bare tokens with numpy.save, or add: --exclude GLOB"
        )
    count = int.from_bytes(start[8:12], "little")
    return TokenFile(source, np.dtype(_LLMC_TYPES[start[:8]]), _LLMC_BYTES, count)


def read_index(source: Source) -> Index:
    """Read and check a Megatron `.idx` file."""
    with source.open() as (file, _):
        data = file.read()
    magic, code, count, bounds = _INDEX.unpack_from(data.ljust(_INDEX.size))
    is_whole = len(data) >= _INDEX.size + 12 * count + 8 * bounds
    if magic == _INDEX_MAGIC and code in _INDEX_TYPES and is_whole:
        dtype = np.dtype(_INDEX_TYPES[code])
        sizes = np.frombuffer(data, "<i4", count, _INDEX.size)
        starts = np.frombuffer(data, "<i8", count, _INDEX.size + 4 * count)
        firsts = np.frombuffer(data, "<i8", bounds, _INDEX.size + 12 * count)
        if np.array_equal(starts, _byte_starts(sizes, dtype)) and (sizes >= 0).all():
            return Index(dtype, sizes, np.union1d(firsts.clip(0, count), [0, count]))
    raise InputError(f"{source.path} is not a whole Megatron index. Copy or write it again.")


def _byte_starts(sizes: Any, dtype: np.dtype[Any]) -> Any:
    return (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize


def write_tokens(file: Any, like: TokenFile, runs: Iterable[Any]) -> None:
    """Write arrays of tokens to a seekable file, in the format of `like`."""
    file.write(_header(like, 0))
    count = 0
    for tokens in runs:
        count += len(tokens)
        file.write(tokens.tobytes())
    file.seek(0)
    file.write(_header(like, count))


def _header(like: TokenFile, count: int) -> bytes:
    if like.index:
        return b""
    if like.source.path.lower().endswith(".npy"):
        shape = (count // like.width, like.width) if like.width else (count,)
        about = {"descr": like.dtype.str, "fortran_order": False, "shape": shape}
        # The header is written again once the count is known, so its length must not change.
        text = repr(about).ljust(117).encode() + b"\n"
        return np.lib.format.magic(1, 0) + struct.pack("<H", len(text)) + text
    if count >= 2**31:
        raise EvalcacheError("One shard cannot hold so many tokens. Name a folder instead.")
    [magic] = [magic for magic, dtype in _LLMC_TYPES.items() if like.dtype == dtype]
    return (magic + struct.pack("<i", count)).ljust(_LLMC_BYTES, b"\0")


def write_index(path: Path, source: Source, removed: Iterable[int]) -> None:
    """Write a copy of the Megatron index `source`, without the `removed` documents."""
    dtype, sizes, firsts = read_index(source)
    lengths = np.diff(firsts)
    kept = np.ones(len(lengths), bool)
    kept[list(removed)] = False
    sizes = sizes[np.repeat(kept, lengths)]
    firsts = np.concatenate([[0], np.cumsum(lengths[kept])]).astype("<i8")
    [code] = [code for code, name in _INDEX_TYPES.items() if dtype == name]
    arrays = (sizes, _byte_starts(sizes, dtype), firsts)
    start = _INDEX.pack(_INDEX_MAGIC, code, len(sizes), len(firsts))
    path.write_bytes(start + b"".join(array.tobytes() for array in arrays))
