"""The code that a model object is or holds: classes, closures, lambdas and patches."""

import sys
from types import FunctionType
from typing import Any

from evalcache.canonical import digest
from evalcache.identity.source import Survey, Walk, bytecode, function_or_class, run_walk


def is_users(item: Any, skipped_packages: frozenset[str]) -> bool:
    return _ObjectWalk((), skipped_packages).is_users(item)


def survey_code(code: Any, skipped_packages: frozenset[str], *, is_model: bool) -> Survey:
    """Follow a class or function through the user's own files."""
    start = list(code.__mro__) if isinstance(code, type) else [code]
    # A model from an installed plug-in counts with its source. Other libraries do not.
    return run_walk(_ObjectWalk(tuple(start) if is_model else (), skipped_packages), start)


def name_of_code(code: Any) -> str:
    """Two lambdas of one file have the same name and the same source file."""
    name = str(getattr(code, "__qualname__", getattr(code, "__name__", "")))
    is_nameless = isinstance(code, FunctionType) and "<" in name
    return f"{name}#{digest('bytecode', bytecode(code.__code__))[:16]}" if is_nameless else name


class _ObjectWalk(Walk):
    """Also sees defaults, wrappers and equal names. lighteval's stored keys were made without."""

    def values(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for label, value in self._reached():
            while found.setdefault(label, value) is not value:
                label += "'"
        return found

    def code_behind(self, value: Any) -> list[Any]:
        return [function_or_class(value), *([value] if isinstance(value, FunctionType) else [])]

    def _visit_function(self, function: FunctionType, file: str | None) -> None:
        super()._visit_function(function, file)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.roots += [(f"{function.__name__}.{n}", value) for n, value in enumerate(defaults)]

    def _may_count(self, item: Any) -> bool:
        # functools.wraps gives a patch the module of what it replaces.
        home = item.__globals__.get("__name__") if isinstance(item, FunctionType) else None
        return super()._may_count(sys.modules.get(home or "", item))
