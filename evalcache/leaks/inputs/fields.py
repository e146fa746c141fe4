"""Which fields of a row hold its text, and the values in them."""

import ast
import contextlib
import itertools
import json
import operator
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

Row = dict[str, Any]

# An eval item is the first of these that its file has.
QUESTIONS = (
    "question", "prompt", "problem", "query", "messages", "conversations", "turns", "instruction",
    "input", "text", "content", "inputs", "sentence", "document",
)  # fmt: skip
# The usual names of a training row's texts, in the order in which they are said.
CONTENT = (
    "context", "passage", *QUESTIONS, "output", "response", "completion", "solution", "answer",
    "chosen", "rejected",
)  # fmt: skip
ANSWERS = ("answer", "target", "label", "gold", "output", "response", "solution", "category")

USER_ROLES = ("user", "human")
MODEL_ROLES = ("assistant", "gpt", "ai", "model")
# Nested fields are followed this far.
DEEPEST = 8

_NESTED = ("[{", "[[{", '["', "['", '{"', "{'")
_NOT_SAID = frozenset({"role", "from", "type", "name", "id", "tool_call_id", "image_url"})
_SPACES_IN_PROSE = 2
_LONGEST_LABEL = 12
_MEMBER = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def plain_name(name: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def names_in(rows: Iterable[Row]) -> set[str]:
    return set().union(*rows)


def column(rows: Sequence[Row], name: str, present: Collection[str]) -> list[Any] | None:
    """Each row's value, or None if no row has the field. A dot leads into a nested one."""
    keys = sorted(key for key in present if plain_name(key) == plain_name(name))
    if len(keys) == 1:
        return list(map(dict.get, rows, itertools.repeat(keys[0])))
    if keys:
        keys.sort(key=name.__ne__)
        return [next((row[key] for key in keys if key in row), None) for row in rows]
    outer, dot, inner = name.partition(".")
    if dot and (values := column(rows, outer, present)):
        nested = [value if isinstance(value, dict) else {} for value in map(parsed, values)]
        return column(nested, inner, names_in(nested))
    return None


def texts_in(value: Any) -> list[str]:
    """Each text in a value. Of a chat message, what it says."""
    if type(value) is str and not may_be_nested(value):
        return [value]
    value = parsed(value)
    if isinstance(value, dict):
        if isinstance(value.get("arguments"), str):  # A tool call's, as JSON.
            with contextlib.suppress(ValueError, RecursionError):
                value = value | {"arguments": json.loads(value["arguments"])}
        value = [value[name] for name in sorted(value.keys() - _NOT_SAID)]
    if isinstance(value, list | tuple):
        return [text for member in value for text in texts_in(member)]
    if isinstance(value, bytes):
        return [value.decode(errors="replace")]
    return [value] if isinstance(value, str) else []


def is_prose(text: str) -> bool:
    """More than a label, a name or a URL."""
    return text.count(" ") >= _SPACES_IN_PROSE or (
        len(text) > _LONGEST_LABEL and not text.isascii()
    )


def messages_in(value: Any) -> list[Any]:
    """A chat's messages, which some sets group in a list for each round."""
    if not isinstance(value, list):
        return []
    return [m for each in value for m in ([each] if role(each) else messages_in(each))]


def user_turns(value: Any) -> list[Any]:
    return [message for message in messages_in(value) if role(message) in USER_ROLES]


def question_in(value: Any) -> list[str]:
    """The texts of an item. Of a chat, what the user says."""
    turns = parsed(value)
    return list(filter(str.strip, texts_in(user_turns(turns) or turns)))


def is_records(value: Any) -> bool:
    """A list of objects that is not a chat."""
    is_list = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_list and not role(value[0])


def role(turn: Any) -> str:
    return plain_name(turn.get("role") or turn.get("from") or "") if isinstance(turn, dict) else ""


def may_be_nested(text: str) -> bool:
    return text.startswith(_NESTED)


def are_plain_texts(values: Sequence[Any]) -> bool:
    are_texts = set(map(type, values)) <= {str}
    return are_texts and not any(map(str.startswith, values, itertools.repeat(_NESTED)))


def plain_chats(values: Sequence[Any]) -> list[str] | None:
    """What all these chats say, if each message has a role, a text and nothing else."""
    if set(map(type, values)) != {list}:
        return None
    messages = list(itertools.chain.from_iterable(values))
    if set(map(type, messages)) != {dict} or set(map(len, messages)) != {2}:
        return None
    for who, text in (("role", "content"), ("from", "value")):
        if names_in(messages) == {who, text}:
            texts = list(map(operator.itemgetter(text), messages))
            return texts if are_plain_texts(texts) else None
    return None


def parsed(value: Any) -> Any:
    """A CSV cell holds a list or a chat as JSON, or as Python or NumPy prints it."""
    if isinstance(value, str) and may_be_nested(value):
        for parse in (json.loads, _as_printed):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                found = parse(value)
                members = found if isinstance(found, list) else [found]
                if all(isinstance(m, str) or role(m) or messages_in(m) for m in members):
                    return found
    return value


def decoded(value: Any) -> Any:
    """Parquet and CSV may hold a nested value as JSON."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_printed(text: str) -> Any:
    """NumPy leaves out the commas between a list's members."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of odd escapes.
        return ast.literal_eval(_MEMBER.sub(lambda m: m[1] + "," * bool(m[2]), text))


def label(value: Any) -> str:
    """An id, source or tag as text, so that 7, 7.0 and "7" are one. Empty if there is none."""
    if value is None or value != value:
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def labels_in(value: Any) -> list[str]:
    """One label, or a list of them."""
    value = [] if value == "[]" else parsed(value)
    return list(filter(None, map(label, value if isinstance(value, list) else [value])))


def tags_in(value: Any) -> list[str]:
    return sorted({tag.casefold() for tag in labels_in(value)})
