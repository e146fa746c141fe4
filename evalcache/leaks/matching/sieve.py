"""Finds the few places where a short piece stands among the other pieces of its item.

An option such as "12" is all over a corpus, far too often to look at each place in Python.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from evalcache.leaks.matching.lookup import Lookup
from evalcache.leaks.matching.targets import Targets, Way
from evalcache.leaks.matching.texts import Texts
from evalcache.leaks.words import SHORTEST_WORDS, Hashes, Places, combined, grams_of, ranges

# The text is cut into stretches, and a table notes which words and pairs of words each may have.
_STRETCH = 128
_WIDEST = _STRETCH - SHORTEST_WORDS
_TABLE_BITS = 22
_NEEDED = 1e6


class Sieve:
    """It lets too many through, but never too few."""

    def __init__(self, targets: Targets, anchored: Sequence[tuple[int, Way]]) -> None:
        self._anchored = anchored
        values, bounds = targets.symbols
        anchors = np.array([anchor for anchor, _ in anchored], np.intp)
        self._sizes = np.diff(bounds)[anchors]
        # An anchor is looked up by the word that is rarest in the eval sets.
        _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
        rarity = counts[group]
        self._offsets = np.array([rarity[bounds[a] : bounds[a + 1]].argmin() for a in anchors])
        self._lookup = Lookup(values[bounds[anchors] + self._offsets])
        # Each piece has a witness: its last two words, or its only one.
        ends = np.maximum(bounds[1:], 1)
        pairs = combined([values[np.maximum(ends - 2, 0)], values[ends - 1]])
        witnesses = np.where(np.diff(bounds) > 1, pairs, values[ends - 1])
        self._own = witnesses[anchors]
        weighted = [_weights(way) if targets.reach(way) <= _WIDEST else {} for _, way in anchored]
        self._witnesses = witnesses[np.array([p for each in weighted for p in each], np.intp)]
        self._weights = np.array([weight for each in weighted for weight in each.values()])
        self._bounds = np.cumsum([0, *map(len, weighted)])
        least = [_NEEDED * len(set(way.needed)) + way.lack for _, way in anchored]
        self._least = np.where(np.diff(self._bounds) > 0, least, 0)

    def places(self, texts: Texts) -> Iterator[tuple[int, int, Way]]:
        """Where an anchor may start, with that anchor and its way."""
        values = texts.values
        at, numbers = self._lookup.find(values)
        if not len(at):
            return
        table = np.zeros(1 << _TABLE_BITS, bool)
        stretches = np.arange(len(values)) // _STRETCH
        table[_slots(values, stretches)] = True
        table[_slots(grams_of(values, 2), stretches[1:])] = True
        starts = at - self._offsets[numbers]
        ends = starts + self._sizes[numbers]
        fits = (starts >= 0) & table[_slots(self._own[numbers], (ends - 1) // _STRETCH)]
        starts, ends, numbers = starts[fits], ends[fits], numbers[fits]

        counts = np.diff(self._bounds)[numbers]
        owners, each = (
            np.repeat(np.arange(len(numbers)), counts),
            ranges(self._bounds[numbers], counts),
        )
        witnesses, middle = self._witnesses[each], starts[owners] // _STRETCH
        is_close = np.any([table[_slots(witnesses, middle + step)] for step in (-1, 0, 1)], axis=0)
        weights = np.bincount(owners, self._weights[each] * is_close, len(numbers))
        # Beside a whole field, the other fields of the row count however far they are.
        is_edge = np.zeros(len(values) + self._sizes.max() + 1, bool)
        is_edge[texts.parts] = True
        passes = (weights >= self._least[numbers]) | (is_edge[starts] & is_edge[ends])
        for start, number in sorted(
            zip(starts[passes].tolist(), numbers[passes].tolist(), strict=True)
        ):
            yield start, *self._anchored[number]


def _weights(way: Way) -> dict[int, float]:
    return dict(way.optional) | dict.fromkeys(way.needed, _NEEDED)


def _slots(hashes: Hashes, stretches: Places) -> Places:
    return (combined([hashes, stretches]) >> np.uint64(64 - _TABLE_BITS)).view(np.intp)
