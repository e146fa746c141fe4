"""What a training row must hold to leak an eval item. `planner` writes these rules.

They refer to an item's texts as *pieces*, by their numbers in a `PieceTable`.
"""

from collections.abc import Sequence
from typing import NamedTuple

# The numbers of some pieces, in the order in which the item has them.
PieceGroup = tuple[int, ...]

# A text that more items than this have is their template, and identifies none of them.
MAX_SHARING_ITEMS = 3


class MatchRule(NamedTuple):
    """One way in which a row can hold a verbatim copy of an item.

    The row must have every `required` piece, and `optional` pieces that weigh `min_weight`.
    """

    item: int
    required: PieceGroup
    # Every matching row has one of these pieces, so only they are searched for.
    anchors: PieceGroup
    # Each entry is a piece and its weight.
    optional: tuple[tuple[int, float], ...] = ()
    min_weight: float = 0
    # The text is so short that it counts only as whole lines, fields, messages or rows.
    is_short: bool = False
    # The text is only a part of what identifies the item, so a match is reported as `near`.
    is_partial: bool = False
    # These pieces must be close by too, but one of their words may be changed.
    edited: PieceGroup = ()
    # These pieces have symbols and no words, and must be close by too.
    symbol_pieces: PieceGroup = ()


class NearTarget(NamedTuple):
    """Some pieces of an item, of which a row may hold an edited copy."""

    item: int
    pieces: PieceGroup
    # `--write-clean` removes a matching row only if it also asks this question.
    question: PieceGroup
    # The kind of finding that a match gives: "near" or "answer".
    kind: str = "near"
    # Whether the pieces identify the item by themselves, so that looser matches count too.
    is_question: bool = False
    # If the pieces are a shared passage, these are all the items that have it.
    sharers: Sequence[int] = ()

    @property
    def items(self) -> Sequence[int]:
        """The items that a match leaks."""
        return self.sharers or [self.item]
