"""Finds eval items that stand whole in the training data."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from evalcache.leaks.matching.lookup import Lookup
from evalcache.leaks.words import Hashes, Places, Symbols, combined, distinct, mixed

_ANCHORS_TRIED = 6


class Copies:
    """The training data is read in aligned blocks of half the shortest length.

    Wherever an item stands, it covers such a block. So each item has one anchor for each way that
    it can lie against the blocks, and no copy is missed though most text is never compared.
    """

    def __init__(self, items: Symbols, shortest: int) -> None:
        self._block = max(shortest // 2, 1)
        self._items: dict[bytes, list[int]] = defaultdict(list)
        starts, sizes = items.bounds[:-1], np.diff(items.bounds)
        for number, text in enumerate(items.texts()):
            if text:
                self._items[text].append(number)
        firsts = np.array([numbers[0] for numbers in self._items.values()], np.intp)
        self._outlines = Lookup(distinct(_outline(items.values, starts[firsts], sizes[firsts])))
        long = firsts[sizes[firsts] >= shortest]
        anchors, self._offsets, self._sizes = self._choose_anchors(items, starts[long], sizes[long])
        self._anchors = Lookup(anchors)

    def equal(self, values: Any, starts: Places, sizes: Places) -> Iterator[tuple[int, list[int]]]:
        """The number of each of these stretches that is an item, with the items that it is."""
        filled = np.flatnonzero(sizes)
        found = filled[self._outlines.find(_outline(values, starts[filled], sizes[filled]))[0]]
        for number, start, size in zip(
            *(a.tolist() for a in (found, starts[found], sizes[found])), strict=True
        ):
            if items := self._items.get(values[start : start + size].tobytes()):
                yield number, items

    def within(self, values: Any) -> Iterator[tuple[int, int, list[int]]]:
        """The start and end of every copy of a long item."""
        blocks = values[: len(values) - len(values) % self._block].reshape(-1, self._block)
        at, anchor = self._anchors.find(_hash_blocks(blocks))
        starts, sizes = at * self._block - self._offsets[anchor], self._sizes[anchor]
        fits = (starts >= 0) & (starts + sizes <= len(values))
        starts, sizes = np.divmod(distinct(starts[fits] << 32 | sizes[fits]), 1 << 32)
        for number, items in self.equal(values, starts, sizes):
            yield int(starts[number]), int(starts[number] + sizes[number]), items

    def _choose_anchors(self, items: Symbols, starts: Places, sizes: Places) -> tuple[Any, ...]:
        """For each alignment, the rarest of a few blocks, so that a template seldom anchors."""
        shifts = np.arange(self._block)[None, :, None]
        last = (sizes[:, None, None] - shifts) // self._block - 1
        spread = np.arange(_ANCHORS_TRIED) * last // (_ANCHORS_TRIED - 1)
        offsets = (shifts + spread * self._block).reshape(-1, _ANCHORS_TRIED)
        places = (np.repeat(starts, self._block)[:, None] + offsets).ravel()
        blocks = np.stack([items.values[places + step] for step in range(self._block)], axis=1)
        hashes = _hash_blocks(blocks)
        _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        best = counts[inverse].reshape(offsets.shape).argmin(axis=1)
        chosen = np.arange(len(best)) * _ANCHORS_TRIED + best
        columns = hashes[chosen], offsets.ravel()[chosen], np.repeat(sizes, self._block)
        _, unique = np.unique(combined(columns), return_index=True)
        return tuple(column[unique] for column in columns)


def _hash_blocks(blocks: Any) -> Hashes:
    return combined(list(np.ascontiguousarray(blocks).view(np.uint64).T))


def _outline(values: Any, starts: Places, sizes: Places) -> Hashes:
    """A hash of a stretch's length and five of its symbols."""
    samples = [values[starts + (sizes - 1) * quarter // 4] for quarter in range(5)]
    return mixed(combined([sizes, *samples]))
