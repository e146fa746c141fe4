"""Finds training rows that hold most of what sets an eval item apart."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from evalcache.leaks.matching.lookup import Lookup, ranges
from evalcache.leaks.words import Hashes, Places, Symbols, combined, mixed

GRAM = 5
_FEWEST_GRAMS = 4
# An n-gram of more items than this is their template.
_MOST_ITEMS, _MOST_SHARE = 3, 0.1
# Each training text marks its n-grams with one of 64 bits. About 18 different ones set this many.
_BOILERPLATE_BITS = 16


class Candidate(NamedTuple):
    item: int
    row: int
    first_word: int
    # Which of the item's n-grams the row holds.
    grams: Places


class Near:
    """A posting is one distinctive n-gram of one item. An item's postings lie side by side."""

    def __init__(self, items: Symbols, sets: Places) -> None:
        """`sets` numbers each item's eval set, so that one set changes nothing for another."""
        hashes = _grams(items.values)
        owners, grams = [np.empty(0, np.intp)], [np.empty(0, np.uint64)]
        for number in np.unique(sets):
            members = np.flatnonzero(sets == number)
            owner, gram = _distinctive(items, hashes, members)
            owners.append(owner)
            grams.append(gram)
        self._owners = np.concatenate(owners)
        self._bounds = np.searchsorted(self._owners, np.arange(len(sets) + 1))
        self._lookup = Lookup(np.concatenate(grams))
        self.size = len(self._owners)

    def scan(self, parts: Symbols, rows: Places) -> tuple[list[Candidate], Places, Hashes]:
        """The candidates among these rows, and each posting that was seen with its text's mark."""
        values, bounds = parts
        at, postings = self._lookup.find(_grams(values))
        row = np.searchsorted(rows, at, "right") - 1
        inside = at + GRAM <= rows[row + 1]
        order = np.flatnonzero(inside)[np.argsort(at[inside])]
        pairs, first = np.unique(row[order] * self.size + postings[order], return_index=True)
        row, postings = np.divmod(pairs, max(self.size, 1))
        if not len(pairs):
            return [], postings, pairs.astype(np.uint64)
        sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])
        at = at[order][first]
        part = np.searchsorted(bounds, at, "right")
        marks = np.uint64(1) << (
            mixed(sums[bounds[part]] - sums[bounds[part - 1]]) >> np.uint64(58)
        )
        return list(self._candidates(row, postings, at)), postings, marks

    def share(self, item: int, grams: Places, marks: Hashes) -> float | None:
        """The share of the item's n-grams, boilerplate aside, if that is most of them."""
        held = _count_rare(marks[grams])
        total = _count_rare(marks[self._bounds[item] : self._bounds[item + 1]])
        return held / total if held >= _FEWEST_GRAMS and 2 * held > total else None

    def _candidates(self, row: Places, postings: Places, at: Places) -> Iterator[Candidate]:
        item = self._owners[postings]
        starts = np.flatnonzero(np.diff(row * len(self._bounds) + item, prepend=-1))
        held = np.diff(starts, append=len(row))
        total = np.diff(self._bounds)[item[starts]]
        enough = (held >= _FEWEST_GRAMS) & (2 * held > total)
        for start, size in zip(starts[enough].tolist(), held[enough].tolist(), strict=True):
            part = slice(start, start + size)
            yield Candidate(
                int(item[start]), int(row[start]), int(at[part].min()), postings[part].copy()
            )


def _count_rare(marks: Hashes) -> int:
    bits = np.unpackbits(np.ascontiguousarray(marks).view(np.uint8)).reshape(-1, 64).sum(axis=1)
    return int((bits < _BOILERPLATE_BITS).sum())


def _grams(values: Any) -> Hashes:
    count = max(len(values) - GRAM + 1, 0)
    return combined([values[step : step + count] for step in range(GRAM)])


def _distinctive(items: Symbols, hashes: Hashes, members: Places) -> tuple[Places, Hashes]:
    counts = np.maximum(np.diff(items.bounds)[members] - GRAM + 1, 0)
    owner, gram = np.repeat(members, counts), hashes[ranges(items.bounds[members], counts)]
    distinct, group = np.unique(gram, return_inverse=True)
    pairs = np.sort(owner * len(distinct) + group)
    owner, group = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], max(len(distinct), 1))

    # Repeats of one item do not make it a template.
    originals = list({items.text(member): member for member in members.tolist()}.values())
    holders = np.bincount(group, np.isin(owner, originals))[group]
    keep = holders <= max(1, min(_MOST_ITEMS, _MOST_SHARE * len(originals)))
    return owner[keep], distinct[group[keep]]
