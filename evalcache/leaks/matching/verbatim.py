"""Finds word-for-word copies of eval items, whatever stands between their fields or turns.

A *piece* is one text of an item, and a `MatchRule` says which pieces make a copy.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalcache.leaks.matching.block_words import BlockWords
from evalcache.leaks.matching.exact_search import ExactSearch
from evalcache.leaks.matching.rules import MatchRule
from evalcache.leaks.matching.short_anchors import ShortAnchorFilter
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.text import lines, symbols
from evalcache.leaks.text.words import SHORTEST_WORDS

# The positions, in words, at which some text starts and ends in a block.
Span = tuple[int, int]
# Anchors are grouped by these minimum lengths, as a search for longer patterns is quicker.
_ANCHOR_LENGTHS = (SHORTEST_WORDS, SHORTEST_WORDS // 2, 1)


class Match(NamedTuple):
    """A place in a block that satisfies a rule. `kind` is "exact", "contained" or "near"."""

    item: int
    kind: str
    spans: list[Span]
    # This is false if the row has only a part of the item, such as its short question.
    is_copy: bool


class VerbatimMatcher:
    """Searches for each rule's anchor, and looks for the rule's other pieces only around it."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._pieces = targets.pieces
        self._symbol_checks: dict[int, symbols.SymbolCheck] = {}
        by_length: dict[int, dict[int, list[MatchRule]]] = defaultdict(lambda: defaultdict(list))
        short = []
        for rule in targets.rules:
            for anchor in rule.anchors:
                size = targets.pieces.size(anchor)
                if size >= SHORTEST_WORDS or (rule.is_short and len(rule.required) == 1):
                    by_length[next(n for n in _ANCHOR_LENGTHS if size >= n)][anchor].append(rule)
                else:
                    short.append((anchor, rule))
        self._searches = [
            (ExactSearch(targets.pieces.hashes.select(list(rules)), shortest), list(rules.items()))
            for shortest, rules in by_length.items()
        ]
        self._short_anchors = ShortAnchorFilter(targets, short) if short else None

    def find(self, texts: BlockWords) -> Iterator[Match]:
        """Yield every match of a rule in a block."""
        for start, anchor, rule in self._anchors(texts):
            end = start + self._pieces.size(anchor)
            is_within = texts.is_running_text or texts.row_of(start) == texts.row_of(end - 1)
            if is_within and (match := self._match(rule, anchor, (start, end), texts)):
                yield match

    def _anchors(self, texts: BlockWords) -> Iterator[tuple[int, int, MatchRule]]:
        """Yield the position of each anchor in a block, its piece, and a rule that it anchors."""
        for search, anchors in self._searches:
            for start, _, numbers in search.within(texts.values):
                for number in numbers:
                    anchor, rules = anchors[number]
                    yield from ((start, anchor, rule) for rule in rules)
        if not self._short_anchors:
            return
        for start, anchor, rule in self._short_anchors.places(texts):
            if texts.has(self._pieces.words[anchor], start):
                yield start, anchor, rule

    def _match(self, rule: MatchRule, anchor: int, span: Span, texts: BlockWords) -> Match | None:
        """Check the rest of a rule whose anchor was found at `span`."""
        # Comparing symbols is slow, so it comes last. But where items differ only in symbols, it
        # rules out all but one of their rules, so it comes first.
        symbols_first = anchor in self._targets.required_marks
        if symbols_first and not self._symbols_agree(anchor, texts, span[0]):
            return None
        if rule.edited and not self._has_edited_pieces(rule, span, texts):
            return None
        located = self._locate_pieces(rule, anchor, span, texts)
        if located is None:
            return None
        spans = list(located.values())
        is_exact = all(texts.is_whole(*each) for each in spans) or _fill_one_text(spans, texts)
        if rule.is_short and not (is_exact or self._are_lines(rule, located, texts)):
            return None
        if rule.is_short and len(spans) == 1 and texts.is_label(span[0]):
            return None
        if not (symbols_first or self._symbols_agree(anchor, texts, span[0])):
            return None
        if not self._has_symbol_pieces(rule, span, texts):
            return None
        if rule.is_partial:
            return Match(rule.item, "near", spans, is_copy=bool(rule.edited))
        return Match(rule.item, "exact" if is_exact else "contained", spans, is_copy=True)

    def _locate_pieces(
        self, rule: MatchRule, anchor: int, span: Span, texts: BlockWords
    ) -> dict[int, Span] | None:
        """Return where each piece of a rule stands, or None if the row has too few of them."""
        located = {anchor: span}
        for piece in rule.required:
            if not (found := located.get(piece) or self._locate(piece, rule, span, texts)):
                return None
            located[piece] = found
        for piece, _ in rule.optional:
            if found := located.get(piece) or self._locate(piece, rule, span, texts):
                located[piece] = found
        weight = sum(weight for piece, weight in rule.optional if piece in located)
        return located if weight >= rule.min_weight else None

    def _are_lines(self, rule: MatchRule, located: dict[int, Span], texts: BlockWords) -> bool:
        """Return whether each piece of a short item fills a whole field, line or turn."""
        # A row with the item's own options is a copy, so options here belong to another question.
        if rule.is_partial and lines.lists_options(texts.text_at(min(located.values())[0])):
            return False
        return all(
            texts.is_whole(*span) or texts.is_whole_line(*span, self._pieces.texts[piece])
            for piece, span in located.items()
        )

    def _symbols_agree(self, piece: int, texts: BlockWords, start: int) -> bool:
        """Return whether a piece's words at `start` also have the piece's symbols."""
        targets, in_row = self._targets, texts.text_at(start)
        in_item, size = targets.pieces.texts[piece], targets.pieces.size(piece)
        # Most copies are the same to the letter, and their words need not be located. A piece that
        # is short or ends in a symbol could be the start of another formula, so it must be whole.
        is_closed = size >= SHORTEST_WORDS and (in_item[-1] in ".?" or in_item[-1].isalnum())
        is_literal = in_item in in_row if is_closed else in_item == in_row
        if is_literal and piece not in targets.required_marks:
            return True
        if piece not in self._symbol_checks:
            self._symbol_checks[piece] = symbols.SymbolCheck(
                in_item,
                targets.required_marks.get(piece, {}),
                targets.pieces.symbol_answers.get(piece, ""),
            )
        return self._symbol_checks[piece].accepts(texts.gaps(start, start + size))

    def _has_symbol_pieces(self, rule: MatchRule, anchor: Span, texts: BlockWords) -> bool:
        if not rule.symbol_pieces:
            return True
        gaps = texts.gaps(*texts.around(*anchor, self._targets.reach(rule)))
        return all(
            symbols.has_symbol_text(gaps, self._pieces.texts[piece]) for piece in rule.symbol_pieces
        )

    def _has_edited_pieces(self, rule: MatchRule, anchor: Span, texts: BlockWords) -> bool:
        """Return whether all but one of the words of `rule.edited` are near the anchor."""
        in_item = self._pieces.word_hashes(rule.edited)
        in_row = texts.values[slice(*texts.around(*anchor, self._targets.reach(rule)))]
        return len(set(in_item).difference(in_row.tolist())) <= 1

    def _locate(self, piece: int, rule: MatchRule, anchor: Span, texts: BlockWords) -> Span | None:
        """Return where a piece stands in the anchor's row, if it does.

        Short texts could be in one row by chance, so they must be close, or be whole fields.
        """
        words, size = self._pieces.words[piece], self._pieces.size(piece)
        is_strong_anchor = not texts.is_running_text and (
            anchor[1] - anchor[0] >= SHORTEST_WORDS or texts.is_whole(*anchor)
        )
        may_be_anywhere = is_strong_anchor and self._pieces.lengths[piece] >= SHORTEST_WORDS
        reach = len(texts.values) if may_be_anywhere else self._targets.reach(rule)
        low, high = texts.around(*anchor, reach)
        whole_fields = texts.whole_texts_equal_to(words, anchor[0]) if is_strong_anchor else []
        after_anchor = texts.positions_of(words, anchor[1], high)
        for start in itertools.chain(
            whole_fields, after_anchor, texts.positions_of(words, low, high)
        ):
            if self._symbols_agree(piece, texts, start):
                return start, start + size
        return None


def _fill_one_text(spans: Sequence[Span], texts: BlockWords) -> bool:
    """Return whether these spans together make up one whole field, message or row."""
    start, end = min(spans)[0], max(end for _, end in spans)
    return end - start <= sum(b - a for a, b in spans) and texts.is_whole(start, end)
