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
from typing import Any, NamedTuple

from evalcache.canonical import digest, encode_key, is_array, store_and_load
from evalcache.errors import EncodingError
from evalcache.identity import memory
from evalcache.identity.held_code import is_users, name_of_code, survey_code
from evalcache.identity.secrets import without_secrets
from evalcache.identity.values import detached, is_scalar, is_setting

_DEEPEST_IN_LIBRARY = 3
_WIDEST = 64
_VALUES = (deque, range, re.Pattern, datetime.date, datetime.timedelta, Decimal, Fraction, Template)


@dataclasses.dataclass
class Contents:
    # Plain data by dotted name, and digests of modules, tokenizers and arrays.
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    sources: set[str] = dataclasses.field(default_factory=set)
    # The modules, tokenizers, processors and other models that it holds, by their attributes.
    parts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The fields that are digests of those, and the list, dict or set behind each that has one.
    digested: set[str] = dataclasses.field(default_factory=set)
    containers: dict[str, Any] = dataclasses.field(default_factory=dict)
    reads_environment: bool = False

    @property
    def modules(self) -> list[Any]:
        return list(filter(memory.is_module, self.parts.values()))

    @property
    def doubt(self) -> str | None:
        return next(filter(None, map(memory.blind_spot, self.modules)), None)


@dataclasses.dataclass(frozen=True)
class Family:
    """A harness's models."""

    base: type
    # The attributes that are the harness's own bookkeeping.
    ignored: Collection[str] = ()
    # False if a model within a model is identified on its own.
    opens_inner_models: bool = True

    @property
    def skipped(self) -> frozenset[str]:
        return frozenset({self.base.__module__.partition(".")[0], "evalcache", "torch"})


def contents_of(
    model: Any, family: Family, *, with_globals: bool = True, with_digests: bool = True
) -> Contents:
    """The user's objects and the harness's models count with all their attributes.

    Of a library's object, only the weights, tokenizer or URL within it count. Of an object that
    has a `cache_key()`, only its code and what that returns.
    """
    walk = _Walk(family, with_globals, with_digests)
    walk.visit(_Place("", ""), model, 0)
    return walk.found


def patches_of(cls: type, family: Family) -> Contents:
    """The user's functions that have been put in place of a built-in class's methods."""
    walk = _Walk(family, True, True)
    walk.note_patches(cls)
    return walk.found


def declares_key(cls: type) -> bool:
    """Whether its objects have a `cache_key()` that takes no arguments."""
    method = inspect.getattr_static(cls, "cache_key", None)
    return inspect.isfunction(method) and len(inspect.signature(method).parameters) == 1


class _Place(NamedTuple):
    # As fields are named, without the underscores that only mark an attribute as private.
    label: str
    path: str

    def then(self, label: Any, name: Any = None) -> "_Place":
        return _Place(f"{self.label}.{label}", f"{self.path}.{name or label}")


