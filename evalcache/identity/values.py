"""Tells a setting from the other things that a model may hold."""

import enum
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

_SCALARS = (str, bytes, int, float, PurePath, enum.Enum)


def is_scalar(value: object) -> bool:
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    extra = (getattr(numpy, "generic", ()), getattr(torch, "dtype", ()))
    return value is None or issubclass(type(value), (*_SCALARS, *extra))


def is_setting(value: Any) -> bool:
    """Plain data, as opposed to a client, a lock or a network."""
    kind = type(value)
    if issubclass(kind, dict):
        return all(map(is_setting, value.items()))
    if issubclass(kind, list | tuple | set | frozenset):
        return all(map(is_setting, value))
    return is_scalar(value)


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
        return type(value)(map(detached, value))
    return value
