"""Finds the few places where a short anchor stands among the other pieces of its item.

An anchor is the text of a `MatchRule` that is searched for. A short one, such as the option "12",
is all over a corpus, far too often to check each place in Python. This filter drops most of those
places with NumPy.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from evalcache.leaks.matching.block_words import BlockWords
from evalcache.leaks.matching.hash_index import HashIndex
from evalcache.leaks.matching.rules import MatchRule
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.text.hashing import (
    Hashes,
    Indices,
    combine_hashes,
    concat_ranges,
    ngram_hashes,
)
from evalcache.leaks.text.words import SHORTEST_WORDS

# A block is cut into stretches of this many words. A hash table notes which words and bigrams each
# stretch may have.
_STRETCH = 128
_MAX_REACH = _STRETCH - SHORTEST_WORDS
_TABLE_BITS = 22
# A required piece weighs so much that no optional pieces can make up for it.
_REQUIRED_WEIGHT = 1e6


class ShortAnchorFilter:
    """A filter over pairs of an anchor and its rule. It may pass too many, but never too few."""

    def __init__(self, targets: Targets, anchored: Sequence[tuple[int, MatchRule]]) -> None:
        self._anchored = anchored
        values, bounds = targets.pieces.hashes
        anchors = np.array([anchor for anchor, _ in anchored], np.intp)
        self._sizes = np.diff(bounds)[anchors]
        # An anchor is looked up by the word that is rarest in the eval sets.
        _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
        rarity = counts[group]
        self._offsets = np.array([rarity[bounds[a] : bounds[a + 1]].argmin() for a in anchors])
        self._index = HashIndex(values[bounds[anchors] + self._offsets])
        # A piece's *witness* is its last two words, or its only one. Where that is absent, so is
        # the piece.
        ends = np.maximum(bounds[1:], 1)
        pairs = combine_hashes([values[np.maximum(ends - 2, 0)], values[ends - 1]])
        witnesses = np.where(np.diff(bounds) > 1, pairs, values[ends - 1])
        self._anchor_witnesses = witnesses[anchors]
        # A rule that reaches beyond the neighbouring stretches gets no weights, and always passes.
        weighted = [
            _weights(rule) if targets.reach(rule) <= _MAX_REACH else {} for _, rule in anchored
        ]
        self._witnesses = witnesses[np.array([p for each in weighted for p in each], np.intp)]
        self._weights = np.array([weight for each in weighted for weight in each.values()])
        self._bounds = np.cumsum([0, *map(len, weighted)])
        min_weights = [
            _REQUIRED_WEIGHT * len(set(rule.required)) + rule.min_weight for _, rule in anchored
        ]
        self._min_weights = np.where(np.diff(self._bounds) > 0, min_weights, 0)

    def places(self, texts: BlockWords) -> Iterator[tuple[int, int, MatchRule]]:
        """Yield each position at which an anchor may start, with that anchor and its rule."""
        values = texts.values
        at, numbers = self._index.find(values)
        if not len(at):
            return
        table = np.zeros(1 << _TABLE_BITS, bool)
        stretches = np.arange(len(values)) // _STRETCH
        table[_slots(values, stretches)] = True
        table[_slots(ngram_hashes(values, 2), stretches[1:])] = True
        starts = at - self._offsets[numbers]
        ends = starts + self._sizes[numbers]
        has_witness = table[_slots(self._anchor_witnesses[numbers], (ends - 1) // _STRETCH)]
        fits = (starts >= 0) & has_witness
        starts, ends, numbers = starts[fits], ends[fits], numbers[fits]

        # Add up the weights of the rule's pieces that may be in this stretch or a neighbouring one.
        counts = np.diff(self._bounds)[numbers]
        owners = np.repeat(np.arange(len(numbers)), counts)
        each = concat_ranges(self._bounds[numbers], counts)
        witnesses, middle = self._witnesses[each], starts[owners] // _STRETCH
        is_close = np.any([table[_slots(witnesses, middle + step)] for step in (-1, 0, 1)], axis=0)
        weights = np.bincount(owners, np.where(is_close, self._weights[each], 0), len(numbers))
        # Beside a whole field, the other fields of the row count however far they are.
        is_edge = np.zeros(len(values) + self._sizes.max() + 1, bool)
        is_edge[texts.text_starts] = True
        passes = (weights >= self._min_weights[numbers]) | (is_edge[starts] & is_edge[ends])
        for start, number in sorted(
            zip(starts[passes].tolist(), numbers[passes].tolist(), strict=True)
        ):
            yield start, *self._anchored[number]


def _weights(rule: MatchRule) -> dict[int, float]:
    return dict(rule.optional) | dict.fromkeys(rule.required, _REQUIRED_WEIGHT)


def _slots(hashes: Hashes, stretches: Indices) -> Indices:
    return (combine_hashes([hashes, stretches]) >> np.uint64(64 - _TABLE_BITS)).view(np.intp)
