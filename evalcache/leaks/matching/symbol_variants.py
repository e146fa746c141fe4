"""Finds the texts of an eval set that have the same words, and differ only in their symbols.

Bracket puzzles and mazes are such texts. A copy of one must keep the symbols that set it apart.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from evalcache.leaks.text import symbols

# If more questions than this differ only in symbols, in number and in share, then symbols are what
# the whole set is about.
_FEW, _SMALL_SHARE = 3, 0.1


class SymbolVariants:
    """Tells apart the texts of one eval set that have the same words.

    `pieces` are the numbers of the set's texts in `texts` and `words`. `questions` are those of
    them that ask something or give its context.
    """

    def __init__(
        self,
        texts: Sequence[str],
        words: Sequence[bytes],
        pieces: Iterable[int],
        questions: Collection[int],
    ) -> None:
        # Two pieces with the same key count as one text, however they are spelled.
        self.keys: dict[int, Hashable] = {piece: words[piece] for piece in pieces}
        self.required_marks: dict[int, symbols.RequiredMarks] = {}
        by_words = defaultdict(list)
        for piece in self.keys:
            by_words[words[piece]].append(piece)
        for group in by_words.values():
            if len(group) == 1:
                continue
            outlines = {piece: symbols.symbol_outline(texts[piece]) for piece in group}
            self.keys |= {piece: (words[piece], outlines[piece]) for piece in group}
            variants = [piece for piece in group if piece in questions]
            if differing := symbols.differing_marks(outlines[piece] for piece in variants):
                self.required_marks |= dict.fromkeys(variants, differing)
        self._variants = set(self.required_marks)
        if len(self._variants) > max(_FEW, _SMALL_SHARE * len(questions)):
            self._require_everywhere(words, questions)

    def differs_by_symbols(self, piece: int) -> bool:
        """Return whether another question has this piece's words, with other symbols."""
        return piece in self._variants

    def _require_everywhere(self, words: Sequence[bytes], questions: Iterable[int]) -> None:
        """Make every mark that tells two questions apart count between all words of each."""
        required = self.required_marks
        marks = frozenset().union(*(each for gaps in required.values() for each in gaps.values()))
        for piece in questions:
            between_words = dict.fromkeys(range(1, len(words[piece]) // 8), marks)
            required[piece] = {**required.get(piece, {}), **between_words}
