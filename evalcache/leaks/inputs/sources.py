"""Finds the files behind a path, a folder or a glob, and opens them."""

import contextlib
import dataclasses
import glob
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from evalcache.errors import InputError

_FORMATS = {
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv",
    ".parquet": "parquet", ".txt": "text", ".text": "text", ".md": "text", ".bin": "tokens",
}  # fmt: skip
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
# What lies beside the rows in a data set's folder.
_NOT_DATA = re.compile(
    r"\..*|_[a-z_]+|(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json|state\.json",
    re.IGNORECASE,
)
KINDS = "JSONL, JSON, CSV, TSV, parquet, .txt or .bin; all but parquet and .bin also as .gz or .zst"


@dataclasses.dataclass(frozen=True)
class Source:
    path: str
    format: str
    codec: str | None

    @staticmethod
    def of(path: str) -> "Source | None":
        name = Path(path.lower())
        codec = _CODECS.get(name.suffix)
        kind = _FORMATS.get(Path(name.stem).suffix if codec else name.suffix)
        is_known = kind and not (codec and kind in ("parquet", "tokens"))
        return Source(path, kind, codec) if kind and is_known else None

    @property
    def series(self) -> str:
        """The same for the shards that one sequence of documents runs through."""
        return re.sub(r"\d+(?=\D*$)", "#", self.path)

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[io.BufferedReader, Any]]:
        """Its content, and the file beneath, which tells how far reading has come."""
        with reading(self.path), pa.OSFile(os.fsencode(self.path)) as file:
            stream = pa.CompressedInputStream(file, self.codec) if self.codec else file
            yield io.BufferedReader(stream), file


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise not_utf8(path) from error
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def not_utf8(path: str) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def find_sources(given: str, warnings: list[str], default: str = "") -> list[Source]:
    """`default` is the format of a file that is named itself, if its name tells none."""
    path = os.path.expanduser(given)  # noqa: PTH111
    if Path(path).is_file() and not _holds_no_tokens(path):
        if Source.of(path) or default:
            return [Source.of(path) or Source(path, default, None)]
        raise InputError(f"The name of {given} does not tell its format. Give {KINDS}.")
    if Path(path).exists() and not (Path(path).is_dir() or Path(path).is_file()):
        raise InputError(f"{given} is not a file or a folder. Save it as a file first.")
    matches = [path] if Path(path).exists() else glob.glob(path, recursive=True)  # noqa: PTH207
    if not matches:
        raise InputError(f"There is no file {given}. Check the path.")
    files = {file for match in matches for file in _files_in(match)}
    files = {file for file in files if not _holds_no_tokens(file)}
    found = {file: Source.of(file) for file in sorted(files, key=natural_order)}
    if skipped := [file for file, source in found.items() if not source]:
        warnings.append(
            f"Files of unknown format were not read: {len(skipped):,}, such as {skipped[0]}."
        )
    return [source for source in found.values() if source]


def _files_in(path: str) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    if not Path(path).is_dir():
        yield from [] if _NOT_DATA.fullmatch(Path(path).name) else [path]
        return
    seen = set()
    for folder, subfolders, names in os.walk(path, onerror=refuse, followlinks=True):
        is_new = (real := Path(folder).resolve()) not in seen
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if is_new and not name.startswith("."))
        yield from (str(Path(folder, n)) for n in names if is_new and not _NOT_DATA.fullmatch(n))


def _holds_no_tokens(path: str) -> bool:
    return Path(path).match("*_bytes_*.bin")


def natural_order(path: str) -> list[Any]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", path))]
