"""Finds the copies of items, whatever stands between their fields or turns in a training row."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks import signs
from evalcache.leaks.matching.copies import Copies
from evalcache.leaks.matching.targets import Targets, Way
from evalcache.leaks.matching.texts import Texts
from evalcache.leaks.words import SHORTEST_WORDS, Symbols, ranges

# Room for the labels and instructions around a piece.
_SLACK = 8

Span = tuple[int, int]


class Match(NamedTuple):
    item: int
    kind: str
    spans: list[Span]
    # Else it is only a part of one.
    is_a_copy: bool


class Pieces:
    """One piece of a copy is searched for, and the others only where that one stands."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._signs: dict[int, list[int]] = {}
        groups: dict[str, dict[int, list[Way]]] = defaultdict(lambda: defaultdict(list))
        for way in targets.ways:
            for anchor in way.anchors:
                is_long = len(targets.words[anchor]) >= 8 * SHORTEST_WORDS
                is_alone = way.is_short and not way.needed[1:]
                groups["whole" if is_alone else "long" if is_long else "short"][anchor].append(way)
        values, bounds = targets.symbols
        self._searches = []
        for name, ways in groups.items():
            anchors = np.fromiter(ways, np.intp)
            sizes = np.diff(bounds)[anchors]
            symbols = Symbols(
                values[ranges(bounds[anchors], sizes)], np.append(0, np.cumsum(sizes))
            )
            copies = Copies(symbols, 1 if name == "short" else SHORTEST_WORDS)
            self._searches.append((name == "whole", copies, list(ways.items())))

    def find(self, texts: Texts) -> Iterator[Match]:
        for is_whole, copies, anchors in self._searches:
            found = _whole(copies, texts) if is_whole else copies.within(texts.values)
            for start, end, numbers in found:
                if texts.flows or texts.row_of(start) == texts.row_of(end - 1):
                    for anchor, ways in map(anchors.__getitem__, numbers):
                        if self._says_the_same(anchor, texts, start):
                            matches = (
                                self._match(way, anchor, (start, end), texts) for way in ways
                            )
                            yield from filter(None, matches)

    def _says_the_same(self, piece: int, texts: Texts, start: int) -> bool:
        if piece not in self._signs:
            self._signs[piece] = signs.signs_of(self._targets.texts[piece])
        end = start + len(self._targets.words[piece]) // 8
        return signs.agree(self._signs[piece], texts.signs(start, end))

    def _match(self, way: Way, anchor: int, span: Span, texts: Texts) -> Match | None:
        held = {anchor: span}
        place = functools.partial(self._place, way, span, texts)
        for piece in way.needed:
            if not (found := held.get(piece) or place(piece)):
                return None
            held[piece] = found
        held |= {
            piece: found
            for piece, _ in way.optional
            if piece not in held and (found := place(piece))
        }
        if sum(weight for piece, weight in way.optional if piece in held) < way.lack:
            return None
        spans = list(held.values())
        is_exact = all(texts.is_whole(*each) for each in spans) or _fill_a_text(spans, texts)
        if way.is_short and (not is_exact or (not spans[1:] and texts.is_label(span[0]))):
            return None
        if way.edited and not self._has_nearly(way, span, texts):
            return None
        kind = "near" if way.is_part else "exact" if is_exact else "contained"
        return Match(way.item, kind, spans, bool(way.edited) or not way.is_part)

    def _reach(self, way: Way) -> int:
        return self._targets.sizes[way.item] + _SLACK * (len(way.needed) + len(way.optional))

    def _has_nearly(self, way: Way, anchor: Span, texts: Texts) -> bool:
        ours = np.frombuffer(
            b"".join(self._targets.words[piece] for piece in way.edited), np.uint64
        )
        theirs = texts.values[slice(*texts.around(*anchor, self._reach(way)))]
        return len(set(ours.tolist()).difference(theirs.tolist())) <= 1

    def _place(self, way: Way, anchor: Span, texts: Texts, piece: int) -> Span | None:
        """A short piece could stand anywhere by chance, so it must be close, or a whole field."""
        words = self._targets.words[piece]
        size = len(words) // 8
        reach = size + self._reach(way)
        is_long = self._targets.lengths[piece] >= SHORTEST_WORDS
        low, high = texts.around(
            *anchor, len(texts.values) if is_long and not texts.flows else reach
        )
        starts = (
            texts.parts_that_are(words, anchor[0]),
            texts.places_of(words, anchor[1], high),
            texts.places_of(words, low, high),
        )
        found = (
            start for each in starts for start in each if self._says_the_same(piece, texts, start)
        )
        return next(((start, start + size) for start in found), None)


def _whole(copies: Copies, texts: Texts) -> Iterator[tuple[int, int, list[int]]]:
    for bounds in (
        [texts.parts] if len(texts.rows) == len(texts.parts) else [texts.parts, texts.rows]
    ):
        for number, anchors in copies.equal(texts.values, bounds[:-1], np.diff(bounds)):
            yield int(bounds[number]), int(bounds[number + 1]), anchors


def _fill_a_text(spans: Sequence[Span], texts: Texts) -> bool:
    start, end = min(spans)[0], max(end for _, end in spans)
    return end - start <= sum(b - a for a, b in spans) and texts.is_whole(start, end)
