"""Tells a model's settings from the other objects that it holds, and copies and compares them."""

import enum
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from evalcache.canonical import encode_key

_SCALARS = (str, bytes, int, float, PurePath, enum.Enum)
_NUMBERS = frozenset({type(None), bool, int, float})
_BUILT_IN_SCALARS = _NUMBERS | {str, bytes}


def is_scalar(value: object) -> bool:
    """Return whether a value is None, a number, text, bytes, a path, an enum or a torch dtype."""
    if type(value) in _BUILT_IN_SCALARS:
        return True
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    extra = (getattr(numpy, "generic", ()), getattr(torch, "dtype", ()))
    return issubclass(type(value), (*_SCALARS, *extra))


def is_setting(value: Any) -> bool:
    """Return whether a value is plain data: a scalar, or nested containers of scalars."""
    kind = type(value)
    if issubclass(kind, dict):
        return is_setting(list(value)) and is_setting(list(value.values()))
    if issubclass(kind, list | tuple | set | frozenset):
        return _BUILT_IN_SCALARS.issuperset(map(type, value)) or all(map(is_setting, value))
    return is_scalar(value)


def are_numbers(values: Iterable[Any]) -> bool:
    """Return whether each value is a bool, an int, a float or None, as in a list of token ids."""
    return _NUMBERS.issuperset(map(type, values))


def settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the values that are plain data. Empty containers are left out."""
    return {
        name: detached(value)
        for name, value in values.items()
        if is_scalar(value) or (is_setting(value) and len(value))
    }


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that differ now. One that is gone has the value None."""

    def differs(name: str) -> bool:
        if name not in before or name not in now:
            return True
        # One and the same object needs no encoding, and may have none.
        old, new = before[name], now[name]
        return old is not new and encode_key(old, name) != encode_key(new, name)

    return {name: now.get(name) for name in {**before, **now} if differs(name)}


def detached(value: Any) -> Any:
    """Return a copy of a value's dicts, lists, tuples and sets, which later edits do not reach."""
    if isinstance(value, dict):
        return {key: detached(member) for key, member in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(value if are_numbers(value) else map(detached, value))
    return value
