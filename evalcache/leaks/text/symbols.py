"""Compares the symbols between words, which tell `2 + 3` from `2 - 3`, and `( [` from `< <`.

Copies gain and lose punctuation, so the search goes by words alone. This module rules a match out
afterwards. As a rule a copy may have more or fewer symbols than the item, but no different ones.
Where symbols are all that tells an item from others of its set, a copy must have just those.

- A *gap* is the text before, between or after words. Gap n comes before word n.
- A *mark* is one symbol, tag or line break in a gap.
- A *sign* is a mark with a meaning: an operator, a bracket, a pictograph, or a tag that does more
  than format text.
- An *alphabet* is a set of marks that count in some comparison, even if they are not signs.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from evalcache.leaks.text.markup import TAG, decode_escapes, is_formatting
from evalcache.leaks.text.words import WordOffsets

# The marks of one gap, in order.
Marks = tuple[str, ...]
# For a gap's number, the marks in which a copy must agree exactly with the item there.
RequiredMarks = Mapping[int, frozenset[str]]

# Different ways to write one symbol are made equal. LaTeX's math delimiters are dropped.
_SPELLINGS = {
    "<=": "\u2264", ">=": "\u2265", "!=": "\u2260", "\u2192": "->", "\u21d2": "=>", "\u00b1": "+/-",
    "\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u22c5": "*", "\u00f7": "/",
    "\u2044": "/", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\ufe0f": "",
    "\\(": "", "\\)": "", "\\[": "", "\\]": "",
}  # fmt: skip
_SPELLING = re.compile("|".join(map(re.escape, _SPELLINGS)))
_MARK = re.compile(rf"{TAG.pattern}|<\||\|>|\n|\S")
_PUNCTUATION, _WIDE_PUNCTUATION = ".,;!?", "\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f"
# Punctuation that closes a clause. Without a space after it, as in `3.5` or `a?b`, it means more.
_CLAUSE_END = re.compile(rf"""^(?:[{_PUNCTUATION}]+(?=[\s"'<])|[:{_WIDE_PUNCTUATION}]+)""")
# These marks show where a copy ends, unless the item itself is about such marks.
_BREAKS = frozenset(["\n", '"', "'", "`", ":", "=", "|", "<|", "|>"])
# A blank to fill in, which copies write in many ways.
_BLANK = re.compile(r"(?:\(\)|_+)[.?\u3002]?")
# These brackets belong to a label before or after a copy, such as [INST].
_LABEL_BEFORE = re.compile(r"^[)\]]")
_LABEL_AFTER = re.compile(r"(?:(?<=\s)[(\[]|\[/)\Z")
# A gap with this many marks is a drawing, in which every mark counts.
_MARKS_IN_DRAWING = 3
# A text of this many numbers and no other words is a formula or a list.
_FEWEST_NUMBERS = 3


@functools.lru_cache(maxsize=1 << 14)
def _marks(gap: str) -> Marks:
    """Return the marks of a gap, without the punctuation that closes the word before it."""
    plain = unicodedata.normalize("NFKC", _CLAUSE_END.sub("", decode_escapes(gap)))
    spelled = _SPELLING.sub(lambda found: _SPELLINGS[found[0]], plain)
    return tuple(mark[0].lower().replace(" ", "") for mark in _MARK.finditer(spelled))


@functools.lru_cache(maxsize=1 << 14)
def _sign_kind(mark: str) -> str:
    """Return the kind of sign that a mark is, or "" if it only punctuates or formats."""
    if len(mark) > 1:
        name = re.match(r"</?([a-z][\w:-]*)", mark)
        return "tag" if name and not is_formatting(name[1]) else ""
    if mark in "-*/^%&" or unicodedata.category(mark) == "Sm":
        return "operator"
    if mark in "()[]{}":
        return "bracket"
    return "symbol" if unicodedata.category(mark) == "So" else ""


def _without_label(gap: str) -> str:
    """Remove the brackets of a label such as "(A)", as copies write those in many ways."""
    return re.sub(r"^[)\]](?!\S)|(?<=\n)[(\[]\Z", "", gap)


def _has_a_sign(gaps: Iterable[str]) -> bool:
    return any(_sign_kind(mark) for gap in gaps for mark in _marks(gap))


def count_signs(text: str) -> int:
    """Return how many operators, brackets, pictographs and meaningful tags a text has."""
    gaps = map(_without_label, WordOffsets(text).gaps())
    return sum(1 for gap in gaps for mark in _marks(gap) if _sign_kind(mark))


def symbol_outline(text: str) -> tuple[Marks, ...]:
    """Return, for each gap, the marks that could tell this text from another with its words."""
    return tuple(map(_gap_outline, WordOffsets(text).gaps()))


@functools.lru_cache(maxsize=1 << 14)
def _gap_outline(gap: str) -> Marks:
    marks = tuple(mark for mark in _marks(gap) if mark not in ("\n", '"', "'", "`"))
    if gap == "-" or _BLANK.fullmatch("".join(marks)):
        return ()
    # In a maze or in Morse code, even full stops count.
    is_joined = gap.startswith(tuple(_PUNCTUATION)) and not _CLAUSE_END.match(gap)
    if is_joined or len(marks) >= _MARKS_IN_DRAWING:
        return marks
    return tuple(mark for mark in marks if _sign_kind(mark) or len(mark) > 1)


def differing_marks(outlines: Iterable[tuple[Marks, ...]]) -> dict[int, frozenset[str]]:
    """Return the gaps in which texts with the same words differ, each with all of its marks."""
    gaps = enumerate(map(set, zip(*outlines, strict=True)))
    return {gap_number: frozenset().union(*forms) for gap_number, forms in gaps if len(forms) > 1}


class SymbolCheck:
    """The symbols of one text of an eval item, against which a match can be checked."""

    def __init__(self, text: str, required: RequiredMarks, answer: str = "") -> None:
        """Take the text, and the marks in which a copy must agree with it exactly.

        A copy may go on with `answer`, which can be made of the same symbols.
        """
        located = WordOffsets(text)
        self._gaps, self._answer = located.gaps(), f" {answer}\n"
        self._numbers = {n for n, start in enumerate(located.starts) if text[start].isdigit()}
        self._required, last = dict(required), len(located.starts)
        # Symbols after a last colon are what the text asks about.
        drawing = _gap_outline(self._gaps[-1]) if self._gaps[-1].startswith((":", "\uff1a")) else ()
        if len([mark for mark in drawing if _sign_kind(mark)]) > 1:
            self._required.setdefault(last, frozenset(drawing))
        # A row of numbers says nothing without its signs.
        is_numbers = len(self._numbers) == last >= _FEWEST_NUMBERS
        self._needs_a_sign = is_numbers and _has_a_sign(self._gaps)

    def accepts(self, gaps: Sequence[str]) -> bool:
        """Return whether the text's words, with these gaps around them, are a copy of it."""
        if not all(self._has_required_marks(n, gaps[n]) for n in self._required):
            return False
        if self._needs_a_sign and not _has_a_sign(gaps):
            return False
        return not any(
            self._conflicts(gap_number, gap)
            for gap_number, gap in enumerate(gaps)
            if gap != self._gaps[gap_number]
        )

    def _has_required_marks(self, gap_number: int, gap: str) -> bool:
        """Return whether a match's gap has exactly the required marks of the item's gap."""
        alphabet = self._required[gap_number]
        ours = _significant_marks(self._gaps[gap_number], alphabet)
        if gap_number == 0:
            return ours in _beginnings(gap, alphabet)
        if gap_number < len(self._gaps) - 1:
            return ours == _significant_marks(gap, alphabet)
        endings = _endings(gap, alphabet)
        return ours in endings or ours + _significant_marks(self._answer, alphabet) in endings

    def _conflicts(self, gap_number: int, theirs: str) -> bool:
        """Return whether a match's gap has signs that change the meaning of the item's gap."""
        ours = self._gaps[gap_number]
        if gap_number in self._numbers:
            # A dash before a copy may be a bullet.
            is_negative = _is_minus(ours) or (gap_number > 0 and _is_minus(theirs))
            if is_negative and not ("-" in _marks(ours) and "-" in _marks(theirs)):
                return True
        if 0 < gap_number < len(self._gaps) - 1:
            return _signs_differ(ours, theirs) or _parentheses_differ(ours, theirs)
        # At either end, only what is on the same line and inside the same quotes counts.
        near = [re.split(r"""[\n"']|\\n""", gap)[0 if gap_number else -1] for gap in (ours, theirs)]
        return _signs_differ(*near)


def has_symbol_text(gaps: Iterable[str], text: str) -> bool:
    """Return whether a text without words, such as a row of brackets, is whole in some gap."""
    alphabet = _alphabet(text)
    ours = _significant_marks(f"\n{text}", alphabet)
    for gap in set(gaps) - {" "}:
        runs = _runs(_LABEL_AFTER.sub("", gap), alphabet)
        starts = (n for n, run in enumerate(runs) if run and run == ours[: len(run)])
        if any(ours in itertools.accumulate(runs[first:]) for first in starts):
            return True
    return False


@functools.lru_cache(maxsize=1 << 14)
def _alphabet(text: str) -> frozenset[str]:
    return frozenset(itertools.chain(*symbol_outline(text)))


@functools.lru_cache(maxsize=1 << 14)
def _runs(gap: str, alphabet: frozenset[str]) -> tuple[Marks, ...]:
    """Split a gap at its breaks, and return the signs and the marks of `alphabet` in each part."""
    runs: list[list[str]] = [[]]
    for mark in _marks(gap):
        if mark not in alphabet and (mark in _BREAKS or len(mark) > 1):
            runs.append([])
        # An asterisk is often only Markdown's emphasis.
        elif mark in alphabet or (_sign_kind(mark) and mark != "*"):
            runs[-1].append(mark)
    return tuple(map(tuple, runs))


@functools.lru_cache(maxsize=1 << 14)
def _significant_marks(gap: str, alphabet: frozenset[str]) -> Marks:
    """Return a gap's signs, and those of its marks that are in `alphabet`."""
    return tuple(itertools.chain(*_runs(gap, alphabet)))


def _beginnings(gap: str, alphabet: frozenset[str]) -> set[Marks]:
    """Return the marks that a copy after this gap may begin with: all from any break on."""
    runs = _runs(_LABEL_BEFORE.sub("", gap), alphabet)
    return {tuple(itertools.chain(*runs[first:])) for first in range(len(runs))}


@functools.lru_cache(maxsize=1 << 10)
def _endings(gap: str, alphabet: frozenset[str]) -> set[Marks]:
    """Return the marks that a copy before this gap may end with: all up to any break."""
    # An arrow leads to an answer, so the copy may end before it.
    ended = re.sub(" (->|\u2192) ", r"\n\1 ", _LABEL_AFTER.sub("", gap))
    return set(itertools.accumulate(_runs(ended, alphabet)))


def _is_minus(gap: str) -> bool:
    """Return whether the gap makes the next number negative. A hyphen or subtraction does not."""
    return bool(re.search("[^-)][-\u2212\u2013]\\Z", TAG.sub("", decode_escapes(gap))))


@functools.lru_cache(maxsize=1 << 14)
def _signs_differ(ours: str, theirs: str) -> bool:
    """Return whether, for some kind of sign, neither gap is the other with signs left out."""
    return not all(
        _is_subsequence(ours, theirs, kind) or _is_subsequence(theirs, ours, kind)
        for kind in ("operator", "bracket", "symbol", "tag")
    )


def _is_subsequence(gap: str, other: str, kind: str) -> bool:
    """Return whether the gap's signs of this kind occur in `other`, in the same order."""
    # `<` and `>` are operators, and brackets too.
    angles = ("<", ">") if kind == "bracket" else ()
    signs = (
        mark for mark in _marks(_without_label(gap)) if _sign_kind(mark) == kind or mark in angles
    )
    remaining = iter(_marks(other))
    return all(sign in remaining for sign in signs)


def _parentheses_differ(ours: str, theirs: str) -> bool:
    """Return whether the gaps share an operator but not their parentheses, as in `(2 + 3) * 4`."""
    first, second = _marks(ours), _marks(theirs)
    # A hyphen proves no formula: it may be all the punctuation that a copy has kept.
    shared = set(first) & set(second) - {"-"}
    if "\n" in first + second or "operator" not in map(_sign_kind, shared):
        return False
    return any(first.count(bracket) != second.count(bracket) for bracket in "()")
