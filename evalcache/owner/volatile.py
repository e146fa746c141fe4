"""Recognises a miss that differs from a stored request only by a time, an id or a temporary path.

The patterns only explain misses and suggest options. They never turn a miss into a hit.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evalcache.owner.differences import Difference

# The narrowest come first, so that the user is asked to ignore no more than is needed.
_PATTERNS = (
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?",
    r"\d\d?:\d\d:\d\d(\.\d+)?",
    r"\d{4}-\d\d-\d\d",
    r"\b1\d{9}(\.\d+|\d{3,9})?\b",
    r"\btmp[a-z0-9_]{8}\b",
    r"/(tmp|var/folders/\w+/\w+/T)/[\w.-]+",
    r"/tmp/[\w./-]+",
    r"\b[0-9a-f]{12,}\b",
)
_ANY = re.compile("|".join(_PATTERNS))
# Such a field labels a call. Its old value is a digest in the store, so only its name can tell.
_LABEL = re.compile(
    r"(^|[ ._-])(session|trace|request|conversation|run|user|call|tool_use)([_-]?id)?$"
    r"|^(messages|input)\..*\bid$|cache_key$|safety_identifier$",
    re.IGNORECASE,
)
# To search a longer text for all these patterns would make a reason dear.
_LONGEST_TEXT = 100_000


class _Change(NamedTuple):
    # The names of the fields down to it, with dots between them.
    path: str
    stored: Any
    asked: Any
    # The asked value as it was sent, where `asked` is only its digest.
    sent: Any


def without_volatile_parts(text: str) -> str:
    """Return a text with one word in place of each time, id and temporary path."""
    return _ANY.sub(" volatile ", text)


def options_to_ignore(differences: Sequence[Difference], sent: Mapping[str, Any]) -> list[str]:
    """Return the words of the options that would hide all these differences, if any would."""
    options: dict[tuple[str, str], None] = {}
    for field, stored, asked in differences:
        for change in _changes(field, stored, asked, sent.get(field)):
            if not (found := _options_for(change)):
                return []
            options |= dict.fromkeys(found)
    return [word for option in options for word in option]


def _options_for(change: _Change) -> list[tuple[str, str]]:
    if not (isinstance(change.stored, str) and isinstance(change.asked, str)):
        return []
    is_hidden = change.asked != change.sent or change.path.startswith("header ")
    if _LABEL.search(change.path) or (
        change.asked != change.sent and _ANY.search(str(change.sent))
    ):
        name = change.path.removeprefix("header ").removeprefix("extra_body.")
        return [("--ignore-field", name)]
    if is_hidden or len(change.asked) > _LONGEST_TEXT:
        return []
    present = [each for each in _PATTERNS if re.search(each, change.asked)]
    for count in (1, 2, 3):
        for patterns in itertools.combinations(present, count):
            if _without(patterns, change.stored) == _without(patterns, change.asked):
                return [("--ignore-text", pattern) for pattern in patterns]
    return []


def _without(patterns: Sequence[str], text: str) -> str:
    for pattern in sorted(patterns):  # A run applies its rules in this order.
        text = re.sub(pattern, "", text)
    return text


def _changes(path: str, stored: Any, asked: Any, sent: Any) -> Iterator[_Change]:
    """Yield the innermost values that differ."""
    if type(stored) is type(asked) is type(sent) is dict and stored.keys() == asked.keys():
        for name in asked:
            yield from _changes(f"{path}.{name}", stored[name], asked[name], sent.get(name))
    elif type(stored) is type(asked) is type(sent) is list and len(stored) == len(asked):
        for members in zip(stored, asked, sent, strict=False):
            yield from _changes(path, *members)
    elif stored != asked:
        yield _Change(path, stored, asked, sent)
