"""The operators between words, which tell `2 + 3` from `2 - 3`.

Copies gain and lose punctuation, so the search ignores it. A copy is ruled out only afterwards,
where both texts have an operator in one place and those differ, or one has a negative number.
"""

import functools
import re
from collections.abc import Sequence

from evalcache.leaks.markup import unmarked
from evalcache.leaks.words import folded

# Control characters stand in for those that ASCII lacks, as they part words too.
_SPELLINGS = {
    "<=": "\1", "\u2264": "\1", ">=": "\2", "\u2265": "\2", "!=": "\3", "\u2260": "\3",
    "\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u00f7": "/",
}  # fmt: skip
_OPERATORS = "-+*/=<>^%\1\2\3"
_MINUS, _NEGATIVE = 1, 1 << len(_OPERATORS)
_SPELLING = re.compile("|".join(_SPELLINGS))
_has_operator = re.compile(f"[{_OPERATORS}]").search
_WORD = re.compile("([A-Za-z0-9\x80-\U0010ffff]+)")


def signs_of(text: str) -> list[int]:
    """For each word, a set of bits for the operators before it. Empty if the text has none."""
    text = _SPELLING.sub(lambda found: _SPELLINGS[found[0]], unmarked(text))
    if not _has_operator(text):
        return []
    parts = _WORD.split(" " + folded(text))
    return [
        _bits(gap, word[0].isdigit()) for gap, word in zip(parts[::2], parts[1::2], strict=False)
    ]


@functools.lru_cache(maxsize=4096)
def _bits(gap: str, is_before_number: bool) -> int:
    is_negative = is_before_number and gap.endswith("-") and gap[-2:-1] not in ("", "-", ")")
    return sum(1 << n for n, sign in enumerate(_OPERATORS) if sign in gap) | _NEGATIVE * is_negative


def agree(item: Sequence[int], copy: Sequence[int]) -> bool:
    """Whether the same words say the same. What stands before a copy is none of its own."""
    size = max(len(item), len(copy))
    for place, (ours, theirs) in enumerate(
        zip(item or [0] * size, copy or [0] * size, strict=True)
    ):
        if ours != theirs and (place or ours & _NEGATIVE):
            if ours & ~theirs & ~_NEGATIVE and theirs & ~ours & ~_NEGATIVE:
                return False
            if (ours | theirs) & _NEGATIVE and not ours & theirs & _MINUS:
                return False
    return True
