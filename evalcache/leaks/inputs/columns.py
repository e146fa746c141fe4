"""Collects the texts in each field of an eval file, and measures what kind of field it is.

`layout` uses these measures to tell the question from its context, options and answer.
"""

import re
import statistics
from typing import NamedTuple

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.nesting import QUESTION_TERMS, leaves
from evalcache.leaks.text.words import length_in_words

# A field with this many words on average holds sentences, and not labels.
PROSE_WORDS = 3
_FEWEST_ROW_NUMBERS = 4
_ANSWER_TERMS = {
    *fields.ANSWERS, "answers", "solutions", "targets", "outputs", "responses", "completion",
    "explanation", "rationale", "reference", "references", "chosen", "rejected", "assistant", "bot",
}  # fmt: skip
_PASSAGE_TERMS = {"context", "passage", "article", "paragraph", "story", "document", "text"}
# pandas writes its index under no name, and reads it back as "Unnamed: 0".
_ID_TERMS = {"id", "idx", "index", "uid", "uuid", "unnamed"}
_LITERAL = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|True|False|None)|[!-@\[-`{-~]""")
_SAMPLE = 200
# A chat is split into three fields. Its own name holds the user's last turn, and the name with
# these suffixes holds the user's earlier turns and the replies. No real name has a NUL.
EARLIER_TURNS, REPLIES = "\0context", "\0answer"

# The texts of one row, by field name. A nested field's name has dots.
Cells = dict[str, list[str]]


class Column(NamedTuple):
    """Statistics of one field over the rows of an eval file."""

    name: str
    # The mean length of its texts in words. Then the shares of its values that are distinct, that
    # are lists, and that end in a question mark.
    words: float
    distinct: float
    lists: float
    question_share: float
    # The share of its characters that are in numbers, punctuation and quoted strings.
    literal_share: float
    # Whether all rows have one value, and whether the values count the rows.
    is_constant: bool
    counts_rows: bool

    @property
    def terms(self) -> list[str]:
        """The words of its name, in lower case."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)
        return re.findall("[a-z]+", spaced.lower())

    @property
    def is_answer(self) -> bool:
        """Whether its name says that it holds answers."""
        return QUESTION_TERMS.isdisjoint(self.terms) and not _ANSWER_TERMS.isdisjoint(self.terms)

    @property
    def is_id(self) -> bool:
        """Whether it holds ids or row numbers."""
        is_named = not self.name.strip() or not _ID_TERMS.isdisjoint(self.terms[-1:])
        return self.words < 1.5 and (is_named or self.counts_rows)

    @property
    def is_boilerplate(self) -> bool:
        """Whether it is a system prompt or the same in every row, and is not named as a passage."""
        is_passage = _PASSAGE_TERMS & set(self.terms) and not self.name.endswith(EARLIER_TURNS)
        return (self.is_constant or "system" in self.terms) and not is_passage

    @property
    def is_varied_prose(self) -> bool:
        """Whether it holds sentences that differ between most rows."""
        return self.words >= PROSE_WORDS and self.distinct > 0.5


def cells_of(row: Row) -> Cells:
    """Return the texts in each field of a row, with nested objects and chats taken apart."""
    cells: Cells = {}
    for name, value in leaves(row):
        if isinstance(value, str):
            cells[name] = [value] if value.strip() else []
        elif user_turns := fields.user_turns(value):
            messages = fields.messages_in(value)
            replies = fields.texts_in([m for m in messages if fields.role(m) in fields.MODEL_ROLES])
            is_few_shot = _are_examples(replies[: len(user_turns) - 1])
            cells[name + EARLIER_TURNS] = [] if is_few_shot else fields.texts_in(user_turns[:-1])
            cells[name], cells[name + REPLIES] = fields.texts_in(user_turns[-1]), replies
        elif fields.is_records(value):
            for record in value:
                if isinstance(record, dict):
                    for inner, texts in cells_of(record).items():
                        cells.setdefault(f"{name}.{inner}", []).extend(texts)
        elif not isinstance(value, bytes):
            cells[name] = list(filter(str.strip, fields.texts_in(value)))
    return cells


def _are_examples(replies: list[str]) -> bool:
    """Return whether earlier turns are few-shot examples: each got a bare "4", "B" or such."""
    return len(replies) > 1 and all(re.fullmatch(r"[!-~]*[^\W_]", r.strip(), re.A) for r in replies)


def measure_column(name: str, values: list[list[str]]) -> Column:
    """Measure a field. `values` has its texts in each row that has any."""
    sample = values[:: len(values) // _SAMPLE + 1]
    texts = [text for value in sample for text in value]
    distinct = len(set(map(tuple, values)))
    starts = "".join("".join(text.strip()[:200].split()) for text in texts)
    numbers = [int(text) for text in texts if len(text) < 10 and text.isdecimal()]
    return Column(
        name,
        words=statistics.fmean(map(prose_length, texts)),
        distinct=distinct / len(values),
        lists=statistics.fmean(len(value) > 1 for value in sample),
        question_share=statistics.fmean(text.rstrip()[-1:] in ("?", "\uff1f") for text in texts),
        literal_share=1 - len(_LITERAL.sub("", starts)) / len(starts),
        is_constant=distinct == 1 < len(values),
        counts_rows=len(numbers) == len(texts) >= _FEWEST_ROW_NUMBERS
        and numbers == sorted(set(numbers)),
    )


def prose_length(text: str) -> float:
    """Estimate a text's length in words. An id, a URL or a block of base64 is one word."""
    start = text[:2000]
    return len(re.findall(r"[^\W_]\S*", start)) if start.isascii() else length_in_words(start)
