"""The piece of a text that a report shows, and the match in it."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from evalcache.leaks.markup import unmarked
from evalcache.leaks.words import Located, words_of

_BRIEF, _LONGEST, _LEAD_IN = 300, 3000, 120
_SHORTEST_MARK = 3


class Excerpt(NamedTuple):
    text: str
    # Where the match starts in it.
    start: int = 0

    @staticmethod
    def of(text: str, start: int = 0) -> "Excerpt":
        first = max(start - _LEAD_IN, 0)
        if first:  # The lead-in starts with a whole word.
            first = max(first, text.find(" ", first, start) + 1)
        before = "... " if first else ""
        shown = before + _cut(text[first : first + _LONGEST + 1], _LONGEST)
        return Excerpt(shown, len(before) + start - first)

    @property
    def brief(self) -> str:
        """A few lines from the match on, for the terminal and for JSON."""
        if not self.start:
            return _cut(self.text, _BRIEF)
        return "... " + _cut(unmarked(self.text[self.start :]), _BRIEF)


def _cut(text: str, size: int) -> str:
    return text if len(text) <= size else f"{text[:size]} ..."


def marked(item: str, copy: str) -> tuple[list[str], list[str]]:
    """Cuts both texts into pieces, of which every second has words that the other text has too."""
    ours, theirs = words_of(item), words_of(copy)
    # A word or two in common are chance, unless they are a whole line, such as an option.
    phrases = set(_phrases(ours, _SHORTEST_MARK)).intersection(_phrases(theirs, _SHORTEST_MARK))
    lines = {tuple(words_of(line)) for line in item.splitlines()}
    for size in range(1, _SHORTEST_MARK):
        phrases |= lines.intersection(_phrases(theirs, size))
    ending = item[Located(item).ends[-1] :].rstrip() if ours else ""
    *pieces, rest = _pieces(copy, theirs, phrases, ending)
    rest = _cut(rest, 2 * _LEAD_IN) if pieces else rest
    return _pieces(item, ours, phrases, ending), [*pieces, rest]


def _phrases(words: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def _pieces(text: str, words: list[str], phrases: set[tuple[str, ...]], ending: str) -> list[str]:
    """A mark takes in the symbols with which the item ends, as they may be what it is about."""
    is_marked = [False] * len(words)
    for size in set(map(len, phrases)):
        for first, phrase in enumerate(_phrases(words, size)):
            if phrase in phrases:
                is_marked[first : first + size] = [True] * size
    located, cuts = Located(text), [0]
    for is_shared, run in itertools.groupby(range(len(words)), is_marked.__getitem__):
        if is_shared:
            numbers = list(run)
            start, end = located.starts[numbers[0]], located.ends[numbers[-1]]
            cuts += start, end + len(ending) if text.startswith(ending, end) else end
    # A character such as "\u00bd" is two words, so two marks could overlap.
    bounds = itertools.accumulate([*cuts, len(text)], max)
    return [text[start:end] for start, end in itertools.pairwise(bounds)]
