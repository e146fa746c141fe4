"""The symbols between words, which tell `2 + 3` from `2 - 3`, and `( [` from `< <`.

Copies gain and lose punctuation, so the search goes by words alone. A copy is ruled out afterwards,
gap by gap. As a rule it may have more or fewer symbols than the item, but no others. Where symbols
are all that tells the item from others of its set, it must have just those.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from evalcache.leaks.markup import TAG, is_formatting, unescaped
from evalcache.leaks.words import Located

# A mark is one symbol, one tag or a line break.
Marks = tuple[str, ...]
# For the number of a gap, the marks that a copy must keep there.
Telling = Mapping[int, frozenset[str]]

_SPELLINGS = {
    "<=": "\u2264", ">=": "\u2265", "!=": "\u2260", "\u2192": "->", "\u21d2": "=>", "\u00b1": "+/-",
    "\u2212": "-", "\u2013": "-", "\u00d7": "*", "\u00b7": "*", "\u22c5": "*", "\u00f7": "/",
    "\u2044": "/", "\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"', "\ufe0f": "",
    "\\(": "", "\\)": "", "\\[": "", "\\]": "",
}  # fmt: skip
_SPELLING = re.compile("|".join(map(re.escape, _SPELLINGS)))
_MARK = re.compile(rf"{TAG.pattern}|<\||\|>|\n|\S")
_PUNCTUATION, _WIDE_PUNCTUATION = ".,;!?", "\u3001\u3002\uff01\uff0c\uff1a\uff1b\uff1f"
# What closes a clause. Without a space after it, as in `3.5` or `a?b`, it does more than that.
_CLAUSE_END = re.compile(rf"""^(?:[{_PUNCTUATION}]+(?=[\s"'<])|[:{_WIDE_PUNCTUATION}]+)""")
# These signs mark where a copy ends, unless the item itself is about such signs.
_BREAKS = frozenset(["\n", '"', "'", "`", ":", "=", "|", "<|", "|>"])
_BLANK = re.compile(r"(?:\(\)|_+)[.?\u3002]?")
# These brackets belong to a label before or after a copy, such as [INST].
_LABEL_BEFORE = re.compile(r"^[)\]]")
_LABEL_AFTER = re.compile(r"(?:(?<=\s)[(\[]|\[/)\Z")
_FIGURE_MARKS = _FEWEST_NUMBERS = 3


@functools.lru_cache(maxsize=1 << 14)
def _marks(gap: str) -> Marks:
    """The punctuation that closes the word before the gap is left out."""
    plain = unicodedata.normalize("NFKC", _CLAUSE_END.sub("", unescaped(gap)))
    spelled = _SPELLING.sub(lambda found: _SPELLINGS[found[0]], plain)
    return tuple(mark[0].lower().replace(" ", "") for mark in _MARK.finditer(spelled))


@functools.lru_cache(maxsize=1 << 14)
def _kind(mark: str) -> str:
    """Signs of one kind can stand in for each other. Empty for what only lays a text out."""
    if mark[1:]:
        name = re.match(r"</?([a-z][\w:-]*)", mark)
        return "tag" if name and not is_formatting(name[1]) else ""
    if mark in "-*/^%&" or unicodedata.category(mark) == "Sm":
        return "operator"
    if mark in "()[]{}":
        return "bracket"
    return "symbol" if unicodedata.category(mark) == "So" else ""


def _without_label(gap: str) -> str:
    """Leaves out the brackets of a label such as "(A)", as copies write those in many ways."""
    return re.sub(r"^[)\]](?!\S)|(?<=\n)[(\[]\Z", "", gap)


def _has_a_sign(gaps: Iterable[str]) -> bool:
    return any(_kind(mark) for gap in gaps for mark in _marks(gap))


def count_signs(text: str) -> int:
    return sum(bool(_kind(m)) for gap in Located(text).gaps() for m in _marks(_without_label(gap)))


def outline(text: str) -> tuple[Marks, ...]:
    """For each gap, the marks that would set this text apart from another with its words."""
    return tuple(map(_outline, Located(text).gaps()))


@functools.lru_cache(maxsize=1 << 14)
def _outline(gap: str) -> Marks:
    marks = tuple(mark for mark in _marks(gap) if mark not in ("\n", '"', "'", "`"))
    if gap == "-" or _BLANK.fullmatch("".join(marks)):
        return ()
    # In a maze or in Morse code, even full stops count.
    is_joined = gap.startswith(tuple(_PUNCTUATION)) and not _CLAUSE_END.match(gap)
    if is_joined or len(marks) >= _FIGURE_MARKS:
        return marks
    return tuple(mark for mark in marks if _kind(mark) or mark[1:])


def telling(outlines: Iterable[tuple[Marks, ...]]) -> dict[int, frozenset[str]]:
    """The gaps in which texts with the same words differ, each with the marks that they have."""
    gaps = enumerate(map(set, zip(*outlines, strict=True)))
    return {place: frozenset().union(*forms) for place, forms in gaps if len(forms) > 1}


class Signs:
    """The symbols of one text of an item."""

    def __init__(self, text: str, telling: Telling, answer: str = "") -> None:
        """A copy may go on with the `answer`, which can be made of the same symbols."""
        located = Located(text)
        self._gaps, self._answer = located.gaps(), f" {answer}\n"
        self._numbers = {n for n, start in enumerate(located.starts) if text[start].isdigit()}
        self._telling, last = dict(telling), len(located.starts)
        # Symbols after a last colon are what the text asks about.
        figure = _outline(self._gaps[-1]) if self._gaps[-1].startswith((":", "\uff1a")) else ()
        if sum(map(bool, map(_kind, figure))) > 1:
            self._telling.setdefault(last, frozenset(figure))
        # A row of numbers says nothing without its signs.
        is_numbers = len(self._numbers) == last >= _FEWEST_NUMBERS
        self._needs_a_sign = is_numbers and _has_a_sign(self._gaps)

    def agree(self, gaps: Sequence[str]) -> bool:
        """Whether the same words, with these gaps before, between and after them, are a copy."""
        if not all(self._is_kept(place, gaps[place]) for place in self._telling):
            return False
        if self._needs_a_sign and not _has_a_sign(gaps):
            return False
        return not any(
            self._conflicts(place, gap)
            for place, gap in enumerate(gaps)
            if gap != self._gaps[place]
        )

    def _is_kept(self, place: int, gap: str) -> bool:
        alphabet = self._telling[place]
        ours = _figure(self._gaps[place], alphabet)
        if place == 0:
            return ours in _beginnings(gap, alphabet)
        if place < len(self._gaps) - 1:
            return ours == _figure(gap, alphabet)
        endings = _endings(gap, alphabet)
        return ours in endings or ours + _figure(self._answer, alphabet) in endings

    def _conflicts(self, place: int, theirs: str) -> bool:
        ours = self._gaps[place]
        if place in self._numbers:
            # A dash before a copy may be a bullet.
            is_negative = _is_minus(ours) or (place > 0 and _is_minus(theirs))
            if is_negative and not ("-" in _marks(ours) and "-" in _marks(theirs)):
                return True
        if 0 < place < len(self._gaps) - 1:
            return _are_other_signs(ours, theirs) or _group_otherwise(ours, theirs)
        # At either end, only what is on the same line and inside the same quotes counts.
        near = [re.split(r"""[\n"']|\\n""", gap)[0 if place else -1] for gap in (ours, theirs)]
        return _are_other_signs(*near)


def has_figure(gaps: Iterable[str], figure: str) -> bool:
    """Whether a text without words, such as a row of brackets, stands whole in one of the gaps."""
    alphabet = _alphabet(figure)
    ours = _figure(f"\n{figure}", alphabet)
    for gap in set(gaps) - {" "}:
        runs = _runs(_LABEL_AFTER.sub("", gap), alphabet)
        starts = (n for n, run in enumerate(runs) if run and run == ours[: len(run)])
        if any(ours in itertools.accumulate(runs[first:]) for first in starts):
            return True
    return False


@functools.lru_cache(maxsize=1 << 14)
def _alphabet(text: str) -> frozenset[str]:
    return frozenset(itertools.chain(*outline(text)))


@functools.lru_cache(maxsize=1 << 14)
def _runs(gap: str, alphabet: frozenset[str]) -> tuple[Marks, ...]:
    """The signs and the marks of the alphabet, from each break to the next."""
    runs: list[list[str]] = [[]]
    for mark in _marks(gap):
        if mark not in alphabet and (mark in _BREAKS or mark[1:]):
            runs.append([])
        elif mark in alphabet or (_kind(mark) and mark != "*"):  # Asterisks are often emphasis.
            runs[-1].append(mark)
    return tuple(map(tuple, runs))


@functools.lru_cache(maxsize=1 << 14)
def _figure(gap: str, alphabet: frozenset[str]) -> Marks:
    return tuple(itertools.chain(*_runs(gap, alphabet)))


def _beginnings(gap: str, alphabet: frozenset[str]) -> set[Marks]:
    """What a copy after this gap may be taken to begin with: all from any break on."""
    runs = _runs(_LABEL_BEFORE.sub("", gap), alphabet)
    return {tuple(itertools.chain(*runs[first:])) for first in range(len(runs))}


@functools.lru_cache(maxsize=1 << 10)
def _endings(gap: str, alphabet: frozenset[str]) -> set[Marks]:
    """What a copy before this gap may be taken to end with: all up to any break."""
    ended = re.sub(
        " (->|\u2192) ", r"\n\1 ", _LABEL_AFTER.sub("", gap)
    )  # An arrow leads to an answer.
    return set(itertools.accumulate(_runs(ended, alphabet)))


def _is_minus(gap: str) -> bool:
    """Whether the gap makes the number after it negative, as a hyphen or a subtraction does not."""
    return bool(re.search("[^-)][-\u2212\u2013]\\Z", TAG.sub("", unescaped(gap))))


@functools.lru_cache(maxsize=1 << 14)
def _are_other_signs(ours: str, theirs: str) -> bool:
    """Whether, in some kind of sign, neither gap is the other with signs left out."""
    return not all(
        _is_within(ours, theirs, kind) or _is_within(theirs, ours, kind)
        for kind in ("operator", "bracket", "symbol", "tag")
    )


def _is_within(gap: str, other: str, kind: str) -> bool:
    # An angle is an operator and a bracket.
    angles = ("<", ">") if kind == "bracket" else ()
    signs = (mark for mark in _marks(_without_label(gap)) if _kind(mark) == kind or mark in angles)
    remaining = iter(_marks(other))
    return all(sign in remaining for sign in signs)


def _group_otherwise(ours: str, theirs: str) -> bool:
    """Whether both gaps have one operator, with other parentheses, as in `(2 + 3) * 4`."""
    first, second = _marks(ours), _marks(theirs)
    # A hyphen proves no formula: it may be all the punctuation that a copy has kept.
    shared = set(first) & set(second) - {"-"}
    if "\n" in first + second or "operator" not in map(_kind, shared):
        return False
    return any(first.count(bracket) != second.count(bracket) for bracket in "()")
