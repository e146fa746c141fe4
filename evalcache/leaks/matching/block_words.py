"""One block of training data as an array of word hashes, with the way back to rows and texts."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator

from evalcache.leaks.inputs.training_texts import RowTexts
from evalcache.leaks.text import lines
from evalcache.leaks.text.excerpts import Excerpt
from evalcache.leaks.text.hashing import hash_words
from evalcache.leaks.text.words import WordOffsets


class BlockWords:
    """The words of a block. Every position here is an index into `values`.

    A row has one or more *texts*: its fields, or the messages of its chat. In running text, the
    rows are lines, and a copy may run across them.
    """

    def __init__(self, row_texts: RowTexts) -> None:
        self._row_texts = row_texts
        self._texts = row_texts.texts
        self.is_running_text = row_texts.is_running_text
        # The hash of each word, the position at which each text starts, and that of each row.
        self.values, self.text_starts = hash_words(row_texts.texts)
        self.row_starts = self.text_starts[row_texts.bounds]
        self._offsets = functools.cache(lambda number: WordOffsets(row_texts.texts[number]))
        self._gaps: dict[tuple[int, int], list[str]] = {}
        self._texts_by_words: dict[int, dict[bytes, list[int]]] = {}

    @functools.cached_property
    def _data(self) -> bytes:
        """The word hashes at 8 bytes each, in which `bytes.find` can search."""
        return self.values.tobytes()

    # For one position at a time, `bisect` on a list is much quicker than NumPy.
    @functools.cached_property
    def _text_start_list(self) -> list[int]:
        return list(self.text_starts.tolist())

    @functools.cached_property
    def _row_start_list(self) -> list[int]:
        return list(self.row_starts.tolist())

    def row_of(self, position: int) -> int:
        """Return the number of the row that holds this position."""
        return bisect.bisect(self._row_start_list, position) - 1

    def text_at(self, position: int) -> str:
        """Return the whole field or message that holds this position."""
        return self._texts[self._text_of(position)]

    def _text_of(self, position: int) -> int:
        return bisect.bisect(self._text_start_list, position) - 1

    def around(self, start: int, end: int, reach: int) -> tuple[int, int]:
        """Widen a span by `reach` words each way, but not past its row unless the text runs on."""
        row = self.row_of(start)
        low, high = 0, len(self.values)
        if not self.is_running_text:
            low, high = self._row_start_list[row : row + 2]
        return max(low, start - reach), min(high, end + reach)

    def is_whole(self, start: int, end: int) -> bool:
        """Return whether a span is exactly one field, message or row."""
        for bounds in (self._text_start_list, self._row_start_list):
            after = bisect.bisect(bounds, start)
            if bounds[after - 1] == start and bounds[after] == end:
                return True
        return False

    def is_whole_line(self, start: int, end: int, item: str) -> bool:
        """Return whether the copy of `item` at this span fills a whole line or turn."""
        first, last = self._text_of(start), self._text_of(end - 1)
        opening = self._offsets(first).starts[start - self._text_start_list[first]]
        closing = self._offsets(last).ends[end - 1 - self._text_start_list[last]]
        opens = lines.opens_a_line(self._texts[first], opening, item)
        return opens and lines.closes_a_line(self._texts[last], closing, item)

    def is_label(self, position: int) -> bool:
        """Return whether the text at this position is only a label, such as its row's category."""
        return self._row_texts.is_label(self.row_of(position), self.text_at(position))

    def has(self, words: bytes, start: int) -> bool:
        """Return whether these word hashes stand at position `start`."""
        return self._data.startswith(words, 8 * start)

    def positions_of(self, words: bytes, low: int, high: int) -> Iterator[int]:
        """Yield each position from `low` to `high` at which these word hashes stand."""
        at = 8 * low - 1
        while (at := self._data.find(words, at + 1, 8 * high)) >= 0:
            yield at // 8

    def whole_texts_equal_to(self, words: bytes, beside: int) -> list[int]:
        """Return the starts of the texts that are just these words, in the row of `beside`."""
        row, starts = self.row_of(beside), self._text_start_list
        if row not in self._texts_by_words:
            self._texts_by_words[row] = defaultdict(list)
            first = bisect.bisect_left(starts, self._row_start_list[row])
            last = bisect.bisect_left(starts, self._row_start_list[row + 1])
            for start, end in itertools.pairwise(starts[first : last + 1]):
                self._texts_by_words[row][self._data[8 * start : 8 * end]].append(start)
        return self._texts_by_words[row].get(words, [])

    def gaps(self, start: int, end: int) -> list[str]:
        """Return the characters before, between and after the words of a span.

        A field without words, such as a row of brackets, becomes part of the gap in which it lies.
        """
        # Items that differ only in their symbols all ask for the same span.
        if known := self._gaps.get((start, end)):
            return known
        row, starts = self.row_of(start), self._text_start_list
        low, high = 0, len(self._texts)
        if not self.is_running_text:
            low, high = self._row_texts.bounds[row : row + 2]
        # Texts without words start at the same position as the next text.
        first = min(bisect.bisect_left(starts, start), self._text_of(start))
        gaps = [""]
        for number in range(max(first, low), min(bisect.bisect(starts, end), high)):
            at = starts[number]
            if at == end and starts[number + 1] > end:
                break
            own = self._offsets(number).gaps(max(start - at, 0), end - at)
            gaps[-1] += own[0]
            gaps += own[1:]
        self._gaps[start, end] = gaps
        return gaps

    def excerpt(self, position: int) -> Excerpt:
        """Return the text that a report shows for a match at this position."""
        number = self._text_of(position)
        if position == self._text_start_list[number]:
            return Excerpt.of(self._texts[number])
        start = self._offsets(number).starts[position - self._text_start_list[number]]
        return Excerpt.of(self._texts[number], start)