@dataclasses.dataclass
class _Walk:
    family: Family
    with_globals: bool
    with_digests: bool
    found: Contents = dataclasses.field(default_factory=Contents)
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        # These read files, and a model may hold thousands of objects of one class.
        self._survey = functools.cache(survey_code)
        self._is_users: Callable[..., bool] = functools.cache(is_users)

    def visit(self, at: _Place, value: Any, library_depth: int) -> None:
        if issubclass(type(value), list | dict | set | deque):
            self.found.containers[at.label] = value
        if issubclass(type(value), _VALUES):
            value = list(value) if isinstance(value, deque) else _spelled_out(value)
        if is_scalar(value) or (not library_depth and _is_plain(value)):
            if not library_depth and (is_scalar(value) or len(value)):
                self.found.fields[at.label] = brief(value)
        elif id(value) in self.seen:
            # Which of several objects an attribute points to may be a setting.
            first = self.seen[id(value)][0]
            is_chosen = self._is_open(type(value)) or inspect.isfunction(value)
            if (
                is_chosen
                and first
                and not library_depth
                and "global" not in f"{first}.{at.label}".split(".")
            ):
                self.found.fields[f"{at.label}.is"] = first
            longer = [path for path, part in self.found.parts.items() if part is value]
            if longer and longer[0].count(".") > at.path.count(".") and ".global." not in at.path:
                self.found.parts[at.path] = self.found.parts.pop(longer[0])
        elif not issubclass(type(value), ModuleType):
            self.seen[id(value)] = at.label, value
            if not self._is_whole(at, value, library_depth):
                self._enter(at, value, library_depth)

    def _is_whole(self, at: _Place, value: Any, library_depth: int) -> bool:
        """Note a module, tokenizer or the like, if it is one, whose inside needs no walk."""
        measure: Callable[[Any], str]
        label, is_model = at.label, issubclass(type(value), self.family.base)
        if is_model and at.path and not self.family.opens_inner_models:
            self.found.parts[at.path] = value
            return True
        if memory.is_module(value):
            name, measure = f"{label or 'self'}.weights", memory.module_digest
        elif memory.is_tokenizer(value):
            name, measure = f"{label}.rules", memory.tokenizer_digest
        elif memory.is_processor(value):
            name, measure = label, lambda it: digest("processor", it.to_json_string())
        elif memory.is_transformers_config(value) and not library_depth:
            self.found.fields[label] = f"#{digest('config', memory.config_text(value))}"
            return True
        elif is_array(value) and not library_depth:
            self.found.fields[label] = f"#{memory.array_digest(value)}"
            return True
        else:
            return False
        self.found.parts[at.path] = value
        self.found.digested.add(name)
        if self.with_digests:
            self.found.fields[name] = f"#{measure(value)}"
        return not is_model

    def _enter(self, at: _Place, value: Any, library_depth: int) -> None:
        kind = type(value)
        if issubclass(kind, type | functools.partial) or inspect.isroutine(value):
            if not library_depth:
                self._note_code(at, value)
            return
        if kind is type(os.environ):
            return
        if kind is dict and not library_depth and self._is_table(at, value):
            return
        if issubclass(kind, set | frozenset) and not library_depth:
            value, kind = sorted(value, key=lambda it: name_of_code(it) or repr(it)), list
        if issubclass(kind, Mapping) and not library_depth and len(value) > 1:
            self.found.fields[f"{at.label}.order"] = "#" + digest("order", list(map(str, value)))
        if issubclass(kind, Mapping | list | tuple):
            members = value.items() if issubclass(kind, Mapping) else enumerate(value)
            if not library_depth or len(value) <= _WIDEST:
                for name, member in list(members):
                    self.visit(at.then(name), member, library_depth and library_depth + 1)
            return
        if self._is_open(kind) and not library_depth:
            self._note_code(at, kind)
        else:
            library_depth += 1
            if library_depth == 1:
                self._note_client(at.label, value)
        if library_depth <= _DEEPEST_IN_LIBRARY:
            for label, name, member in self._attributes(value, library_depth):
                self.visit(
                    at.then(label, name) if at.label else _Place(label, name), member, library_depth
                )

    def _is_table(self, at: _Place, table: dict[Any, Any]) -> bool:
        """Note many records of plain data by one digest, in place of fields for each."""
        if len(table) <= _WIDEST or len(kinds := set(map(type, table.values()))) > 1:
            return False
        kind = kinds.pop()
        is_all_in_vars = kind.__bases__ == (object,) and "__slots__" not in vars(kind)
        if not (is_all_in_vars and dataclasses.is_dataclass(kind)) or declares_key(kind):
            return False
        try:
            rows = store_and_load([list(table), list(map(vars, table.values()))])[0]
        except EncodingError:
            return False
        self.found.fields[at.label] = "#" + digest("table", rows)
        self._note_code(at, kind)
        return True

    def _is_open(self, kind: type) -> bool:
        return (
            issubclass(kind, (self.family.base, argparse.Namespace, SimpleNamespace))
            or dataclasses.is_dataclass(kind)
            or hasattr(kind, "model_fields")
            or self._is_users(kind, self.family.skipped)
        )

    def note_patches(self, cls: type) -> None:
        skipped = self.family.skipped
        for base in (base for base in cls.__mro__ if base.__module__.partition(".")[0] in skipped):
            for name, member in vars(base).items():
                function = getattr(member, "fget", getattr(member, "__func__", member))
                while inspect.isfunction(function) and _is_ours(function):
                    function = getattr(function, "__wrapped__", None)
                if inspect.isfunction(function) and is_users(function, skipped):
                    self.visit(
                        _Place("patch", "patch").then(f"{base.__name__}.{name}"), function, 0
                    )

    def _note_code(self, at: _Place, code: Any) -> None:
        if isinstance(code, functools.partial):
            self.visit(at.then("arguments"), [code.func, code.args, code.keywords], 0)
            return
        if hasattr(code, "__self__") and not isinstance(code, type):
            self.visit(at.then("self"), code.__self__, 0)
            code = getattr(code, "__func__", code)
        if at.label:
            self.found.fields[f"{at.label}.code"] = name_of_code(code)
        if wrapped := vars(code).get("__wrapped__") if hasattr(code, "__dict__") else None:
            self.visit(at.then("wrapped"), wrapped, 0)
        if not isinstance(code, type | FunctionType):
            return
        is_model = isinstance(code, type) and issubclass(code, self.family.base)
        if isinstance(code, type) and is_model:
            self.note_patches(code)
        survey = self._survey(code, self.family.skipped, is_model=is_model)
        self.found.sources |= survey.sources
        if not (isinstance(code, type) and declares_key(code)):
            self.found.reads_environment |= survey.reads_environment
            for name, value in survey.values.items() if self.with_globals else ():
                label, path = at.then(f"global.{name}")
                self._visit_global(_Place(label.lstrip("."), path), value)

    def _visit_global(self, at: _Place, value: Any) -> None:
        """The survey has followed its code, and picked out the attributes that the code reads."""
        kind = type(value)
        if issubclass(kind, type | FunctionType):
            self.found.fields[f"{at.label}.code"] = name_of_code(value)
            return
        whole = (Mapping, list, tuple, set, frozenset, functools.partial, self.family.base)
        if (
            issubclass(kind, whole + _VALUES)
            or is_scalar(value)
            or is_array(value)
            or inspect.isroutine(value)
        ):
            self.visit(at, value, 0)
        elif not self._note_client(at.label, value):
            self.visit(at, value, 1)

    def _note_client(self, label: str, value: Any) -> bool:
        is_client = inspect.getattr_static(value, "base_url", None) is not None
        if is_client:
            self.found.fields[f"{label}.base_url"] = str(value.base_url)
        return is_client

    def _attributes(self, value: Any, library_depth: int) -> Iterator[tuple[str, str, Any]]:
        kind = type(value)
        if not library_depth and declares_key(kind):
            declared = without_secrets(value.cache_key())
            encode_key(declared, f"{kind.__name__}.cache_key()")
            yield (
                "declared",
                "cache_key()",
                declared if _is_plain(declared) else digest("declared", declared),
            )
            return
        members = dict(getattr(value, "__dict__", {}))
        for slot in (s for base in kind.__mro__ for s in vars(base).get("__slots__", ())):
            if inspect.ismemberdescriptor(getattr(kind, slot, None)) and hasattr(value, slot):
                members[slot] = getattr(value, slot)
        for name, member in members.items():
            bare = name.lstrip("_")
            lazy = getattr(kind, name, None)
            is_derived = isinstance(lazy, functools.cached_property) and not is_users(
                lazy.func, self.family.skipped
            )
            is_ignored = bare in self.family.ignored and issubclass(kind, self.family.base)
            if not (name.startswith("__") or is_ignored or is_derived):
                yield name if bare in members else bare, name, member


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


def brief(value: Any) -> Any:
    if is_scalar(value) or len(value) <= _WIDEST:
        return detached(value)
    return "#" + digest("setting", without_secrets(value))
