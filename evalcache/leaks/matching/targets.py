"""Collects what the scan looks for: the pieces and matching rules of all eval sets."""

import itertools
from collections import defaultdict
from collections.abc import Iterator

from evalcache.leaks.inputs.eval_sets import EvalItems
from evalcache.leaks.matching.piece_table import PieceTable
from evalcache.leaks.matching.planner import ItemPlanner
from evalcache.leaks.matching.rules import MatchRule, NearTarget, PieceGroup
from evalcache.leaks.matching.set_statistics import SetStatistics
from evalcache.leaks.matching.symbol_variants import SymbolVariants
from evalcache.leaks.text import symbols

# This many words of labels and instructions may stand around each piece of a copy.
_LABEL_WORDS = 8


class Targets:
    """All that the matchers need to know about the eval items.

    Each eval set is analysed by itself, so adding one changes no finding about another.
    """

    def __init__(self, items: EvalItems) -> None:
        self.pieces = PieceTable(items)
        self.rules: list[MatchRule] = []
        self.near_targets: list[NearTarget] = []
        # For a piece that only its symbols tell from others, the marks that a copy must keep.
        self.required_marks: dict[int, symbols.RequiredMarks] = {}
        # For each item: the words in its prompt, and the first item of its set with that prompt.
        self.sizes = [sum(map(self.pieces.size, item.prompt)) for item in self.pieces.items]
        self.originals: list[int] = []
        # The items with no text that is enough by itself, and those that cannot be found at all.
        self.too_short: set[int] = set()
        self.unchecked: set[int] = set()
        for eval_set, pieces in zip(items.sets, self.pieces.by_set, strict=True):
            self._add_set(items, eval_set.items, pieces)

    def reach(self, rule: MatchRule) -> int:
        """Return how many words from its anchor a copy that follows this rule may extend."""
        longest = max((self.pieces.size(piece) for piece, _ in rule.optional), default=0)
        labels = _LABEL_WORDS * (len(rule.required) + len(rule.optional))
        return self.sizes[rule.item] + longest + labels

    def _add_set(self, items: EvalItems, members: range, pieces: range) -> None:
        table = self.pieces
        variants = SymbolVariants(table.texts, table.words, pieces, set(self._questions(members)))
        self.required_marks |= variants.required_marks
        stats = SetStatistics(table, members, variants)
        self.originals += stats.originals

        sharers: dict[PieceGroup, list[int]] = defaultdict(list)
        for item in members:
            for passage in table.items[item].passages:
                sharers[passage].append(item)

        for item in members:
            planner = ItemPlanner(table, stats, item)
            rules, near_targets = planner.plan(
                question_is_guessed=items.text_items[item].question_is_guessed
            )
            self.rules += rules
            self.near_targets += near_targets
            if all(rule.is_short or rule.optional or rule.is_partial for rule in rules):
                self.too_short.add(item)
            if not rules:
                self.unchecked.add(item)
            # A shared passage is searched for once, under the first item that has it.
            for passage in table.items[item].passages:
                if passage in sharers:
                    target = NearTarget(
                        item, passage, planner.question, sharers=sharers.pop(passage)
                    )
                    self.near_targets.append(target)

    def _questions(self, members: range) -> Iterator[int]:
        """Yield the pieces that ask something or give its context, and no options or answers."""
        for item in members:
            pieces = self.pieces.items[item]
            yield from itertools.chain(
                pieces.question, pieces.with_instructions, pieces.turns, *pieces.contexts
            )
