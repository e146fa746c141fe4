"""The documents in token shards. In a stream, a token parts them, and they run across files."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.inputs import token_files
from evalcache.leaks.inputs.sources import Source, natural_order
from evalcache.leaks.inputs.token_files import TokenFile
from evalcache.leaks.words import Places

DEFAULT_BOS = 1
_LONGEST_DOCUMENT = 32 << 20
_SHARDS_FOR_A_DOCUMENT = 16


class Documents(NamedTuple):
    tokens: Any
    # Document n is tokens[bounds[n] : bounds[n + 1]], with the token that parts it from others.
    bounds: Places
    marker: int | None

    def own(self) -> tuple[Places, Places]:
        """Where each document starts and how long it is, without that token."""
        starts, ends = self.bounds[:-1], self.bounds[1:]
        if self.marker is not None and len(self.tokens):
            starts = starts + (
                (self.tokens.take(starts, mode="clip") == self.marker) & (ends > starts)
            )
            ends = ends - ((self.tokens.take(ends - 1) == self.marker) & (ends > starts))
        return starts, ends - starts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard(Source):
    """Holds the documents that begin in it, and knows enough to read them by itself."""

    file: TokenFile = dataclasses.field(compare=False)
    marker: int | None = None
    # Whether the marker ends a document, rather than begins one.
    is_closed: bool = False
    before: TokenFile | None = dataclasses.field(default=None, compare=False)
    after: Sequence[TokenFile] = dataclasses.field(default=(), compare=False)

    def documents(self, size: int) -> Iterator[Documents]:
        """In runs of about that many tokens."""
        file = self.file
        if file.index:
            bounds = token_files.read_index(file.index).bounds
            cuts = np.union1d(
                bounds.searchsorted(np.arange(0, file.count, size)), [0, len(bounds) - 1]
            )
            runs = file.stretches(np.diff(bounds[cuts]).tolist())
            for tokens, (first, last) in zip(runs, itertools.pairwise(cuts), strict=False):
                yield Documents(tokens, bounds[first : last + 1] - bounds[first], self.marker)
        elif file.width:
            for tokens in file.pieces(max(size // file.width, 1) * file.width):
                yield Documents(tokens, np.arange(0, len(tokens) + 1, file.width), self.marker)
        elif file.count:
            yield from self._stream(size)

    def _cuts(self, tokens: Any) -> Places:
        return np.flatnonzero(tokens == self.marker) + self.is_closed

    def _stream(self, size: int) -> Iterator[Documents]:
        is_begun = not self.before or (self.is_closed and self.before.token(-1) == self.marker)
        open_one: list[Any] = []
        for tokens in self.file.pieces(size):
            cuts = self._cuts(tokens)
            if not len(cuts):
                self._extend(open_one, tokens)
                continue
            start = 0 if is_begun else cuts[0]
            joined = np.concatenate([*open_one * is_begun, tokens[start : cuts[-1]]])
            if len(joined):
                bounds = np.union1d([0], cuts - cuts[-1] + len(joined))
                yield Documents(joined, bounds, self.marker)
            is_begun, open_one = True, [tokens[cuts[-1] :]]
        if is_begun and any(tokens.size for tokens in open_one):
            joined = np.concatenate([*open_one, *self._rest(size)])
            yield Documents(joined, np.array([0, len(joined)]), self.marker)

    def _rest(self, size: int) -> list[Any]:
        """The end of its last document, in the shards that follow."""
        rest: list[Any] = []
        for tokens in (tokens for file in self.after for tokens in file.pieces(size)):
            if len(cuts := self._cuts(tokens)):
                return [*rest, tokens[: cuts[0]]]
            self._extend(rest, tokens)
        if len(self.after) == _SHARDS_FOR_A_DOCUMENT:
            raise _no_marker(self, self.marker)
        return rest

    def _extend(self, document: list[Any], tokens: Any) -> None:
        document.append(tokens)
        if sum(map(len, document)) > _LONGEST_DOCUMENT:
            raise _no_marker(self, self.marker)


def _no_marker(source: Source, marker: int | None) -> InputError:
    which = "a special token" if marker is None else f"token {marker}"
    return InputError(
        f"The documents in {source.path} are not parted by {which}. Name the token that begins "
        "or ends each with: --bos N"
    )


def with_shards(
    sources: Iterable[Source], bos: int | None, special: Collection[int] | None
) -> list[Source]:
    """Turns each token file into a `Shard`. `special` are the special tokens of a tokenizer."""
    found = {source: source for source in sources}
    files = [token_files.inspect(source) for source in found if source.format == "tokens"]

    def series(file: TokenFile) -> tuple[str, str, bool]:
        return file.source.series, file.dtype.str, bool(file.index or file.width or not file.count)

    files.sort(key=lambda file: (series(file), natural_order(file.source.path)))
    for (*_, is_apart), members in itertools.groupby(files, series):
        run = list(members)
        marker = DEFAULT_BOS if bos is None and special is None else bos
        marker = None if is_apart and bos is None else marker
        marker = marker if is_apart else _marker(run, marker, special)
        is_closed = not is_apart and run[0].token(0) != marker == run[-1].token(-1)
        for n, file in enumerate(run):
            is_linked = not is_apart and marker is not None
            found[file.source] = Shard(
                **vars(file.source),
                file=file,
                marker=marker,
                is_closed=is_closed,
                before=run[n - 1] if n and is_linked else None,
                after=run[n + 1 :][: _SHARDS_FOR_A_DOCUMENT * is_linked],
            )
    return list(found.values())


def _marker(run: list[TokenFile], given: int | None, special: Collection[int] | None) -> int | None:
    """The one that was given, or the first special token. Decoded text can do without."""
    wanted = list(special or ()) if given is None else [given]
    seen = 0
    for tokens in (tokens for file in run for tokens in file.pieces()):
        if len(places := np.flatnonzero(np.isin(tokens, wanted))):
            return int(tokens[places[0]])
        if (seen := seen + len(tokens)) > 2 * token_files.PIECE:
            raise _no_marker(run[0].source, given)
    if given is not None:
        raise _no_marker(run[0].source, given)
    return None
