"""Looks up millions of hashes at once."""

import numpy as np

from evalcache.leaks.words import Hashes, Places

_SLOTS_FOR_KEY = 32
_LARGEST_FILTER_BITS = 28


class Lookup:
    """Finds the places of hashes among `keys`, which may repeat."""

    def __init__(self, keys: Hashes) -> None:
        self._order = np.argsort(keys, kind="stable")
        self._keys = keys[self._order]
        bits = min((len(keys) * _SLOTS_FOR_KEY + 1024).bit_length(), _LARGEST_FILTER_BITS)
        self._shift = np.uint64(64 - bits)
        # Nearly all that is looked up is absent, and one read of this table says so.
        self._filter = np.zeros(1 << bits, bool)
        self._filter[keys >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[Places, Places]:
        """Each match, as its place in `hashes` and its place in the keys."""
        maybe = np.flatnonzero(self._filter[(hashes >> self._shift).view(np.intp)])
        first = np.searchsorted(self._keys, hashes[maybe])
        sizes = np.searchsorted(self._keys, hashes[maybe], "right") - first
        return np.repeat(maybe, sizes), self._order[ranges(first, sizes)]


def ranges(starts: Places, sizes: Places) -> Places:
    """All the numbers of these ranges, end to end."""
    ends = np.cumsum(sizes)
    places: Places = np.repeat(starts - ends + sizes, sizes)
    return places + np.arange(len(places))
