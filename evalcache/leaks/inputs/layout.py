"""Decides the role of each field of an eval file: question, context, option or answer.

The values decide wherever they can, and a field's name only settles what they leave open. If
nothing shows which field is the question, every long text is checked as one.
"""

import enum
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.columns import (
    EARLIER_TURNS,
    PROSE_WORDS,
    REPLIES,
    Cells,
    Column,
    cells_of,
    measure_column,
    prose_length,
)
from evalcache.leaks.inputs.fields import Row, no_text
from evalcache.leaks.inputs.item import Item
from evalcache.leaks.inputs.nesting import QUESTION_TERMS, leaf_name
from evalcache.leaks.text.words import SHORTEST_WORDS

_OPTION_TERMS = {"choice", "choices", "option", "options"}
_CONTEXT_NAMES = {"context", "passage", "input"}
_PROGRAM_TERMS = {"code", "program", "function"}
_CONTEXT_WORDS = 6
# A question is a template if it recurs in more rows than this, and has fewer words than this.
_MOST_REPEATS, _STEM_WORDS = 3, 16


class _Role(enum.Enum):
    """What a field is to its item."""

    QUESTION = enum.auto()
    CONTEXT = enum.auto()
    OPTION = enum.auto()
    ANSWER = enum.auto()
    OTHER = enum.auto()


class _QuestionColumns(NamedTuple):
    """The fields that may hold the question. A row's question is the first that it fills."""

    columns: list[Column]
    is_guess: bool


class Layout:
    """The roles of the fields of one eval file, and the items that its rows make."""

    def __init__(
        self, rows: list[Row], labels: Sequence[str], answer: str | None, path: str
    ) -> None:
        """Analyse the rows. `labels` and `answer` are the fields that the user named as such."""
        self._cells = list(map(cells_of, rows))
        values = defaultdict(list)
        for cells in self._cells:
            for name, texts in cells.items():
                if texts:
                    values[name].append(texts)
        skipped = {"id", *map(fields.plain_name, labels)}
        columns = [
            measure_column(n, v) for n, v in values.items() if fields.plain_name(n) not in skipped
        ]
        columns = [column for column in columns if not column.is_id]
        answers = [
            c for c in columns if c.is_answer or leaf_name(c.name) == fields.plain_name(answer)
        ]
        questions, self._question_is_guessed = _find_questions(
            [c for c in columns if c not in answers],
            has_output=any("output" in c.terms for c in answers),
        )
        if not questions:
            questions = [column for column in answers if column.words >= PROSE_WORDS]
        if not questions:
            raise no_text(path, fields.names_in(rows))
        self._question_fields = [column.name for column in questions]
        chats = {n.removesuffix(REPLIES) for n in fields.names_in(self._cells) if REPLIES in n}
        self._role_of = dict(
            _assign_roles(columns, questions[0], answers, questions[0].name in chats)
        )
        self._turn_fields = {
            column.name
            for column in columns
            if not column.name.endswith(REPLIES) and _holds_turns(column, questions[0], chats)
        }
        # An ordered set of the fields that the items were read from. `items` fills it.
        self.fields_read: dict[str, None] = {}

    def items(self) -> Iterator[Item]:
        """Yield the item of each row."""
        names = [next(filter(cells.get, self._question_fields), "") for cells in self._cells]
        questions = [tuple(cells.get(n, ())) for cells, n in zip(self._cells, names, strict=True)]
        counts = Counter(questions)
        # Most rows fill the same fields.
        fields_by_role = functools.cache(self._fields_by_role)
        for cells, name, question in zip(self._cells, names, questions, strict=True):
            is_template = not question or _is_template(question, counts[question], len(questions))
            filled = tuple(filter(cells.get, cells))
            by_role = fields_by_role(filled, name, is_template)
            yield Item(
                question=_texts_of(cells, by_role[_Role.QUESTION]),
                contexts=tuple(cells[field] for field in by_role[_Role.CONTEXT]),
                options=_texts_of(cells, by_role[_Role.OPTION]),
                answers=_texts_of(cells, by_role[_Role.ANSWER]),
                others=tuple(cells[field] for field in by_role[_Role.OTHER]),
                question_is_guessed=self._question_is_guessed,
                turns=_texts_of(cells, [field for field in filled if field in self._turn_fields]),
            )

    def _fields_by_role(
        self, filled: tuple[str, ...], question: str, is_template: bool
    ) -> dict[_Role, list[str]]:
        """Sort the fields that a row fills by their role, given the one with its question."""
        roles = {question: _Role.QUESTION} if question else {}
        roles |= {n: self._role_of[n] for n in filled if n in self._role_of and n != question}
        by_role: dict[_Role, list[str]] = {role: [] for role in _Role}
        for name, role in roles.items():
            if leaf_name(question) == "instruction" and leaf_name(name) in _CONTEXT_NAMES:
                role = _Role.QUESTION  # An instruction is incomplete without its input.
            elif is_template and role is _Role.OTHER:
                role = _Role.CONTEXT
            by_role[role].append(name)
            if role is not _Role.ANSWER and (role is not _Role.OTHER or self._question_is_guessed):
                self.fields_read[name.partition("\0")[0]] = None
        return by_role


def _is_template(question: Sequence[str], count: int, total: int) -> bool:
    """Return whether a question that `count` of `total` rows have is their template.

    A long question that recurs in a few rows is not: that is one item with several samples.
    """
    return count > max(total / 2, 1) or (
        count > _MOST_REPEATS and prose_length(" ".join(question)) < _STEM_WORDS
    )


