"""Finds every exact occurrence of many patterns in a long array of word hashes or tokens."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from evalcache.leaks.matching.hash_index import HashIndex
from evalcache.leaks.text.hashing import (
    Hashes,
    Indices,
    Sequences,
    combine_hashes,
    mix_in_place,
    sorted_unique,
)

_ANCHORS_TRIED = 6


class ExactSearch:
    """An index of patterns. Those of `shortest` values or more are found inside longer texts.

    The text is read in aligned blocks of half that length, so any occurrence covers a whole block.
    Each pattern is indexed by one *anchor* block for each alignment that it can have. No occurrence
    is missed, though most of the text is never compared.
    """

    def __init__(self, patterns: Sequences, shortest: int) -> None:
        self._block_size = max(shortest // 2, 1)
        self._patterns: dict[bytes, list[int]] = defaultdict(list)
        starts, sizes = patterns.bounds[:-1], np.diff(patterns.bounds)
        for number, text in enumerate(patterns.texts()):
            if text:
                self._patterns[text].append(number)
        firsts = np.array([numbers[0] for numbers in self._patterns.values()], np.intp)
        self._by_fingerprint = HashIndex(
            sorted_unique(_fingerprints(patterns.values, starts[firsts], sizes[firsts]))
        )
        long = firsts[sizes[firsts] >= shortest]
        anchors, self._offsets, self._sizes = self._choose_anchors(
            patterns, starts[long], sizes[long]
        )
        self._anchors = HashIndex(anchors)

    def equal(
        self, values: Any, starts: Indices, sizes: Indices
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield the number of each given stretch that equals a pattern, and those patterns."""
        filled = np.flatnonzero(sizes)
        likely, _ = self._by_fingerprint.find(_fingerprints(values, starts[filled], sizes[filled]))
        for number in filled[likely].tolist():
            start, size = starts[number], sizes[number]
            if patterns := self._patterns.get(values[start : start + size].tobytes()):
                yield number, patterns

    def within(self, values: Any) -> Iterator[tuple[int, int, list[int]]]:
        """Yield the start and end of each occurrence of a long pattern, and those patterns."""
        end_of_blocks = len(values) - len(values) % self._block_size
        blocks = values[:end_of_blocks].reshape(-1, self._block_size)
        at, anchor = self._anchors.find(_hash_blocks(blocks))
        starts, sizes = at * self._block_size - self._offsets[anchor], self._sizes[anchor]
        fits = (starts >= 0) & (starts + sizes <= len(values))
        # Each start and size are packed into one number, in order to drop repeats.
        starts, sizes = np.divmod(sorted_unique(starts[fits] << 32 | sizes[fits]), 1 << 32)
        for number, patterns in self.equal(values, starts, sizes):
            yield int(starts[number]), int(starts[number] + sizes[number]), patterns

    def _choose_anchors(
        self, patterns: Sequences, starts: Indices, sizes: Indices
    ) -> tuple[Any, ...]:
        """Return the anchors' hashes, their offsets in their patterns, and those patterns' sizes.

        An anchor is the rarest of a few blocks, so that a shared template seldom is one.
        """
        shifts = np.arange(self._block_size)[None, :, None]
        last = (sizes[:, None, None] - shifts) // self._block_size - 1
        spread = np.arange(_ANCHORS_TRIED) * last // (_ANCHORS_TRIED - 1)
        offsets = (shifts + spread * self._block_size).reshape(-1, _ANCHORS_TRIED)
        places = (np.repeat(starts, self._block_size)[:, None] + offsets).ravel()
        blocks = np.stack(
            [patterns.values[places + step] for step in range(self._block_size)], axis=1
        )
        hashes = _hash_blocks(blocks)
        _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        best = counts[inverse].reshape(offsets.shape).argmin(axis=1)
        chosen = np.arange(len(best)) * _ANCHORS_TRIED + best
        columns = hashes[chosen], offsets.ravel()[chosen], np.repeat(sizes, self._block_size)
        _, unique = np.unique(combine_hashes(columns), return_index=True)
        return tuple(column[unique] for column in columns)


def _hash_blocks(blocks: Any) -> Hashes:
    return combine_hashes(list(np.ascontiguousarray(blocks).view(np.uint64).T))


def _fingerprints(values: Any, starts: Indices, sizes: Indices) -> Hashes:
    """Return a cheap hash of each stretch, from its length and five of its values."""
    samples = [values[starts + (sizes - 1) * quarter // 4] for quarter in range(5)]
    return mix_in_place(combine_hashes([sizes, *samples]))
