"""Finds the stored question that a missed one is an edit of."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from evalcache.owner.volatile import without_volatile_parts

T = TypeVar("T")

_RAREST_WORDS = 8
_MOST_COMPARED = 16
_END_LENGTH = 20_000


class Questions(Generic[T]):
    """An index of stored queries by their distinctive words.

    A query's question is the words that it has and most others lack. The rest is a template.
    """

    def __init__(
        self,
        dropped: Callable[[], Iterable[tuple[Any, Hashable, T]]],
        queries: Callable[[], Iterable[Any]],
    ) -> None:
        """`dropped` gives what is no longer asked for: a query, its place and what to return.

        `queries` gives all the old queries, those too.
        """
        self._dropped, self._queries = dropped, queries

    def like(self, query: Any, place: Hashable) -> list[T]:
        """Return the closest query that stood in this place, if it shares most of its question."""
        words = _words(query) if self._index else frozenset()
        near = {id(each): each for word in words for each in self._index.get((place, word), ())}
        shares = [
            (len(own & words) / len(own), len(every & words) / len(every | words), row)
            for row, own, every in near.values()
        ]
        best = sorted(shares, key=lambda each: each[:2])[-1:]
        return [row for share, _, row in best if share > 0.5]

    @functools.cached_property
    def _index(self) -> dict[tuple[Hashable, str], list[Any]]:
        index: dict[tuple[Hashable, str], list[Any]] = defaultdict(list)
        dropped = list(self._dropped())
        questions = set(map(_words, self._queries() if dropped else ()))
        counts = Counter(word for words in questions for word in words)
        for query, place, row in dropped:
            every = _words(query)
            own = {word for word in every if 2 * counts[word] <= len(questions)} or every
            entry = row, own, every
            for word in sorted(own, key=lambda word: (counts[word], word))[:_RAREST_WORDS]:
                if len(entries := index[place, word]) < _MOST_COMPARED:
                    entries.append(entry)
        return index


def _words(query: Any) -> frozenset[str]:
    """Return the words at a query's two ends. A huge one would take long to read whole."""
    text = str(query)
    if len(text) > 2 * _END_LENGTH:
        text = f"{text[:_END_LENGTH]} {text[-_END_LENGTH:]}"
    return frozenset(re.findall(r"\w+", without_volatile_parts(text).lower()))
