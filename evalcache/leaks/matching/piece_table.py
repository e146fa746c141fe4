"""Numbers the distinct texts of the eval items, and hashes their words.

Each such text, such as a question, a passage or one option, is called a *piece*. The items of a
set share a piece if they have the same text. Two sets never share one.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.inputs.eval_sets import EvalItems
from evalcache.leaks.inputs.item import Item
from evalcache.leaks.matching.rules import PieceGroup
from evalcache.leaks.text import symbols
from evalcache.leaks.text.hashing import hash_words
from evalcache.leaks.text.words import has_unspaced_script, length_in_words

# Answers and other extra fields may be whole web pages, so only their start is searched for.
_MAX_ANSWERS, _MAX_ANSWER_CHARACTERS = 32, 8000


class ItemPieces(NamedTuple):
    """An `Item`, with the number of a piece in place of each text."""

    question: PieceGroup
    contexts: Sequence[PieceGroup] = ()
    options: PieceGroup = ()
    answers: PieceGroup = ()
    others: Sequence[PieceGroup] = ()
    with_instructions: PieceGroup = ()
    turns: PieceGroup = ()
    passages: Sequence[PieceGroup] = ()
    # The pieces of the question and contexts that have symbols and no words, such as a maze.
    # No other field has a piece without words.
    symbol_pieces: PieceGroup = ()

    @property
    def prompt(self) -> PieceGroup:
        """All that the model is shown: the contexts, the question and the options."""
        return (*itertools.chain(*self.contexts), *self.question, *self.options)


class PieceTable:
    """The pieces of all eval sets.

    `texts`, `hashes`, `words` and `lengths` are indexed by piece, and `items` by item.
    """

    def __init__(self, items: EvalItems) -> None:
        self.texts: list[str] = []
        self.items: list[ItemPieces] = []
        # For each eval set, the numbers of its pieces.
        self.by_set: list[range] = []
        for eval_set in items.sets:
            first = len(self.texts)
            numbers: dict[str, int] = {}
            self.items += [
                _number_texts(items.text_items[n], numbers, first) for n in eval_set.items
            ]
            self.by_set.append(range(first, first + len(numbers)))
            self.texts += numbers
        self.hashes = hash_words(self.texts)
        # Each piece's word hashes as bytes, 8 for a word.
        self.words = self.hashes.texts()
        # Each piece's `length_in_words`. It is less than its `size` in a script without spaces.
        self.lengths = [self._length_of(piece) for piece in range(len(self.texts))]
        # For the last piece of a question, its answer if that is made only of symbols.
        self.symbol_answers = {
            item.question[-1]: self.texts[item.answers[0]]
            for item in self.items
            if item.question and item.answers and not self.words[item.answers[0]]
        }
        if not all(self.words):
            self.items = list(map(self._separate_symbol_pieces, self.items))

    def size(self, piece: int) -> int:
        """Return the number of word hashes that a piece has."""
        return len(self.words[piece]) // 8

    def length(self, group: Iterable[int]) -> float:
        """Return the length of several pieces, with a word for the label between each two."""
        return sum(self.lengths[piece] + 1 for piece in group) - 1

    def word_hashes(self, group: Iterable[int]) -> list[int]:
        """Return the hashes of the words of several pieces, end to end."""
        joined = b"".join(self.words[piece] for piece in group)
        return list(np.frombuffer(joined, np.uint64).tolist())

    def _length_of(self, piece: int) -> float:
        text = self.texts[piece]
        if not text.isascii() and has_unspaced_script(text):
            return length_in_words(text)
        return self.size(piece)

    def _separate_symbol_pieces(self, item: ItemPieces) -> ItemPieces:
        """Take the pieces without words out of an item's fields, as no search can find them."""

        def with_words(group: PieceGroup) -> PieceGroup:
            return tuple(piece for piece in group if self.words[piece])

        return ItemPieces(
            question=with_words(item.question),
            contexts=tuple(filter(None, map(with_words, item.contexts))),
            options=with_words(item.options),
            answers=with_words(item.answers),
            others=tuple(filter(None, map(with_words, item.others))),
            with_instructions=with_words(item.with_instructions),
            turns=with_words(item.turns),
            passages=tuple(map(with_words, item.passages)),
            symbol_pieces=tuple(
                piece
                for piece in itertools.chain(item.question, *item.contexts)
                if not self.words[piece] and any(symbols.symbol_outline(self.texts[piece]))
            ),
        )


def _number_texts(item: Item, numbers: dict[str, int], first: int) -> ItemPieces:
    """Replace an item's texts by numbers. A new text joins `numbers`, which start at `first`."""

    def number(texts: Sequence[str]) -> PieceGroup:
        return tuple([numbers.setdefault(text, first + len(numbers)) for text in texts])

    def number_truncated(texts: Sequence[str]) -> PieceGroup:
        return number([text[:_MAX_ANSWER_CHARACTERS] for text in texts[:_MAX_ANSWERS]])

    return ItemPieces(
        question=number(item.question),
        contexts=tuple(map(number, item.contexts)),
        options=number(item.options),
        answers=number_truncated(item.answers),
        others=tuple(map(number_truncated, item.others)),
        with_instructions=number([item.with_instructions] if item.with_instructions else ()),
        turns=number(item.turns),
        passages=tuple(map(number, item.passages)),
    )
