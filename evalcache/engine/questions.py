"""Finds the stored question that a missed one is an edit of."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from evalcache.canonical import decode
from evalcache.store.neighbours import Neighbour

_RAREST_WORDS = 8
_MOST_COMPARED = 16


class Questions:
    """A question is the words that it has and most others lack. The rest is a template."""

    def __init__(self, dropped: Sequence[Neighbour], stored: Sequence[Neighbour]) -> None:
        """`dropped` are those of the `stored` rows that are no longer asked for."""
        self._dropped, self._stored = dropped, stored

    def like(self, query: Any, place: bytes) -> list[Neighbour]:
        """The closest that stood in this place, if it shares most of what is particular to it."""
        words = _words(query) if self._dropped else set()
        rows = {id(each): each for word in words for each in self._index.get((place, word), ())}
        shares = [
            (len(own & words) / len(own), len(every & words) / len(every | words), row)
            for row, own, every in rows.values()
        ]
        share, _, row = max(shares, key=lambda each: each[:2], default=(0, 0, None))
        return [row] if row and share > 0.5 else []

    @functools.cached_property
    def _index(self) -> dict[tuple[bytes, str], list[tuple[Neighbour, set[str], set[str]]]]:
        queries = {row.clues[:4]: row for row in self._stored}
        words = {clue: _words(decode(row.request)["query"]) for clue, row in queries.items()}
        counts = Counter(word for each in words.values() for word in each)
        index: dict[tuple[bytes, str], list[Any]] = defaultdict(list)
        for row in self._dropped:
            every = words[row.clues[:4]]
            own = {word for word in every if 2 * counts[word] <= len(words)} or every
            entry = row, own, every
            for word in sorted(own, key=lambda word: (counts[word], word))[:_RAREST_WORDS]:
                if len(rows := index[row.clues[4:], word]) < _MOST_COMPARED:
                    rows.append(entry)
        return index


def _words(query: Any) -> set[str]:
    return set(re.findall(r"\w+", str(query).lower()))
