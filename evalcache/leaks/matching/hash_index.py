"""An index that looks up millions of 64-bit hashes in one call."""

import numpy as np
from numpy.typing import NDArray

from evalcache.leaks.text.hashing import Hashes, Indices, concat_ranges

_SLOTS_PER_KEY = 6
_LARGEST_FILTER_BITS = 28


class HashIndex:
    """Finds where hashes occur among `keys`, which may repeat."""

    def __init__(self, keys: Hashes) -> None:
        self._order = np.argsort(keys)
        ordered = keys[self._order]
        self._starts = np.flatnonzero(np.diff(ordered, prepend=~ordered[:1]))
        self._sizes = np.diff(self._starts, append=len(keys))
        self._keys = ordered[self._starts]
        bits = min((len(keys) * _SLOTS_PER_KEY + 1024).bit_length(), _LARGEST_FILTER_BITS)
        self._shift = np.uint64(64 - bits)
        # Nearly all hashes that are looked up are absent, and this Bloom filter says so in one
        # read. Each slot is a byte, in which a key sets one bit.
        self._filter = np.zeros(1 << bits, np.uint8)
        np.bitwise_or.at(self._filter, self._keys >> self._shift, self._bit(self._keys))

    def find(self, hashes: Hashes) -> tuple[Indices, Indices]:
        """Return two arrays with an entry per match: its index in `hashes`, and in the keys."""
        slots = self._filter.take((hashes >> self._shift).view(np.intp))
        maybe = np.flatnonzero(slots != 0)
        maybe = maybe[slots[maybe] & self._bit(hashes[maybe]) != 0]
        # Sorted, the binary searches stay in the processor's cache.
        maybe = maybe[np.argsort(hashes[maybe])]
        at = np.minimum(self._keys.searchsorted(hashes[maybe]), len(self._keys) - 1)
        is_key = self._keys[at] == hashes[maybe]
        starts, sizes = self._starts[at[is_key]], self._sizes[at[is_key]]
        return np.repeat(maybe[is_key], sizes), self._order[concat_ranges(starts, sizes)]

    def _bit(self, hashes: Hashes) -> NDArray[np.uint8]:
        place = (hashes >> (self._shift - np.uint64(3))).astype(np.uint8) & np.uint8(7)
        return np.uint8(1) << place
