"""The words of one block of training data, and where each stands."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator

from evalcache.leaks import lines
from evalcache.leaks.excerpts import Excerpt
from evalcache.leaks.inputs.parts import Parts
from evalcache.leaks.words import Located, to_symbols


class Texts:
    """Places count words. If it `flows`, its rows are lines, and a copy may run across them."""

    def __init__(self, parts: Parts) -> None:
        self._source = parts
        self._texts = parts.texts
        self.flows = parts.flows
        # Where each field or message starts, and each row.
        self.values, self.parts = to_symbols(parts.texts)
        self.rows = self.parts[parts.bounds]
        self._located = functools.cache(lambda part: Located(parts.texts[part]))
        self._gaps: dict[tuple[int, int], list[str]] = {}
        self._whole: dict[int, dict[bytes, list[int]]] = {}

    @functools.cached_property
    def _data(self) -> bytes:
        return self.values.tobytes()

    @functools.cached_property
    def _parts(self) -> list[int]:
        return list(self.parts.tolist())

    @functools.cached_property
    def _rows(self) -> list[int]:
        return list(self.rows.tolist())

    def row_of(self, place: int) -> int:
        return bisect.bisect(self._rows, place) - 1

    def text_at(self, place: int) -> str:
        return self._texts[self._part_of(place)]

    def _part_of(self, place: int) -> int:
        return bisect.bisect(self._parts, place) - 1

    def around(self, start: int, end: int, reach: int) -> tuple[int, int]:
        row = self.row_of(start)
        low, high = (0, len(self.values)) if self.flows else self._rows[row : row + 2]
        return max(low, start - reach), min(high, end + reach)

    def is_whole(self, start: int, end: int) -> bool:
        for bounds in (self._parts, self._rows):
            after = bisect.bisect(bounds, start)
            if bounds[after - 1] == start and bounds[after] == end:
                return True
        return False

    def is_a_line(self, start: int, end: int, item: str) -> bool:
        first, last = self._part_of(start), self._part_of(end - 1)
        opening = self._located(first).starts[start - self._parts[first]]
        closing = self._located(last).ends[end - 1 - self._parts[last]]
        return lines.opens_a_line(self._texts[first], opening, item) and lines.closes_a_line(
            self._texts[last], closing, item
        )

    def is_label(self, place: int) -> bool:
        return self._source.is_label(self.row_of(place), self.text_at(place))

    def has(self, words: bytes, start: int) -> bool:
        return self._data.startswith(words, 8 * start)

    def places_of(self, words: bytes, low: int, high: int) -> Iterator[int]:
        at = 8 * low - 1
        while (at := self._data.find(words, at + 1, 8 * high)) >= 0:
            yield at // 8

    def parts_that_are(self, words: bytes, beside: int) -> list[int]:
        """The starts of those in the same row."""
        if (row := self.row_of(beside)) not in self._whole:
            self._whole[row] = defaultdict(list)
            first, last = (bisect.bisect_left(self._parts, at) for at in self._rows[row : row + 2])
            for start, end in zip(
                self._parts[first:last], self._parts[first + 1 : last + 1], strict=True
            ):
                self._whole[row][self._data[8 * start : 8 * end]].append(start)
        return self._whole[row].get(words, [])

    def gaps(self, start: int, end: int) -> list[str]:
        """What stands before, between and after these words, with any texts that have no words."""
        # Items that differ only in their symbols all ask for the same span.
        if known := self._gaps.get((start, end)):
            return known
        row = self.row_of(start)
        low, high = (0, len(self._texts)) if self.flows else self._source.bounds[row : row + 2]
        first = max(min(bisect.bisect_left(self._parts, start), self._part_of(start)), low)
        gaps = [""]
        for part in range(first, min(bisect.bisect(self._parts, end), high)):
            at = self._parts[part]
            if at == end and self._parts[part + 1] > end:
                break
            own = self._located(part).gaps(max(start - at, 0), end - at)
            gaps[-1:] = gaps[-1] + own[0], *own[1:]
        self._gaps[start, end] = gaps
        return gaps

    def excerpt(self, place: int) -> Excerpt:
        part = self._part_of(place)
        if place == self._parts[part]:
            return Excerpt.of(self._texts[part])
        start = self._located(part).starts[place - self._parts[part]]
        return Excerpt.of(self._texts[part], start)
