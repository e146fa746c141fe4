"""Splits token shards into documents.

An index or a second dimension may give the documents' bounds. Otherwise the shards are one stream,
in which a separator token divides the documents, and a document may run across files.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.inputs import token_files
from evalcache.leaks.inputs.sources import Source, natural_order
from evalcache.leaks.inputs.token_files import TokenFile
from evalcache.leaks.text.hashing import Indices

DEFAULT_BOS = 1
# A document of more tokens, or over more shards, means that the separator is the wrong token.
_LONGEST_DOCUMENT = 32 << 20
_MAX_SHARDS_PER_DOCUMENT = 16


class Documents(NamedTuple):
    """Some consecutive documents of a shard."""

    tokens: Any
    # Document n is tokens[bounds[n] : bounds[n + 1]], including its separator.
    bounds: Indices
    separator: int | None

    def without_separators(self) -> tuple[Indices, Indices]:
        """Return each document's start and length, leaving out a separator at either end."""
        starts, ends = self.bounds[:-1], self.bounds[1:]
        if self.separator is not None and len(self.tokens):
            opens = (self.tokens.take(starts, mode="clip") == self.separator) & (ends > starts)
            starts = np.where(opens, starts + 1, starts)
            closes = (self.tokens.take(ends - 1) == self.separator) & (ends > starts)
            ends = np.where(closes, ends - 1, ends)
        return starts, ends - starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard(Source):
    """A token file, which owns the documents that begin in it.

    It knows the files before and after it, so that a worker can read those documents by itself.
    """

    file: TokenFile = dataclasses.field(compare=False)
    separator: int | None = None
    # Whether the separator ends a document, and does not begin one.
    separator_ends: bool = False
    before: TokenFile | None = dataclasses.field(default=None, compare=False)
    after: Sequence[TokenFile] = dataclasses.field(default=(), compare=False)

    def documents(self, size: int) -> Iterator[Documents]:
        """Yield its documents, in groups of about `size` tokens."""
        file = self.file
        if file.index:
            bounds = token_files.read_index(file.index).bounds
            cuts = np.union1d(
                bounds.searchsorted(np.arange(0, file.count, size)), [0, len(bounds) - 1]
            )
            runs = file.read_arrays(np.diff(bounds[cuts]).tolist())
            for tokens, (first, last) in zip(runs, itertools.pairwise(cuts), strict=False):
                yield Documents(tokens, bounds[first : last + 1] - bounds[first], self.separator)
        elif file.width:
            for tokens in file.chunks(max(size // file.width, 1) * file.width):
                yield Documents(tokens, np.arange(0, len(tokens) + 1, file.width), self.separator)
        elif file.count:
            yield from self._stream(size)

    def _cuts(self, tokens: Any) -> Indices:
        """Return the positions in `tokens` at which a new document starts."""
        separators = np.flatnonzero(tokens == self.separator)
        return separators + 1 if self.separator_ends else separators

    def _stream(self, size: int) -> Iterator[Documents]:
        # Until the first cut, the tokens may belong to the last document of the shard before.
        owns_document = not self.before or (
            self.separator_ends and self.before.token(-1) == self.separator
        )
        unfinished: list[Any] = []
        for tokens in self.file.chunks(size):
            cuts = self._cuts(tokens)
            if not len(cuts):
                self._extend(unfinished, tokens)
                continue
            if owns_document:
                joined = np.concatenate([*unfinished, tokens[: cuts[-1]]])
            else:
                joined = tokens[cuts[0] : cuts[-1]]
            if len(joined):
                bounds = np.union1d([0], cuts - cuts[-1] + len(joined))
                yield Documents(joined, bounds, self.separator)
            owns_document, unfinished = True, [tokens[cuts[-1] :]]
        if owns_document and any(tokens.size for tokens in unfinished):
            joined = np.concatenate([*unfinished, *self._read_on(size)])
            yield Documents(joined, np.array([0, len(joined)]), self.separator)

    def _read_on(self, size: int) -> list[Any]:
        """Read the end of its last document from the shards that follow."""
        rest: list[Any] = []
        for tokens in (tokens for file in self.after for tokens in file.chunks(size)):
            if len(cuts := self._cuts(tokens)):
                return [*rest, tokens[: cuts[0]]]
            self._extend(rest, tokens)
        if len(self.after) == _MAX_SHARDS_PER_DOCUMENT:
            raise _no_separator(self, self.separator)
        return rest

    def _extend(self, document: list[Any], tokens: Any) -> None:
        document.append(tokens)
        if sum(map(len, document)) > _LONGEST_DOCUMENT:
            raise _no_separator(self, self.separator)


def _no_separator(source: Source, separator: int | None) -> InputError:
    which = "a special token" if separator is None else f"token {separator}"
    return InputError(
        f"The documents in {source.path} are not parted by {which}. Name the token that begins "
        "or ends each with: --bos N"
    )


def with_shards(
    sources: Iterable[Source], bos: int | None, special: Collection[int] | None
) -> list[Source]:
    """Return the sources, with each token file turned into a `Shard`.

    `bos` is the separator that the user gave. `special` has the tokenizer's special tokens, if
    there is a tokenizer.
    """
    found = {source: source for source in sources}
    files = [token_files.read_header(source) for source in found if source.format == "tokens"]

    def series(file: TokenFile) -> tuple[str, str, bool]:
        return file.source.series, file.dtype.str, bool(file.index or file.width or not file.count)

    files.sort(key=lambda file: (series(file), natural_order(file.source.path)))
    for (_, _, is_self_contained), members in itertools.groupby(files, series):
        if is_self_contained:
            shards = [Shard(**vars(file.source), file=file, separator=bos) for file in members]
        else:
            shards = _link_stream(list(members), bos, special)
        found |= {shard.file.source: shard for shard in shards}
    return list(found.values())


def _link_stream(
    files: list[TokenFile], bos: int | None, special: Collection[int] | None
) -> list[Shard]:
    """Return the shards of one stream, each with the separator and with its neighbours."""
    if bos is None and special is None:
        bos = DEFAULT_BOS
    separator = _find_separator(files, bos, special)
    if separator is None:
        return [Shard(**vars(file.source), file=file) for file in files]
    separator_ends = files[0].token(0) != separator and files[-1].token(-1) == separator
    return [
        Shard(
            **vars(file.source),
            file=file,
            separator=separator,
            separator_ends=separator_ends,
            before=files[n - 1] if n else None,
            after=files[n + 1 : n + 1 + _MAX_SHARDS_PER_DOCUMENT],
        )
        for n, file in enumerate(files)
    ]


def _find_separator(
    files: list[TokenFile], given: int | None, special: Collection[int] | None
) -> int | None:
    """Return the given separator, or else the first special token in the stream.

    If a short stream has no special token, return None: decoded text needs no separator.
    """
    wanted = list(special or ()) if given is None else [given]
    seen = 0
    for tokens in (tokens for file in files for tokens in file.chunks()):
        if len(places := np.flatnonzero(np.isin(tokens, wanted))):
            return int(tokens[places[0]])
        seen += len(tokens)
        if seen > 2 * token_files.CHUNK_TOKENS:
            raise _no_separator(files[0].source, given)
    if given is not None:
        raise _no_separator(files[0].source, given)
    return None
