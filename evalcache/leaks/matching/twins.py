"""Finds the texts of an eval set that have the same words, and differ only in their symbols."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from evalcache.leaks import signs

# With more twins than this, in number and in share, symbols are what the whole set is about.
_FEW, _SMALL_SHARE = 3, 0.1


class Twins:
    def __init__(
        self,
        texts: Sequence[str],
        words: Sequence[bytes],
        pieces: Iterable[int],
        asking: Collection[int],
    ) -> None:
        """`pieces` are the numbers of the set's texts, and `asking` those that pose a question."""
        # Two pieces with the same key are one text, however they are spelled.
        self.keys: dict[int, Hashable] = {piece: words[piece] for piece in pieces}
        self.telling: dict[int, signs.Telling] = {}
        alike = defaultdict(list)
        for piece in self.keys:
            alike[words[piece]].append(piece)
        for group in (group for group in alike.values() if group[1:]):
            outlines = {piece: signs.outline(texts[piece]) for piece in group}
            self.keys |= {piece: (words[piece], outlines[piece]) for piece in group}
            questions = [piece for piece in group if piece in asking]
            if telling := signs.telling(outlines[piece] for piece in questions):
                self.telling |= dict.fromkeys(questions, telling)
        self._told_apart = set(self.telling)
        if len(self.telling) > max(_FEW, _SMALL_SHARE * len(asking)):
            marks = frozenset().union(*(m for each in self.telling.values() for m in each.values()))
            for piece in asking:
                between_words = dict.fromkeys(range(1, len(words[piece]) // 8), marks)
                self.telling[piece] = {**self.telling.get(piece, {}), **between_words}

    def is_told_apart(self, piece: int) -> bool:
        return piece in self._told_apart
