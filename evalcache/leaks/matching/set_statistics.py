"""Measures how particular each text of an eval set is to its item.

A *piece* is one text of an item, by its number in a `PieceTable`. A piece that many items have, or
that is made of phrases which other questions have too, does not identify an item.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from evalcache.leaks.matching.piece_table import PieceTable
from evalcache.leaks.matching.rules import MAX_SHARING_ITEMS, PieceGroup
from evalcache.leaks.matching.symbol_variants import SymbolVariants
from evalcache.leaks.text.hashing import Sequences, concat_ranges, ngram_hashes
from evalcache.leaks.text.words import SHORTEST_WORDS

# A stem is a question that could stand in any exam, such as "Which one weakens the argument?".
# It has at most this many words.
LONGEST_STEM = 24
# A question's own words are those in no 3-word phrase that another question has. With fewer than
# this, it is a stock question.
MIN_OWN_WORDS = 2
_PHRASE_WORDS = 3


class SetStatistics:
    """Counts over the items of one eval set. Repeats of an item count once."""

    def __init__(self, table: PieceTable, items: range, variants: SymbolVariants) -> None:
        self._table, self._variants, self._keys = table, variants, variants.keys
        # For each item, the first item of the set with the same prompt. That is usually itself.
        self.originals: list[int] = []
        firsts: dict[tuple[Hashable, ...], int] = {}
        for item in items:
            pieces = table.items[item]
            key = tuple([self._keys[piece] for piece in (*pieces.prompt, *pieces.symbol_pieces)])
            self.originals.append(firsts.setdefault(key, item) if key else item)
        distinct = [table.items[item] for item in firsts.values()]
        self.distinct_items = len(distinct)

        self._items_with = Counter(
            key
            for each in distinct
            for key in self._keys_of(
                itertools.chain(each.prompt, each.answers, each.turns, *each.others)
            )
        )
        self._option_sets = Counter(
            self._keys_of(each.options) for each in distinct if each.options
        )
        questions = [each.question for each in distinct if each.contexts or each.options]
        self._own_words = self._count_own_words(itertools.chain(*questions))
        stock_questions = sum(map(self.is_stock, questions))
        # Whether so many questions are stock that the other short ones are probably stems too.
        self.has_stems = stock_questions > max(len(questions) / 3, MAX_SHARING_ITEMS)

    def items_with(self, piece: int) -> int:
        """Return how many items have this piece."""
        return self._items_with[self._keys[piece]]

    def items_with_rarest(self, group: PieceGroup) -> int:
        """Return how many items have the rarest of these pieces, or 0 for no pieces."""
        return min(map(self.items_with, group), default=0)

    def items_with_options(self, options: PieceGroup) -> int:
        """Return how many items have just these options, in any order."""
        return self._option_sets[self._keys_of(options)]

    def own_words(self, group: PieceGroup) -> float:
        """Return how many words of these pieces are in no phrase that another question has."""
        lengths = self._table.lengths
        return round(sum(self._own_words.get(self._keys[p], lengths[p]) for p in group), 3)

    def is_stock(self, question: PieceGroup) -> bool:
        """Return whether a question is too common, whole or in its phrases, to identify an item."""
        count = self.items_with_rarest(question)
        if self._table.length(question) > LONGEST_STEM:
            return count > MAX_SHARING_ITEMS
        return count > 1 or self.own_words(question) < MIN_OWN_WORDS

    def is_particular(self, group: PieceGroup) -> bool:
        """Return whether these pieces have enough text that no other item has to identify one."""
        own = [piece for piece in group if self.items_with(piece) <= 1]
        return sum(self._table.lengths[piece] for piece in own) >= SHORTEST_WORDS

    def _keys_of(self, group: Iterable[int]) -> frozenset[Hashable]:
        return frozenset(map(self._keys.__getitem__, group))

    def _count_own_words(self, pieces: Iterable[int]) -> dict[Hashable, float]:
        # A piece that its symbols tell apart has no words of its own, and needs none.
        by_key = {self._keys[p]: p for p in pieces if not self._variants.differs_by_symbols(p)}
        if not by_key:
            return {}
        shares = _own_shares(self._table.hashes.select(list(by_key.values())))
        return {
            key: share * self._table.lengths[piece]
            for (key, piece), share in zip(by_key.items(), shares, strict=True)
        }


def _own_shares(texts: Sequences) -> list[float]:
    """Return, for each text, the share of its words that are in no phrase which another has."""
    sizes = np.diff(texts.bounds)
    counts = np.maximum(sizes - _PHRASE_WORDS + 1, 0)
    places = concat_ranges(texts.bounds[:-1], counts)
    owners = np.repeat(np.arange(len(sizes)), counts)
    phrases = ngram_hashes(texts.values, _PHRASE_WORDS)[places]
    _, first, group = np.unique(phrases, return_index=True, return_inverse=True)
    shared = places[np.bincount(group, owners != owners[first][group])[group] > 0]
    is_own = np.ones(len(texts.values), bool)
    is_own[(shared[:, None] + np.arange(_PHRASE_WORDS)).ravel()] = False
    return list((np.add.reduceat(is_own, texts.bounds[:-1], dtype=int) / sizes).tolist())
