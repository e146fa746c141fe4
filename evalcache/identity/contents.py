"""All that can be seen of a model object that no config describes."""

import argparse
import dataclasses
import datetime
import functools
import inspect
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from string import Template
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from evalcache.canonical import digest, is_array
from evalcache.identity import memory
from evalcache.identity.held_code import is_users, name_of_code, survey_code
from evalcache.identity.secrets import is_secret, without_secrets
from evalcache.identity.values import detached, is_scalar, is_setting

_DEEPEST_IN_LIBRARY = 3
_WIDEST = 64
_VALUES = (deque, range, re.Pattern, datetime.date, datetime.timedelta, Decimal, Fraction, Template)


@dataclasses.dataclass
class Contents:
    # Plain data by dotted name, and digests of modules, tokenizers and arrays.
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    sources: set[str] = dataclasses.field(default_factory=set)
    modules: list[Any] = dataclasses.field(default_factory=list)
    reads_environment: bool = False

    @property
    def doubt(self) -> str | None:
        return next(filter(None, map(memory.blind_spot, self.modules)), None)


@dataclasses.dataclass(frozen=True)
class Family:
    """A harness's models."""

    base: type
    request_methods: Collection[str]
    # The attributes that are the harness's own bookkeeping.
    ignored: Collection[str]

    @property
    def skipped(self) -> frozenset[str]:
        return frozenset({self.base.__module__.partition(".")[0], "evalcache", "torch"})


def contents_of(
    model: Any, family: Family, *, with_globals: bool = True, with_digests: bool = True
) -> Contents:
    """The user's objects and the harness's models count with all their attributes.

    Of a library's object, only the weights, tokenizer or URL within it count.
    """
    walk = _Walk(family, with_globals, with_digests, set(family.request_methods))
    walk.visit("", model, 0)
    return walk.found


def patches_of(cls: type, family: Family) -> Contents:
    """The user's functions that have been put in place of a built-in class's methods."""
    walk = _Walk(family, True, True, set(family.request_methods))
    walk.note_patches(cls)
    return walk.found


