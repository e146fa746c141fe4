"""Gets the values and texts out of a row's fields, which may be nested or hold a chat."""

import ast
import contextlib
import itertools
import json
import operator
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from evalcache.errors import InputError

Row = dict[str, Any]

# The usual names of an eval item's question, the likeliest first.
QUESTIONS = (
    "question", "prompt", "problem", "query", "messages", "conversations", "turns", "instruction",
    "input", "text", "content", "inputs", "sentence", "document",
)  # fmt: skip
# The usual names of a training row's texts, in the order in which a prompt would have them.
CONTENT = (
    "context", "passage", *QUESTIONS, "output", "response", "completion", "solution", "answer",
    "chosen", "rejected",
)  # fmt: skip
ANSWERS = ("answer", "target", "label", "gold", "output", "response", "solution", "category")

USER_ROLES = ("user", "human")
MODEL_ROLES = ("assistant", "gpt", "ai", "model")
# Nested fields are followed this far.
MAX_DEPTH = 8

# A string that starts with one of these may be a list or an object, written as text.
_NESTED = ("[{", "[[{", '["', "['", '{"', "{'")
# These members of a chat message are not part of what it says.
_MESSAGE_METADATA = frozenset({"role", "from", "type", "name", "id", "tool_call_id", "image_url"})
_SPACES_IN_PROSE = 2
_LONGEST_LABEL = 12
_MEMBER = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


def plain_name(name: object) -> str:
    """Return a field's name in lower case with underscores, so that spellings compare equal."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def names_in(rows: Iterable[Row]) -> set[str]:
    """Return the names of the fields that any of these rows has."""
    return set().union(*rows)


def column(rows: Sequence[Row], name: str, present: Collection[str]) -> list[Any] | None:
    """Return each row's value of a field, or None if no row has the field.

    `present` has the rows' field names. A dot in `name` leads into a nested field.
    """
    keys = sorted(key for key in present if plain_name(key) == plain_name(name))
    if len(keys) == 1:
        return list(map(dict.get, rows, itertools.repeat(keys[0])))
    if keys:
        keys.sort(key=lambda key: key != name)  # The exact spelling comes first.
        return [next((row[key] for key in keys if key in row), None) for row in rows]
    outer, dot, inner = name.partition(".")
    if dot and (values := column(rows, outer, present)):
        nested = [value if isinstance(value, dict) else {} for value in map(parse_nested, values)]
        return column(nested, inner, names_in(nested))
    return None


def first_column(
    rows: Sequence[Row], names: Iterable[str], present: Collection[str]
) -> list[Any] | None:
    """Return the `column` of the first of these fields that any row has, or None."""
    return next(filter(None, (column(rows, name, present) for name in names)), None)


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def texts_in(value: Any) -> list[str]:
    """Return every text in a value, however nested. Of a chat message, return what it says."""
    if type(value) is str and not may_be_nested(value):
        return [value]
    value = parse_nested(value)
    if isinstance(value, dict):
        if isinstance(value.get("arguments"), str):  # A tool call has them as JSON.
            with contextlib.suppress(ValueError, RecursionError):
                value = value | {"arguments": json.loads(value["arguments"])}
        value = [value[name] for name in sorted(value.keys() - _MESSAGE_METADATA)]
    if isinstance(value, list | tuple):
        return [text for member in value for text in texts_in(member)]
    if isinstance(value, bytes):
        return [value.decode(errors="replace")]
    return [value] if isinstance(value, str) else []


def is_prose(text: str) -> bool:
    """Return whether a text is more than a label, a name or a URL."""
    return text.count(" ") >= _SPACES_IN_PROSE or (
        len(text) > _LONGEST_LABEL and not text.isascii()
    )


def messages_in(value: Any) -> list[Any]:
    """Return a chat's messages as one list. Some sets group them in a list for each round."""
    if not isinstance(value, list):
        return []
    messages = []
    for each in value:
        if role(each):
            messages.append(each)
        else:
            messages += messages_in(each)
    return messages


def user_turns(value: Any) -> list[Any]:
    """Return the user's messages in a chat, or nothing if the value is no chat."""
    return [message for message in messages_in(value) if role(message) in USER_ROLES]


def question_in(value: Any) -> list[str]:
    """Return the texts in a question field. Of a chat, return only what the user says."""
    turns = parse_nested(value)
    return list(filter(str.strip, texts_in(user_turns(turns) or turns)))


def is_records(value: Any) -> bool:
    """Return whether a value is a list of objects that is not a chat."""
    is_list = isinstance(value, list) and bool(value) and isinstance(value[0], dict)
    return is_list and not role(value[0])


def role(turn: Any) -> str:
    """Return who says a chat message, or "" if the value is no message."""
    return plain_name(turn.get("role") or turn.get("from") or "") if isinstance(turn, dict) else ""


def may_be_nested(text: str) -> bool:
    """Return whether a string starts like a list or an object."""
    return text.startswith(_NESTED)


def are_plain_texts(values: Sequence[Any]) -> bool:
    """Return whether all values are strings, none of which may be a list or an object."""
    are_texts = set(map(type, values)) <= {str}
    return are_texts and not any(map(str.startswith, values, itertools.repeat(_NESTED)))


def plain_chats(values: Sequence[Any]) -> list[str] | None:
    """Return the texts of all these chats, if each message has just a role and a text.

    This is a fast path for `texts_in`. For any other values it returns None.
    """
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


def parse_nested(value: Any) -> Any:
    """Parse a list of texts or a chat that is written as a string. Return any other value as is.

    A CSV cell holds one as JSON, or as Python or NumPy prints it.
    """
    if isinstance(value, str) and may_be_nested(value):
        for parse in (json.loads, _parse_printed):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                found = parse(value)
                if all(isinstance(m, str) or role(m) or messages_in(m) for m in as_list(found)):
                    return found
    return value


def parse_json(value: Any) -> Any:
    """Parse a string of JSON, as Parquet and CSV may hold. Return any other value as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _parse_printed(text: str) -> Any:
    """Parse a Python literal. NumPy leaves out the commas between a list's members."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of an invalid escape such as `\d`.
        return ast.literal_eval(_MEMBER.sub(lambda m: f"{m[1]}," if m[2] else m[1], text))


def label(value: Any) -> str:
    """Return an id or tag as text, so that 7, 7.0 and "7" are equal. None and NaN are empty."""
    if value is None or value != value:
        return ""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())


def labels_in(value: Any) -> list[str]:
    """Return the labels in a field that holds one, or a list of them."""
    value = [] if value == "[]" else parse_nested(value)
    return list(filter(None, map(label, as_list(value))))


def tags_in(value: Any) -> list[str]:
    """Return the distinct tags in a field, in lower case."""
    return sorted({tag.casefold() for tag in labels_in(value)})


def no_such_field(path: str, name: str, present: set[str]) -> InputError:
    """Return the error for a field that the user named and no row has."""
    return InputError(f"No row of {path} has a value in {name!r}. {_list_fields(present)}")


def no_text(path: str, present: set[str]) -> InputError:
    """Return the error for a file in which no field holds text."""
    return InputError(
        f"No field of {path} looks like its text. {_list_fields(present)} "
        "Name one with: --field NAME"
    )


def _list_fields(present: set[str]) -> str:
    return f"Its fields are: {', '.join(sorted(filter(None, present))[:20]) or 'none'}."
