"""Cuts long texts down for a report, and highlights what two texts have in common."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from evalcache.leaks.text.markup import strip_markup
from evalcache.leaks.text.words import WordOffsets, split_words

# Lengths in characters: of a brief excerpt, of a full one, and of the text shown before a match.
_BRIEF, _LONGEST, _LEAD_IN = 300, 3000, 120
# A shared phrase is highlighted if it has this many words.
_SHORTEST_MARK = 3


class Excerpt(NamedTuple):
    """The part of a text that a report shows."""

    text: str
    # The offset in `text` at which the match starts.
    start: int = 0

    @staticmethod
    def of(text: str, start: int = 0) -> "Excerpt":
        """Cut an excerpt that begins shortly before the match at offset `start`."""
        first = max(start - _LEAD_IN, 0)
        if first:  # The lead-in starts with a whole word.
            first = max(first, text.find(" ", first, start) + 1)
        before = "... " if first else ""
        shown = before + _truncate(text[first : first + _LONGEST + 1], _LONGEST)
        return Excerpt(shown, len(before) + start - first)

    @property
    def brief(self) -> str:
        """A few lines that begin at the match, for the terminal and for JSON."""
        if not self.start:
            return _truncate(self.text, _BRIEF)
        return "... " + _truncate(strip_markup(self.text[self.start :]), _BRIEF)


def _truncate(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]} ..."


def highlight_shared(item: str, copy: str) -> tuple[list[str], list[str]]:
    """Split an eval item and its copy into segments that are by turns plain and highlighted.

    The segments at odd indices hold the words that the other text has too.
    """
    item_words, copy_words = split_words(item), split_words(copy)
    # A word or two in common are chance, unless they are a whole line, such as an option.
    phrases = set(_ngrams(item_words, _SHORTEST_MARK)).intersection(
        _ngrams(copy_words, _SHORTEST_MARK)
    )
    lines = {tuple(split_words(line)) for line in item.splitlines()}
    for size in range(1, _SHORTEST_MARK):
        phrases |= lines.intersection(_ngrams(copy_words, size))
    ending = item[WordOffsets(item).ends[-1] :].rstrip() if item_words else ""
    *segments, rest = _segments(copy, copy_words, phrases, ending)
    if segments:
        rest = _truncate(rest, 2 * _LEAD_IN)
    return _segments(item, item_words, phrases, ending), [*segments, rest]


def _ngrams(words: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def _segments(text: str, words: list[str], phrases: set[tuple[str, ...]], ending: str) -> list[str]:
    """Split a text at the start and end of each stretch that `phrases` cover.

    A highlight includes `ending`, the symbols that end the item, as the item may be about them.
    """
    is_marked = [False] * len(words)
    for size in set(map(len, phrases)):
        for first, phrase in enumerate(_ngrams(words, size)):
            if phrase in phrases:
                is_marked[first : first + size] = [True] * size
    located, cuts = WordOffsets(text), [0]
    for is_shared, run in itertools.groupby(range(len(words)), is_marked.__getitem__):
        if is_shared:
            numbers = list(run)
            start, end = located.starts[numbers[0]], located.ends[numbers[-1]]
            if text.startswith(ending, end):
                end += len(ending)
            cuts += start, end
    # A character such as "\u00bd" is two words, so two highlights could overlap.
    bounds = itertools.accumulate([*cuts, len(text)], max)
    return [text[start:end] for start, end in itertools.pairwise(bounds)]
