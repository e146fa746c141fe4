"""The texts in each field of an eval file, and what its values show about the field."""

import re
import statistics
from typing import NamedTuple

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.nesting import ASKING, leaves
from evalcache.leaks.words import length_in_words

PROSE_WORDS = 3
_FEWEST_COUNTED = 4
_ANSWERING = {
    *fields.ANSWERS, "answers", "solutions", "targets", "outputs", "responses", "completion",
    "explanation", "rationale", "reference", "references", "chosen", "rejected", "assistant", "bot",
}  # fmt: skip
_PASSAGES = {"context", "passage", "article", "paragraph", "story", "document", "text"}
# pandas writes its index under no name, and reads it back as "Unnamed: 0".
_NUMBERING = {"id", "idx", "index", "uid", "uuid", "unnamed"}
_LITERAL = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*"|True|False|None)|[!-@\[-`{-~]""")
_SAMPLE = 200
# What follows these in a name stands for the earlier turns of a chat, and for its replies.
EARLIER, REPLIES = "\0context", "\0answer"

Cells = dict[str, list[str]]


class Column(NamedTuple):
    name: str
    # The mean length of its values, and the shares that are distinct, lists and questions.
    words: float
    distinct: float
    lists: float
    asks: float
    # The share of its characters that are in numbers, punctuation and quoted strings.
    literals: float
    # Whether all rows have one value, and whether the values count the rows.
    is_fixed: bool
    is_rising: bool

    @property
    def terms(self) -> list[str]:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name)
        return re.findall("[a-z]+", spaced.lower())

    @property
    def is_answer(self) -> bool:
        return ASKING.isdisjoint(self.terms) and not _ANSWERING.isdisjoint(self.terms)

    @property
    def is_id(self) -> bool:
        is_named = not self.name.strip() or not _NUMBERING.isdisjoint(self.terms[-1:])
        return self.words < 1.5 and (is_named or self.is_rising)

    @property
    def is_frame(self) -> bool:
        """What every row has, such as a system prompt, is no passage unless it is called one."""
        is_passage = _PASSAGES & set(self.terms) and not self.name.endswith(EARLIER)
        return (self.is_fixed or "system" in self.terms) and not is_passage

    @property
    def is_telling(self) -> bool:
        return self.words >= PROSE_WORDS and self.distinct > 0.5


def cells_of(row: Row) -> Cells:
    cells: Cells = {}
    for name, value in leaves(row):
        if isinstance(value, str):
            cells[name] = [value] if value.strip() else []
        elif said := fields.user_turns(value):
            messages = fields.messages_in(value)
            replies = fields.texts_in([m for m in messages if fields.role(m) in fields.MODEL_ROLES])
            is_few_shot = _are_examples(replies[: len(said) - 1])
            cells[name + EARLIER] = [] if is_few_shot else fields.texts_in(said[:-1])
            cells[name], cells[name + REPLIES] = fields.texts_in(said[-1]), replies
        elif fields.is_records(value):
            for inner, texts in (
                pair for each in value if isinstance(each, dict) for pair in cells_of(each).items()
            ):
                cells.setdefault(f"{name}.{inner}", []).extend(texts)
        elif not isinstance(value, bytes):
            cells[name] = list(filter(str.strip, fields.texts_in(value)))
    return cells


def _are_examples(replies: list[str]) -> bool:
    """Earlier turns are few-shot examples if each gets a bare value, such as "4" or "B"."""
    return len(replies) > 1 and all(re.fullmatch(r"[!-~]*[^\W_]", r.strip(), re.A) for r in replies)


def describe(name: str, values: list[list[str]]) -> Column:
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
        asks=statistics.fmean(text.rstrip()[-1:] in ("?", "\uff1f") for text in texts),
        literals=1 - len(_LITERAL.sub("", starts)) / len(starts),
        is_fixed=distinct == 1 < len(values),
        is_rising=len(numbers) == len(texts) >= _FEWEST_COUNTED and numbers == sorted(set(numbers)),
    )


def prose_length(text: str) -> float:
    """An id, a URL or a block of base64 is one word, and a symbol is none."""
    start = text[:2000]
    return len(re.findall(r"[^\W_]\S*", start)) if start.isascii() else length_in_words(start)
