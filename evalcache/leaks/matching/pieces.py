"""Finds the copies of items, whatever stands between their fields or turns in a training row."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks import lines, signs
from evalcache.leaks.matching.copies import Copies
from evalcache.leaks.matching.sieve import Sieve
from evalcache.leaks.matching.targets import Targets, Way
from evalcache.leaks.matching.texts import Texts
from evalcache.leaks.words import SHORTEST_WORDS

Span = tuple[int, int]
# Anchors are searched for in classes of at least so many words. The longer, the quicker.
_CLASSES = (SHORTEST_WORDS, SHORTEST_WORDS // 2, 1)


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
        self._signs: dict[int, signs.Signs] = {}
        classes: dict[int, dict[int, list[Way]]] = defaultdict(lambda: defaultdict(list))
        short = []
        for way in targets.ways:
            for anchor in way.anchors:
                size = targets.size(anchor)
                if size >= SHORTEST_WORDS or (way.is_short and not way.needed[1:]):
                    classes[next(n for n in _CLASSES if size >= n)][anchor].append(way)
                else:
                    short.append((anchor, way))
        self._searches = [
            (Copies(targets.symbols.only(list(ways)), shortest), list(ways.items()))
            for shortest, ways in classes.items()
        ]
        self._short = Sieve(targets, short) if short else None

    def find(self, texts: Texts) -> Iterator[Match]:
        for start, anchor, way in self._anchors(texts):
            end = start + self._targets.size(anchor)
            is_within = texts.flows or texts.row_of(start) == texts.row_of(end - 1)
            if is_within and (match := self._match(way, anchor, (start, end), texts)):
                yield match

    def _anchors(self, texts: Texts) -> Iterator[tuple[int, int, Way]]:
        for copies, anchors in self._searches:
            for start, _, numbers in copies.within(texts.values):
                for anchor, ways in map(anchors.__getitem__, numbers):
                    yield from ((start, anchor, way) for way in ways)
        for start, anchor, way in self._short.places(texts) if self._short else ():
            if texts.has(self._targets.words[anchor], start):
                yield start, anchor, way

    def _match(self, way: Way, anchor: int, span: Span, texts: Texts) -> Match | None:
        # Symbols are costly to compare, so they come last, unless they rule out most ways.
        is_checked = anchor in self._targets.telling
        if is_checked and not self._says_the_same(anchor, texts, span[0]):
            return None
        if way.edited and not self._has_nearly(way, span, texts):
            return None
        held = {anchor: span}
        for piece in way.needed:
            if not (found := held.get(piece) or self._place(piece, way, span, texts)):
                return None
            held[piece] = found
        for piece, _ in way.optional:
            if found := held.get(piece) or self._place(piece, way, span, texts):
                held[piece] = found
        if sum(weight for piece, weight in way.optional if piece in held) < way.lack:
            return None
        spans = list(held.values())
        is_exact = all(texts.is_whole(*each) for each in spans) or _fill_a_text(spans, texts)
        if way.is_short and not (is_exact or self._are_lines(way, held, texts)):
            return None
        if way.is_short and not spans[1:] and texts.is_label(span[0]):
            return None
        if not (is_checked or self._says_the_same(anchor, texts, span[0])):
            return None
        if not self._has_figures(way, span, texts):
            return None
        kind = "near" if way.is_part else "exact" if is_exact else "contained"
        return Match(way.item, kind, spans, bool(way.edited) or not way.is_part)

    def _are_lines(self, way: Way, held: dict[int, Span], texts: Texts) -> bool:
        # A row with the item's own options is a copy, so options here belong to another question.
        if way.is_part and lines.lists_options(texts.text_at(min(held.values())[0])):
            return False
        return all(
            texts.is_whole(*span) or texts.is_a_line(*span, self._targets.texts[piece])
            for piece, span in held.items()
        )

    def _says_the_same(self, piece: int, texts: Texts, start: int) -> bool:
        targets, theirs = self._targets, texts.text_at(start)
        ours, size = targets.texts[piece], targets.size(piece)
        # Most copies are the same to the letter, and their words need not be located.
        is_closed = size >= SHORTEST_WORDS and (ours[-1] in ".?" or ours[-1].isalnum())
        if piece not in targets.telling and (ours in theirs if is_closed else ours == theirs):
            return True
        if piece not in self._signs:
            self._signs[piece] = signs.Signs(
                ours, targets.telling.get(piece, {}), targets.sequels.get(piece, "")
            )
        return self._signs[piece].agree(texts.gaps(start, start + size))

    def _has_figures(self, way: Way, anchor: Span, texts: Texts) -> bool:
        if not way.figures:
            return True
        gaps = texts.gaps(*texts.around(*anchor, self._targets.reach(way)))
        return all(signs.has_figure(gaps, self._targets.texts[piece]) for piece in way.figures)

    def _has_nearly(self, way: Way, anchor: Span, texts: Texts) -> bool:
        ours = np.frombuffer(b"".join(self._targets.words[p] for p in way.edited), np.uint64)
        theirs = texts.values[slice(*texts.around(*anchor, self._targets.reach(way)))]
        return len(set(ours.tolist()).difference(theirs.tolist())) <= 1

    def _place(self, piece: int, way: Way, anchor: Span, texts: Texts) -> Span | None:
        """Short texts could stand in one row by chance, so they must be close, or whole fields."""
        words, size = self._targets.words[piece], self._targets.size(piece)
        is_firm = not texts.flows and (
            anchor[1] - anchor[0] >= SHORTEST_WORDS or texts.is_whole(*anchor)
        )
        is_free = is_firm and self._targets.lengths[piece] >= SHORTEST_WORDS
        low, high = texts.around(
            *anchor, len(texts.values) if is_free else self._targets.reach(way)
        )
        starts = itertools.chain(
            texts.parts_that_are(words, anchor[0]) if is_firm else (),
            texts.places_of(words, anchor[1], high),
            texts.places_of(words, low, high),
        )
        return next(
            ((at, at + size) for at in starts if self._says_the_same(piece, texts, at)), None
        )


def _fill_a_text(spans: Sequence[Span], texts: Texts) -> bool:
    start, end = min(spans)[0], max(end for _, end in spans)
    return end - start <= sum(b - a for a, b in spans) and texts.is_whole(start, end)