def _texts_of(cells: Cells, names: list[str]) -> tuple[str, ...]:
    return tuple([text for name in names for text in cells[name]])


def _holds_turns(column: Column, question: Column, chats: set[str]) -> bool:
    """Return whether a field holds what the user says in a conversation."""
    if column.name.removesuffix(EARLIER_TURNS) in chats or (chats and column is question):
        return True
    is_named = {"turn", "turns"} & set(column.terms) or leaf_name(column.name) in fields.USER_ROLES
    is_listed = (
        column is question and column.lists >= 0.5 and _OPTION_TERMS.isdisjoint(column.terms)
    )
    return column.words >= PROSE_WORDS and not column.is_answer and bool(is_named or is_listed)


def _is_argument(column: Column, columns: list[Column], has_output: bool) -> bool:
    """Return whether this is an `input` to which another field, such as a program, is applied."""
    if leaf_name(column.name) not in ("input", "inputs"):
        return False
    others = [other for other in columns if other is not column and other.words >= PROSE_WORDS]
    if has_output and any(_PROGRAM_TERMS & set(other.terms) for other in others):
        return True
    return column.literal_share > 0.5 and any(
        other.is_varied_prose and other.words >= SHORTEST_WORDS for other in others
    )


def _find_questions(columns: list[Column], *, has_output: bool) -> _QuestionColumns:
    """Choose the question fields: by a usual name, a hint in the name, a "?", or length."""
    columns = [column for column in columns if not column.name.endswith(EARLIER_TURNS)]
    columns = [c for c in columns if not _is_argument(c, columns, has_output)]
    single = [c for c in columns if c.lists < 0.5 or "." not in c.name]
    named = [c for name in fields.QUESTIONS for c in single if leaf_name(c.name) == name]
    named.sort(key=lambda column: ("." in column.name, column.words < 1.5))
    varied = [c for c in columns if c.is_varied_prose and _OPTION_TERMS.isdisjoint(c.terms)]
    hinted = sorted((c for c in varied if QUESTION_TERMS & set(c.terms)), key=lambda c: -c.words)
    asking = [column for column in varied if column.question_share > 0.5]
    if named:
        best = named[0]
        # A field such as `text` may as well be the passage that the questions are about.
        is_clear = leaf_name(best.name) in (*QUESTION_TERMS, "messages", "turns")
        has_rival = hinted or (asking and not best.is_varied_prose)
        if is_clear or not has_rival:
            return _QuestionColumns(named, is_guess=best.words < PROSE_WORDS or "." in best.name)
    if hinted:
        return _QuestionColumns(hinted + named, is_guess=hinted[0].words < _CONTEXT_WORDS)
    if asking:
        return _QuestionColumns(asking, is_guess=False)
    prose = varied or [column for column in columns if column.words >= PROSE_WORDS]
    numbered = _numbered_columns(columns)
    unnumbered = [c for c in prose if c not in numbered and c.lists < 0.5]
    long = [column for column in unnumbered if column.words >= SHORTEST_WORDS]
    return _QuestionColumns(list(dict.fromkeys(long + unnumbered + prose)), is_guess=True)


def _numbered_columns(columns: list[Column]) -> list[Column]:
    """Return the fields whose names differ only in a last letter or number, like `sol1`, `sol2`."""
    stems = defaultdict(list)
    for column in columns:
        stems[re.sub(r"\d+$|.$", "", column.name.strip())].append(column)
    return [column for group in stems.values() if len(group) > 1 for column in group]


def _assign_roles(
    columns: list[Column], question: Column, answers: list[Column], is_chat: bool
) -> Iterator[tuple[str, _Role]]:
    """Yield each field's name and role. Labels and boilerplate get none."""
    rest = [column for column in columns if column is not question]
    numbered = _numbered_columns([column for column in rest if not _is_label(column)])
    for column in rest:
        is_before = columns.index(column) < columns.index(question)
        is_listed = column.lists >= 0.5 and not (is_before or column.is_answer)
        if _is_label(column) and leaf_name(column.name) not in _OPTION_TERMS:
            continue
        # A chat is the whole prompt, so the lists beside it are not taken for its options.
        is_option = _OPTION_TERMS & set(column.terms) or (
            not is_chat and (column in numbered or is_listed)
        )
        if column.is_boilerplate and not (is_option or column in answers):
            continue
        if leaf_name(column.name) in _CONTEXT_NAMES or column.name.endswith(EARLIER_TURNS):
            yield column.name, _Role.CONTEXT
        elif is_option:
            yield column.name, _Role.OPTION
        elif column in answers:
            yield column.name, _Role.ANSWER
        elif is_before and column.words >= max(_CONTEXT_WORDS, question.words / 2):
            yield column.name, _Role.CONTEXT
        elif column.words >= PROSE_WORDS or column.distinct > 0.5 >= question.distinct:
            yield column.name, _Role.OTHER
    # This applies to a row whose question is in another field.
    yield question.name, _Role.OTHER


def _is_label(column: Column) -> bool:
    """Return whether a field has a few short values that recur, such as a subject or a letter."""
    return (
        column.words < PROSE_WORDS
        and column.distinct < 0.05
        and leaf_name(column.name) not in _CONTEXT_NAMES
    )
