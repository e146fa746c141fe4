"""Which fields of a row hold its text, and the values in them."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from evalcache.leaks.words import words_of

Row = dict[str, Any]

# An eval item is the first of these that its file has.
QUESTIONS = (
    "question", "prompt", "problem", "query", "messages", "conversations", "instruction", "input",
    "text", "content", "inputs", "sentence", "document",
)  # fmt: skip
# A training row is all of these that it has, in this order.
CONTENT = (
    "context", "passage", *QUESTIONS, "output", "response", "completion", "solution", "answer",
    "chosen", "rejected",
)  # fmt: skip
ANSWERS = ("answer", "target", "label", "gold", "output", "response", "solution", "category")

_USER = ("user", "human")
_NOT_SAID = frozenset({"role", "from", "type", "name", "id", "tool_call_id", "image_url"})
_WORDS_IN_PROSE = 3


def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def names_in(rows: Iterable[Row]) -> set[str]:
    return set().union(*rows)


def column(rows: Sequence[Row], name: str, present: Collection[str]) -> list[Any] | None:
    """Each row's value, or None if no row has the field. A dot leads into a nested one."""
    keys = sorted(key for key in present if plain_name(key) == plain_name(name))
    if name in keys and all(name in row for row in rows):
        return [row[name] for row in rows]
    if keys:
        return [next((row[key] for key in keys if key in row), None) for row in rows]
    outer, dot, inner = name.partition(".")
    if dot and (values := column(rows, outer, present)):
        nested = [value if isinstance(value, dict) else {} for value in map(_parsed, values)]
        return column(nested, inner, names_in(nested))
    return None


def longest(rows: Sequence[Row]) -> str | None:
    """The field with the most words, unless that too looks like a label."""
    sizes = {
        name: [len(words_of(" ".join(texts_in(row[name])))) for row in rows if row.get(name)]
        for name in sorted(names_in(rows))
        if plain_name(name) != "id"
    }
    prose = [name for name, each in sizes.items() if sum(each) >= _WORDS_IN_PROSE * len(each) > 0]
    return max(prose, key=lambda name: sum(sizes[name]), default=None)


def texts_in(value: Any) -> list[str]:
    """Each text in a value. Of a chat message, what it says."""
    if type(value) is str and not may_be_nested(value):
        return [value]
    value = _parsed(value)
    if isinstance(value, dict):
        value = [value[name] for name in sorted(value.keys() - _NOT_SAID)]
    if isinstance(value, list | tuple):
        return [text for member in value for text in texts_in(member)]
    if isinstance(value, bytes):
        return [value.decode(errors="replace")]
    return [value] if isinstance(value, str) else []


def question_in(value: Any) -> str:
    """Of a chat, its turns from the user's first to the user's last."""
    turns = _parsed(value)
    if isinstance(turns, list):
        asked = [n for n, turn in enumerate(turns) if _role(turn) in _USER]
        turns = turns[asked[0] : asked[-1] + 1] if asked else turns
    return "\n".join(texts_in(turns))


def _role(turn: Any) -> str:
    return plain_name(turn.get("role") or turn.get("from")) if isinstance(turn, dict) else ""


def may_be_nested(text: str) -> bool:
    return text.startswith(("[{", '["', "['", '{"', "{'"))


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list or a chat as JSON, or as Python prints it."""
    if isinstance(value, str) and may_be_nested(value):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                parsed = parse(value)
                members = parsed if isinstance(parsed, list) else [parsed]
                if all(isinstance(member, str) or _role(member) != "none" for member in members):
                    return parsed
    return value


def label(value: Any) -> str:
    """An id, source or tag as text, so that 7, 7.0 and "7" are one. Empty if there is none."""
    if value is None or value != value:
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def tags_in(value: Any) -> list[str]:
    value = [] if value == "[]" else _parsed(value)
    tags = (label(tag).casefold() for tag in (value if isinstance(value, list) else [value]))
    return sorted(set(filter(None, tags)))
