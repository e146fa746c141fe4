"""What each field of an eval file is to its item: question, context, option or answer.

The values decide wherever they can. A name only settles what they leave open, and a layout with
no sign of which text is the question has every long text checked as one.
"""

import dataclasses
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.columns import (
    EARLIER,
    PROSE_WORDS,
    REPLIES,
    Column,
    cells_of,
    describe,
    prose_length,
)
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.nesting import ASKING, last_name
from evalcache.leaks.words import SHORTEST_WORDS

_CHOOSING = {"choice", "choices", "option", "options"}
_SETTING = {"context", "passage", "input"}
_PROGRAMS = {"code", "program", "function"}
_CONTEXT_WORDS = 6
_MOST_REPEATS, _STEM_WORDS = 3, 16
_ROLES = ("question", "context", "option", "answer", "other")


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """An item's texts. A group holds those of one field."""

    question: Sequence[str] = ()
    contexts: Sequence[Sequence[str]] = ()
    options: Sequence[str] = ()
    answers: Sequence[str] = ()
    # Its other texts, and whether any of them may be the real question.
    others: Sequence[Sequence[str]] = ()
    is_unsure: bool = False
    # The question with the instructions that the whole set has around it.
    framed: str = ""
    # What the user says in a conversation, in order.
    turns: Sequence[str] = ()
    # The passages that it shares with other items of its set.
    passages: Sequence[Sequence[str]] = ()

    @property
    def posed(self) -> list[str]:
        return [*itertools.chain(*self.contexts), *self.question, *self.options]


class Layout:
    def __init__(
        self, rows: list[Row], labels: Sequence[str], answer: str | None, path: str
    ) -> None:
        """`labels` and `answer` are fields that the user has named as such."""
        self._cells = list(map(cells_of, rows))
        values = defaultdict(list)
        for cells in self._cells:
            for name, texts in cells.items():
                if texts:
                    values[name].append(texts)
        skipped = {"id", *map(fields.plain_name, labels)}
        columns = [describe(n, v) for n, v in values.items() if fields.plain_name(n) not in skipped]
        columns = [column for column in columns if not column.is_id]
        answers = [
            c for c in columns if c.is_answer or last_name(c.name) == fields.plain_name(answer)
        ]
        questions, self._is_unsure = _questions(
            [c for c in columns if c not in answers],
            has_output=any("output" in c.terms for c in answers),
        )
        if not questions:
            questions = [column for column in answers if column.words >= PROSE_WORDS]
        if not questions:
            raise no_text(path, fields.names_in(rows))
        self._questions = [column.name for column in questions]
        chats = {n.removesuffix(REPLIES) for n in fields.names_in(self._cells) if REPLIES in n}
        self._roles = dict(_roles(columns, questions[0], answers, questions[0].name in chats))
        self._spoken = {
            column.name
            for column in columns
            if not column.name.endswith(REPLIES) and _holds_turns(column, questions[0], chats)
        }
        self.posing: dict[str, None] = {}

    def items(self) -> Iterator[Item]:
        """Afterwards, `posing` has the fields that posed a question."""
        firsts = [next(filter(cells.get, self._questions), "") for cells in self._cells]
        stems = [tuple(cells.get(n, ())) for cells, n in zip(self._cells, firsts, strict=True)]
        counts, known = Counter(stems), functools.cache(self._fields_by_role)
        for cells, first, stem in zip(self._cells, firsts, stems, strict=True):
            is_template = not stem or _is_template(stem, counts[stem], len(stems))
            question, contexts, options, answers, others, turns = (
                names and tuple([cells[name] for name in names])
                for names in known(tuple(filter(cells.get, cells)), first, is_template)
            )
            yield Item(
                _joined(question),
                contexts,
                _joined(options),
                _joined(answers),
                others,
                self._is_unsure,
                turns=_joined(turns),
            )

    def _fields_by_role(self, filled: tuple[str, ...], first: str, is_template: bool) -> list[Any]:
        own = dict.fromkeys(filter(None, [first]), "question") | {
            n: self._roles[n] for n in filled if n in self._roles and n != first
        }
        if last_name(first) == "instruction":  # It is incomplete without its input.
            own |= {name: "question" for name in own if last_name(name) in _SETTING}
        if is_template:
            own |= {name: "context" for name, role in own.items() if role == "other"}
        for name, role in own.items():
            if role != "answer" and (role != "other" or self._is_unsure):
                self.posing[name.partition("\0")[0]] = None
        by_role = [tuple(name for name in own if own[name] == role) for role in _ROLES]
        return [*by_role, tuple(name for name in filled if name in self._spoken)]


def _is_template(stem: Sequence[str], count: int, total: int) -> bool:
    """A long question that recurs in some rows is one item with several samples."""
    return count > max(total / 2, 1) or (
        count > _MOST_REPEATS and prose_length(" ".join(stem)) < _STEM_WORDS
    )