@dataclasses.dataclass
class _Walk:
    family: Family
    with_globals: bool
    with_digests: bool
    answering: set[str]
    found: Contents = dataclasses.field(default_factory=Contents)
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)
    tallies: set[str] = dataclasses.field(default_factory=set)

    def visit(self, label: str, value: Any, library_depth: int) -> None:
        if issubclass(type(value), _VALUES):
            value = list(value) if isinstance(value, deque) else _spelled_out(value)
        kind = type(value)
        if is_scalar(value) or (not library_depth and _is_plain(value)):
            if not library_depth and (is_scalar(value) or len(value)):
                self.found.fields[label] = _brief(value)
        elif id(value) not in self.seen and not issubclass(kind, ModuleType):
            self.seen[id(value)] = value
            if not self._digest(label, value, library_depth):
                self._enter(label, value, library_depth)

    def _digest(self, label: str, value: Any, library_depth: int) -> bool:
        """Note a module, tokenizer or array, if it is one."""
        measure: Callable[[Any], str]
        if memory.is_module(value):
            self.found.modules.append(value)
            name, measure = f"{label or 'self'}.weights", memory.module_digest
        elif memory.is_tokenizer(value):
            name, measure = f"{label}.rules", memory.tokenizer_digest
        elif memory.is_processor(value):
            name, measure = label, lambda it: digest("processor", it.to_json_string())
        elif memory.is_transformers_config(value) and not library_depth:
            name, measure = label, lambda it: digest("config", memory.config_text(it))
        elif is_array(value) and not library_depth:
            name, measure = label, memory.array_digest
        else:
            return False
        if self.with_digests:
            self.found.fields[name] = f"#{measure(value)}"
        return not issubclass(type(value), self.family.base)

    def _enter(self, label: str, value: Any, library_depth: int) -> None:
        kind = type(value)
        if issubclass(kind, type | functools.partial) or inspect.isroutine(value):
            if not library_depth:
                self._note_code(label, value)
            return
        if kind is type(os.environ):
            return
        if issubclass(kind, Mapping | list | tuple):
            members = value.items() if issubclass(kind, Mapping) else enumerate(value)
            if not library_depth or len(value) <= _WIDEST:
                for name, member in list(members):
                    self.visit(f"{label}.{name}", member, library_depth and library_depth + 1)
            return
        if self._is_open(kind) and not library_depth:
            self._note_code(label, kind)
        else:
            library_depth += 1
            if library_depth == 1:
                self._note_client(label, value)
        if library_depth <= _DEEPEST_IN_LIBRARY:
            for name, member in self._attributes(value):
                self.visit(f"{label}.{name}" if label else name, member, library_depth)

    def _is_open(self, kind: type) -> bool:
        return (
            issubclass(kind, (self.family.base, argparse.Namespace, SimpleNamespace))
            or dataclasses.is_dataclass(kind)
            or hasattr(kind, "model_fields")
            or is_users(kind, self.family.skipped)
        )

    def note_patches(self, cls: type) -> None:
        skipped = self.family.skipped
        for base in (base for base in cls.__mro__ if base.__module__.partition(".")[0] in skipped):
            for name, member in vars(base).items():
                function = getattr(member, "fget", getattr(member, "__func__", member))
                while inspect.isfunction(function) and _is_ours(function):
                    function = getattr(function, "__wrapped__", None)
                if inspect.isfunction(function) and is_users(function, skipped):
                    self.answering.add(function.__name__)
                    self.visit(f"patch.{base.__name__}.{name}", function, 0)

    def _note_code(self, label: str, code: Any) -> None:
        if isinstance(code, functools.partial):
            self.visit(f"{label}.arguments", [code.func, code.args, code.keywords], 0)
            return
        if hasattr(code, "__self__") and not isinstance(code, type):
            self.visit(f"{label}.self", code.__self__, 0)
            code = getattr(code, "__func__", code)
        if label:
            self.found.fields[f"{label}.code"] = name_of_code(code)
        if wrapped := vars(code).get("__wrapped__") if hasattr(code, "__dict__") else None:
            self.visit(f"{label}.wrapped", wrapped, 0)
        if not isinstance(code, type | FunctionType):
            return
        is_model = isinstance(code, type) and issubclass(code, self.family.base)
        if not isinstance(code, type):
            self.answering.add(code.__name__)
        elif is_model:
            self.note_patches(code)
        survey = survey_code(code, self.family.skipped, self.answering, is_model=is_model)
        self.found.sources |= survey.sources
        self.found.reads_environment |= survey.reads_environment
        self.tallies |= survey.tallies
        for name, value in survey.values.items() if self.with_globals else ():
            self._visit_global(f"{label}.global.{name}".lstrip("."), value)

    def _visit_global(self, label: str, value: Any) -> None:
        """The survey has followed its code, and picked out the attributes that the code reads."""
        kind = type(value)
        if issubclass(kind, type | FunctionType):
            self.found.fields[f"{label}.code"] = name_of_code(value)
            return
        whole = (
            Mapping,
            list,
            tuple,
            set,
            frozenset,
            functools.partial,
            self.family.base,
            *_VALUES,
        )
        if (
            issubclass(kind, whole)
            or is_scalar(value)
            or is_array(value)
            or inspect.isroutine(value)
        ):
            self.visit(label, value, 0)
        elif not self._note_client(label, value):
            self.visit(label, value, 1)

    def _note_client(self, label: str, value: Any) -> bool:
        is_client = inspect.getattr_static(value, "base_url", None) is not None
        if is_client:
            self.found.fields[f"{label}.base_url"] = str(value.base_url)
        return is_client

    def _attributes(self, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        members = dict(getattr(value, "__dict__", {}))
        for slot in (s for base in kind.__mro__ for s in vars(base).get("__slots__", ())):
            if inspect.ismemberdescriptor(getattr(kind, slot, None)) and hasattr(value, slot):
                members[slot] = getattr(value, slot)
        for name, member in members.items():
            bare = name.lstrip("_")
            is_derived = isinstance(getattr(kind, name, None), functools.cached_property)
            is_tally = name in self.tallies
            is_ignored = bare in self.family.ignored and issubclass(kind, self.family.base)
            if not (name.startswith("__") or is_ignored or is_derived or is_tally):
                label = name if bare in members else bare
                # The policy for settings would take a model that is called `proxy` for a secret.
                is_model = isinstance(member, self.family.base) or memory.is_module(member)
                yield f"{label}_model" if is_model and is_secret(label) else label, member


def _spelled_out(value: Any) -> Any:
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    return value.template if isinstance(value, Template) else str(value)


def _is_ours(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("evalcache.")


def _is_plain(value: Any) -> bool:
    try:
        return is_setting(value)
    except RecursionError:
        return False


def _brief(value: Any) -> Any:
    if is_scalar(value) or len(value) <= _WIDEST:
        return detached(value)
    return "#" + digest("setting", without_secrets(value))
