"""The code that a model object is or holds: classes, closures, lambdas and patches."""

import sys
from types import FunctionType
from typing import Any

from evalcache.canonical import digest
from evalcache.identity import syntax
from evalcache.identity.source import Survey, Walk, bytecode, function_or_class, names_in, run_walk


def is_users(item: Any, skipped_packages: frozenset[str]) -> bool:
    return _ObjectWalk((), skipped_packages).is_users(item)


def survey_code(
    code: Any, skipped_packages: frozenset[str], answering: set[str], *, is_model: bool
) -> Survey:
    """Follow a class or function through the user's own files.

    `answering` names what runs when the model answers. It grows by all that this leads to.
    """
    start = list(code.__mro__) if isinstance(code, type) else [code]
    # A model from an installed plug-in counts with its source. Other libraries do not.
    walk = _ObjectWalk(tuple(start) if is_model else (), skipped_packages)
    survey = run_walk(walk, start)
    survey.tallies = walk.tallies_while(answering)
    survey.values = {
        label: value
        for label, value in walk.found.items()
        if survey.tallies.isdisjoint(label.rstrip("'").split("."))
    }
    return survey


def name_of_code(code: Any) -> str:
    """Two lambdas of one file have the same name and the same source file."""
    name = str(getattr(code, "__qualname__", getattr(code, "__name__", "")))
    is_nameless = isinstance(code, FunctionType) and "<" in name
    return f"{name}#{digest('bytecode', bytecode(code.__code__))[:16]}" if is_nameless else name


class _ObjectWalk(Walk):
    """Also sees defaults, wrappers and equal names. lighteval's stored keys were made without."""

    def __init__(self, bases: tuple[Any, ...], skipped_packages: frozenset[str]) -> None:
        super().__init__(bases, skipped_packages)
        self.found: dict[str, Any] = {}
        self._functions: list[FunctionType] = []

    def values(self) -> dict[str, Any]:
        self.found = {}
        for label, value in self._reached():
            while self.found.setdefault(label, value) is not value:
                label += "'"
        return self.found

    def code_behind(self, value: Any) -> list[Any]:
        return [function_or_class(value), *([value] if isinstance(value, FunctionType) else [])]

    def tallies_while(self, answering: set[str]) -> set[str]:
        """What a training step or a setter adds to is the model, not its bookkeeping."""
        waiting, found = list(self._functions), set[str]()
        while running := [f for f in waiting if f.__name__ in answering or not _is_method(f)]:
            waiting = [function for function in waiting if function not in running]
            for function in running:
                answering.update(names_in(function.__code__))
                found |= syntax.tallies(function.__code__)
        return found

    def _visit_function(self, function: FunctionType, file: str | None) -> None:
        super()._visit_function(function, file)
        self._functions.append(function)
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        self.roots += [(f"{function.__name__}.{n}", value) for n, value in enumerate(defaults)]

    def _may_count(self, item: Any) -> bool:
        # functools.wraps gives a patch the module of what it replaces.
        home = item.__globals__.get("__name__") if isinstance(item, FunctionType) else None
        return super()._may_count(sys.modules.get(home or "", item))


def _is_method(function: FunctionType) -> bool:
    return function.__code__.co_varnames[:1] == ("self",) and function.__name__ != "__call__"