def _joined(groups: Sequence[list[str]]) -> tuple[str, ...]:
    return tuple(itertools.chain(*groups)) if groups else ()


def _holds_turns(column: Column, question: Column, chats: set[str]) -> bool:
    if column.name.removesuffix(EARLIER) in chats or (chats and column is question):
        return True
    is_named = {"turn", "turns"} & set(column.terms) or last_name(column.name) in fields.USER_ROLES
    is_listed = column is question and column.lists >= 0.5 and _CHOOSING.isdisjoint(column.terms)
    return column.words >= PROSE_WORDS and not column.is_answer and bool(is_named or is_listed)


def _is_argument(column: Column, columns: list[Column], has_output: bool) -> bool:
    """Whether `input` only holds what the text of another field is applied to."""
    if last_name(column.name) not in ("input", "inputs"):
        return False
    others = [other for other in columns if other is not column and other.words >= PROSE_WORDS]
    if has_output and any(_PROGRAMS & set(other.terms) for other in others):
        return True
    return column.literals > 0.5 and any(
        other.is_telling and other.words >= SHORTEST_WORDS for other in others
    )


def _questions(columns: list[Column], *, has_output: bool) -> tuple[list[Column], bool]:
    """A row's question is the first of these that it has. Also, whether that is a guess."""
    columns = [column for column in columns if not column.name.endswith(EARLIER)]
    columns = [c for c in columns if not _is_argument(c, columns, has_output)]
    single = [c for c in columns if c.lists < 0.5 or "." not in c.name]
    named = [c for name in fields.QUESTIONS for c in single if last_name(c.name) == name]
    named.sort(key=lambda column: ("." in column.name, column.words < 1.5))
    telling = [c for c in columns if c.is_telling and _CHOOSING.isdisjoint(c.terms)]
    hinted = sorted((c for c in telling if ASKING & set(c.terms)), key=lambda c: -c.words)
    asking = [column for column in telling if column.asks > 0.5]
    # A field such as `text` may as well be the passage that the questions are about.
    is_plain = named and last_name(named[0].name) in (*ASKING, "messages", "turns")
    if named and (is_plain or not (hinted or (asking and not named[0].is_telling))):
        return named, named[0].words < PROSE_WORDS or "." in named[0].name
    if hinted:
        return hinted + named, hinted[0].words < _CONTEXT_WORDS
    if asking:
        return asking, False
    prose = telling or [column for column in columns if column.words >= PROSE_WORDS]
    alike = _alike(columns)
    apart = [c for c in prose if c not in alike and c.lists < 0.5]
    long = [column for column in apart if column.words >= SHORTEST_WORDS]
    return list(dict.fromkeys(long + apart + prose)), True


def _alike(columns: list[Column]) -> list[Column]:
    """Those whose names differ only in a last letter or number, as `sol1` and `sol2` do."""
    stems = defaultdict(list)
    for column in columns:
        stems[re.sub(r"\d+$|.$", "", column.name.strip())].append(column)
    return [column for group in stems.values() if group[1:] for column in group]


def _roles(
    columns: list[Column], question: Column, answers: list[Column], is_chat: bool
) -> Iterator[tuple[str, str]]:
    rest = [column for column in columns if column is not question]
    alike = _alike([column for column in rest if not _is_label(column)])
    for column in rest:
        is_before = columns.index(column) < columns.index(question)
        is_listed = column.lists >= 0.5 and not (is_before or column.is_answer)
        if _is_label(column) and last_name(column.name) not in _CHOOSING:
            continue
        # A chat is the whole prompt, so the lists beside it are not taken for its options.
        is_option = _CHOOSING & set(column.terms) or (
            not is_chat and (column in alike or is_listed)
        )
        if column.is_frame and not (is_option or column in answers):
            continue
        if last_name(column.name) in _SETTING or column.name.endswith(EARLIER):
            yield column.name, "context"
        elif is_option:
            yield column.name, "option"
        elif column in answers:
            yield column.name, "answer"
        elif is_before and column.words >= max(_CONTEXT_WORDS, question.words / 2):
            yield column.name, "context"
        elif column.words >= PROSE_WORDS or column.distinct > 0.5 >= question.distinct:
            yield column.name, "other"
    yield question.name, "other"


def _is_label(column: Column) -> bool:
    """A few short values that recur, such as a subject or the letter of the right option."""
    return (
        column.words < PROSE_WORDS
        and column.distinct < 0.05
        and last_name(column.name) not in _SETTING
    )


def no_such_field(path: str, name: str, present: set[str]) -> InputError:
    return InputError(f"No row of {path} has a value in {name!r}. {_listing(present)}")


def no_text(path: str, present: set[str]) -> InputError:
    return InputError(
        f"No field of {path} looks like its text. {_listing(present)} Name one with: --field NAME"
    )


def _listing(present: set[str]) -> str:
    return f"Its fields are: {', '.join(sorted(filter(None, present))[:20]) or 'none'}."
