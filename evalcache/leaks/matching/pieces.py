"""Finds items of several fields or turns, whatever stands between those in a training row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.matching.copies import SHORTEST_WORDS, Copies
from evalcache.leaks.words import Places, Symbols, length_in_words, to_symbols

# A piece that most items of a set share, and at least this many, is their template.
_FEWEST_FOR_TEMPLATE = 4


class Match(NamedTuple):
    item: int
    start: int
    # Whether each piece is a whole field or message there.
    is_exact: bool


class Pieces:
    """An item's most telling piece is searched for, and the others only in rows that have it."""

    def __init__(self, pieces: Sequence[Sequence[str]], sets: Sequence[range]) -> None:
        self._items: list[int] = []
        self._needed: list[list[bytes]] = []
        anchors = []
        for members in sets:
            counts = Counter(piece for item in members for piece in set(pieces[item]))
            most = max(len(members) / 2, _FEWEST_FOR_TEMPLATE - 1)
            for item in (item for item in members if pieces[item][1:]):
                own = [piece for piece in pieces[item] if counts[piece] <= most]
                needed = own if sum(map(length_in_words, own)) >= SHORTEST_WORDS else pieces[item]
                symbols = to_symbols(needed)
                self._items.append(item)
                self._needed.append(list(filter(None, map(symbols.text, range(len(needed))))))
                sizes = {piece: length_in_words(piece) for piece in needed}
                anchors.append(
                    max(needed, key=lambda p: (sizes[p] >= SHORTEST_WORDS, -counts[p], sizes[p]))
                )
        self._anchors = Copies.of_texts(anchors)

    def find(self, parts: Symbols, rows: Places) -> Iterator[Match]:
        if not self._items:
            return
        values, bounds = parts
        equal = self._anchors.equal(values, bounds[:-1], np.diff(bounds))
        spans = [(int(bounds[n]), int(bounds[n + 1]), numbers) for n, numbers in equal]
        for start, end, numbers in [*spans, *self._anchors.within(values)]:
            row = int(rows.searchsorted(start, "right"))
            if end <= rows[row]:
                text = values[rows[row - 1] : rows[row]].tobytes()
                whole = set(map(parts.text, range(*bounds.searchsorted(rows[row - 1 : row + 1]))))
                for number in numbers:
                    if all(piece in text for piece in self._needed[number]):
                        yield Match(
                            self._items[number], start, whole.issuperset(self._needed[number])
                        )
