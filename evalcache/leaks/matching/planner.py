"""Decides what a training row must hold to leak one eval item.

A question is enough by itself if it is long and particular to its item. If it is short, or a stem
that could stand in any exam, the row needs so much of the item's other text that chance is ruled
out. The table under "Items" in `docs/reference/leaks.md` gives the cases.

A *piece* is one text of an item, by its number in a `PieceTable`.

A *stock* question is too common to identify its item. An *anchor* is a piece whose hit makes a rule
worth checking. A *near target* is a text whose edited copies are searched for.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from evalcache.leaks.matching.piece_table import PieceTable
from evalcache.leaks.matching.rules import MAX_SHARING_ITEMS, MatchRule, NearTarget, PieceGroup
from evalcache.leaks.matching.set_statistics import LONGEST_STEM, MIN_OWN_WORDS, SetStatistics
from evalcache.leaks.text import symbols
from evalcache.leaks.text.words import LONG_WORDS, NGRAM_WORDS, SHORTEST_WORDS, split_words

# A stub, such as "A." or "Thank you", has fewer words and signs than this, and fewer letters.
_STUB_WORDS, _STUB_LETTERS = 3, 12
# A short question after a context needs this many words of its own to be enough by itself.
_MIN_OWN_WORDS_AFTER_CONTEXT = 7
# A longer prompt is not a near target as a whole, if a part of it identifies the item.
_LONGEST_WHOLE_TARGET = 400
# A piece of more items than this is a slow anchor: each hit is checked against all their rules.
_MAX_ITEMS_PER_ANCHOR = 50


class ItemPlan(NamedTuple):
    """How an item is searched for: verbatim by `rules`, and in edited copies by `near_targets`."""

    rules: list[MatchRule]
    near_targets: list[NearTarget]


class ItemPlanner:
    """Writes the rules for one item. Call `plan` once."""

    def __init__(self, table: PieceTable, stats: SetStatistics, item: int) -> None:
        self._table, self._stats, self._item = table, stats, item
        self._pieces = table.items[item]
        # The item's question, without any field that is the same in many items.
        self.question = self._without_template(self._pieces.question)
        self._rules: list[MatchRule] = []
        # The groups of pieces that each identify the item by themselves, the best first.
        self._sufficient: list[PieceGroup] = []

    def plan(self, *, question_is_guessed: bool) -> ItemPlan:
        """Return the item's plan. If the question field is a guess, each long field counts too."""
        pieces, stats = self._pieces, self._stats
        if pieces.contexts or pieces.options or self._table.length(self.question) < SHORTEST_WORDS:
            self._plan_with_context_and_options()
        else:
            self._add_sufficient(self.question)
        if question_is_guessed:
            for group in filter(stats.is_particular, pieces.others):
                self._add_sufficient(group)
        if len(pieces.turns) > 1:
            self._plan_turns()
        if pieces.with_instructions and (self._rules or pieces.symbol_pieces):
            self._rules.append(self._require(pieces.with_instructions))
        # A question that no other item has needs no symbols to tell it from the others.
        if pieces.symbol_pieces and (stats.distinct_items == 1 or stats.is_stock(self.question)):
            self._rules = [r._replace(symbol_pieces=pieces.symbol_pieces) for r in self._rules]
        return ItemPlan(self._rules, list(self._near_targets()))

    def _without_template(self, question: PieceGroup) -> PieceGroup:
        if len(question) <= 1:
            return question
        own = tuple(p for p in question if self._stats.items_with(p) <= MAX_SHARING_ITEMS)
        return own if self._table.length(own) >= SHORTEST_WORDS else question

    def _add_sufficient(self, group: PieceGroup) -> None:
        self._rules.append(self._require(group))
        self._sufficient.append(group)

    def _plan_with_context_and_options(self) -> None:
        """Add the rules for an item that is anything but one long question."""
        pieces, stats, question = self._pieces, self._stats, self.question
        length = self._table.length(question)
        contexts = list(filter(stats.is_particular, pieces.contexts))
        contexts.sort(key=self._table.length, reverse=True)
        particular = [*contexts, *filter(stats.is_particular, [pieces.options])]

        # After a context, a short question may be one that would fit many contexts.
        follows_context = bool(contexts) and length <= LONGEST_STEM
        is_stock = stats.is_stock(question) or (follows_context and stats.has_stems)
        is_unique = stats.items_with_rarest(question) == 1
        own_words = 0 if is_stock else stats.own_words(question)
        is_generic = is_stock or (follows_context and own_words < _MIN_OWN_WORDS_AFTER_CONTEXT)

        if length >= SHORTEST_WORDS and (not is_generic or (is_unique and not particular)):
            self._add_sufficient(question)
            self._add_options_with_edited_question()
            return

        self._add_options_with_edited_question()
        if is_stock:
            for group in particular:
                self._add_sufficient(group)
        if not self._is_stub(pieces.prompt):
            self._rules.append(self._require(pieces.prompt))
        if question:
            self._add_question_with_enough(
                max(own_words, MIN_OWN_WORDS) if is_unique else own_words
            )
        is_stem = is_stock and (contexts or stats.has_stems or not is_unique)
        if question != pieces.prompt and not (is_stem or self._is_stub(question)):
            self._rules.append(self._require(question)._replace(is_partial=True))

    def _add_options_with_edited_question(self) -> None:
        """Add a rule for all the options beside a short question in which a word may be changed.

        The n-gram search misses such a copy: short options have no n-grams, and one edit may break
        all those of a short question.
        """
        pieces, table, stats = self._pieces, self._table, self._stats
        options = pieces.options
        if (
            pieces.contexts
            or len(options) < 3
            or not 1 < table.length(pieces.question) < LONG_WORDS
        ):
            return
        anchor = min(options, key=lambda p: (stats.items_with(p), -len(table.texts[p])))
        is_rare = stats.items_with(anchor) <= _MAX_ITEMS_PER_ANCHOR
        is_own = stats.items_with_options(options) == 1
        if is_rare and is_own and table.length(pieces.prompt) > SHORTEST_WORDS:
            self._rules.append(
                MatchRule(self._item, options, (anchor,), is_partial=True, edited=pieces.question)
            )

    def _add_question_with_enough(self, own_words: float) -> None:
        """Add a rule for the question with enough of the rest, such as only the right option."""
        lengths = self._table.lengths
        weights = self._weights_of_the_rest(own_words)
        # The question alone was not enough, so something must be added however long it is.
        min_weight = max(SHORTEST_WORDS - own_words, MIN_OWN_WORDS + 1)
        # The lighter pieces cannot reach `min_weight`, so every match has one of `heaviest`.
        heaviest, remaining = [], sum(weights.values())
        for piece in sorted(weights, key=weights.__getitem__, reverse=True):
            if remaining >= min_weight:
                heaviest.append(piece)
                remaining -= weights[piece]
        if not heaviest:
            return
        [anchor] = self._require(self.question).anchors
        is_common = self._stats.items_with(anchor) > _MAX_ITEMS_PER_ANCHOR
        is_poor_anchor = is_common or lengths[anchor] < min(lengths[piece] for piece in heaviest)
        anchors = tuple(heaviest) if is_poor_anchor else (anchor,)
        self._rules.append(
            MatchRule(self._item, self.question, anchors, tuple(weights.items()), min_weight)
        )

    def _weights_of_the_rest(self, own_words: float) -> dict[int, float]:
        """Weigh each piece that is not in the question: by its length, or as 1 if it is common."""
        pieces, lengths, words = self._pieces, self._table.lengths, self._table.words
        rest = [*pieces.prompt, *itertools.chain(*pieces.others)]
        if own_words:
            rest += pieces.answers
        question_words = b"".join(words[piece] for piece in self.question)
        most_for_passage = max(MAX_SHARING_ITEMS, self._stats.distinct_items / 10)
        weights = {}
        for piece in {words[p]: p for p in rest if words[p] not in question_words}.values():
            count = self._stats.items_with(piece)
            is_passage = lengths[piece] >= LONG_WORDS and (own_words or count <= most_for_passage)
            weights[piece] = lengths[piece] + 1 if count <= 1 or is_passage else 1
        return weights

    def _plan_turns(self) -> None:
        """Add a rule for each turn that asks by itself. A short follow-up would fit any chat."""
        most_items = max(1, min(MAX_SHARING_ITEMS, self._stats.distinct_items // 2))
        planned = set(self._sufficient)
        for number, piece in enumerate(self._pieces.turns):
            turn = (piece,)
            if turn in planned or self._stats.items_with(piece) > most_items:
                continue
            if self._table.lengths[piece] >= SHORTEST_WORDS:
                self._add_sufficient(turn)
            elif number == 0 and not self._is_stub(turn):
                self._rules.append(self._require(turn))

    def _is_stub(self, group: PieceGroup) -> bool:
        """Return whether these pieces are too short to mean anything, even as a whole line."""
        if self._table.length(group) >= SHORTEST_WORDS:
            return False
        text = " ".join(self._table.texts[piece] for piece in group)
        words = split_words(text)
        if len(words) >= _STUB_WORDS or sum(map(len, words)) >= _STUB_LETTERS:
            return False
        return not words or len(words) + symbols.count_signs(text) < _STUB_WORDS

    def _require(self, group: PieceGroup) -> MatchRule:
        """Return a rule that requires all these pieces. Its anchor is the longest rare one."""
        lengths, items_with = self._table.lengths, self._stats.items_with
        if len(group) == 1:
            return MatchRule(self._item, group, group, is_short=lengths[group[0]] < SHORTEST_WORDS)
        anchor = max(group, key=lambda p: (items_with(p) <= _MAX_ITEMS_PER_ANCHOR, lengths[p]))
        is_short = self._table.length(group) < SHORTEST_WORDS
        return MatchRule(self._item, group, (anchor,), is_short=is_short)

    def _near_targets(self) -> Iterator[NearTarget]:
        """Yield each sufficient group, then the whole prompt, and then each long field alone."""
        item, pieces, sufficient = self._item, self._pieces, self._sufficient
        question = sufficient[0] if sufficient else self.question
        for group in sufficient:
            is_turn = group[0] in pieces.turns
            yield NearTarget(item, group, group if is_turn else question, is_question=True)
        rest = pieces.question[1:], pieces.contexts, pieces.options, pieces.answers, pieces.others
        if sufficient and not any(rest):
            return

        length = self._table.length
        whole = tuple(piece for piece in pieces.prompt if self._table.size(piece) >= NGRAM_WORDS)
        is_too_long = sufficient and length(whole) > _LONGEST_WHOLE_TARGET
        if whole and whole not in sufficient and not is_too_long:
            yield NearTarget(item, whole, question, is_question=True)

        asked = [*pieces.contexts, *((piece,) for piece in pieces.question)]
        answers = [(piece,) for piece in (*pieces.options, *pieces.answers)] + [*pieces.others]
        for kind, groups in (("near", asked), ("answer", answers)):
            for group in groups:
                if length(group) >= LONG_WORDS and group not in (*sufficient, whole):
                    yield NearTarget(item, group, question, kind)
