"""Tells a setting from the other things that a model may hold."""

import enum
import sys
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

_SCALARS = (str, bytes, int, float, PurePath, enum.Enum)
_NUMBERS = frozenset({type(None), bool, int, float})
_COMMON = _NUMBERS | {str, bytes}


def is_scalar(value: object) -> bool:
    if type(value) in _COMMON:
        return True
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    extra = (getattr(numpy, "generic", ()), getattr(torch, "dtype", ()))
    return issubclass(type(value), (*_SCALARS, *extra))


def is_setting(value: Any) -> bool:
    """Plain data, as opposed to a client, a lock or a network."""
    kind = type(value)
    if issubclass(kind, dict):
        return is_setting(list(value)) and is_setting(list(value.values()))
    if issubclass(kind, list | tuple | set | frozenset):
        return _COMMON.issuperset(map(type, value)) or all(map(is_setting, value))
    return is_scalar(value)


def are_numbers(values: Iterable[Any]) -> bool:
    return _NUMBERS.issuperset(map(type, values))


def settings_among(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the settings as they are now. An empty container is yet to be one or the other."""
    return {
        name: detached(value)
        for name, value in values.items()
        if is_scalar(value) or (is_setting(value) and len(value))
    }


def detached(value: Any) -> Any:
    """A copy that later edits of lists and dicts do not reach."""
    if isinstance(value, dict):
        return {key: detached(member) for key, member in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(value if are_numbers(value) else map(detached, value))
    return value
