"""Token shards: a header of 256 int32, then uint16 tokens. Documents run on into the next shard."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.inputs.sources import Source, natural_order, reading
from evalcache.leaks.words import Places, Symbols

_MAGIC, _VERSION, _HEADER_BYTES = 20240520, 1, 1024
_PIECE = 4 << 20
TOKEN = np.dtype("<u2")


def header(count: int) -> bytes:
    return np.array([_MAGIC, _VERSION, count], "<i4").tobytes().ljust(_HEADER_BYTES, b"\0")


def whole_documents(sources: Sequence[Source], bos: int) -> Iterator[tuple[Source, Any]]:
    """Runs of whole documents, each under the shard in which they begin."""
    ordered = sorted(sources, key=lambda source: (source.series, natural_order(source.path)))
    for _, series in itertools.groupby(ordered, lambda source: source.series):
        yield from _series(list(series), bos)


def _series(sources: list[Source], bos: int) -> Iterator[tuple[Source, Any]]:
    home, has_bos = sources[0], False
    unfinished: list[Any] = []
    for source in sources:
        for tokens in _pieces(source):
            starts = np.flatnonzero(tokens == bos)
            if not len(starts):
                unfinished.append(tokens)
                if not has_bos and len(unfinished) > 1 and len(tokens) == _PIECE:
                    raise _no_bos(source, bos)
                continue
            yield from _filled(home, np.concatenate([*unfinished, tokens[: starts[0]]]))
            yield from _filled(source, tokens[starts[0] : starts[-1]])
            home, has_bos, unfinished = source, True, [tokens[starts[-1] :]]
    if unfinished and not has_bos:
        raise _no_bos(home, bos)
    if unfinished:
        yield home, np.concatenate(unfinished)


def _filled(source: Source, tokens: Any) -> list[tuple[Source, Any]]:
    return [(source, tokens)] if len(tokens) else []


def _no_bos(source: Source, bos: int) -> InputError:
    return InputError(
        f"No document in {source.path} begins with token {bos}. Name the right one with: --bos N"
    )


def _pieces(source: Source) -> Iterator[Any]:
    with reading(source.path), Path(source.path).open("rb") as file:
        start = file.read(_HEADER_BYTES)
        if len(start) < _HEADER_BYTES or start[:8] != header(0)[:8]:
            raise InputError(
                f"{source.path} is not a token shard: its header must begin with {_MAGIC}, "
                f"{_VERSION} and the number of tokens."
            )
        count = int.from_bytes(start[8:12], "little")
        size = Path(source.path).stat().st_size - _HEADER_BYTES
        if size != count * TOKEN.itemsize:
            raise InputError(
                f"The header of {source.path} promises {count:,} tokens, and {size:,} bytes "
                "follow it. Copy or write the shard again."
            )
        while len(tokens := np.fromfile(file, TOKEN, _PIECE)):
            yield tokens


def first_token(source: Source) -> int | None:
    return next((int(tokens[0]) for tokens in _pieces(source)), None)


def documents(tokens: Any, bos: int) -> tuple[Places, Places]:
    """Where each document's own tokens start, and how many they are."""
    marks = np.flatnonzero(tokens == bos)
    if len(tokens) and tokens[0] != bos:  # The first shard begins inside a document.
        marks = np.concatenate([[-1], marks])
    return marks + 1, np.diff(marks, append=len(tokens)) - 1


def to_symbols(runs: Sequence[Any], bos: int) -> Symbols:
    sizes = [documents(tokens, bos)[1] for tokens in runs]
    values = np.concatenate([np.empty(0, TOKEN), *(tokens[tokens != bos] for tokens in runs)])
    return Symbols(values, np.cumsum(np.concatenate([[0], *sizes])))
