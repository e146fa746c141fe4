"""All that can be seen of a model object that no config describes."""

import argparse
import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from evalcache.canonical import digest, is_array
from evalcache.identity import memory
from evalcache.identity.secrets import without_secrets
from evalcache.identity.source import is_users, survey_class
from evalcache.identity.values import detached, is_scalar, is_setting

_DEEPEST_IN_LIBRARY = 3
_WIDEST = 64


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


def contents_of(
    model: Any,
    family: type,
    ignored: Collection[str],
    *,
    with_globals: bool = True,
    with_digests: bool = True,
) -> Contents:
    """`family` is the harness's base class of models. `ignored` names attributes to pass over.

    The user's objects and the harness's models count with all their attributes. Of a library's
    object, only the weights, tokenizer or URL within it count: the rest is its bookkeeping.
    """
    skipped = frozenset({family.__module__.partition(".")[0], "evalcache", "torch"})
    walk = _Walk(family, ignored, skipped, with_globals, with_digests)
    walk.visit("", model, 0)
    return walk.found


@dataclasses.dataclass
class _Walk:
    family: type
    ignored: Collection[str]
    skipped: frozenset[str]
    with_globals: bool
    with_digests: bool
    found: Contents = dataclasses.field(default_factory=Contents)
    seen: dict[int, Any] = dataclasses.field(default_factory=dict)
    tallies: set[str] = dataclasses.field(default_factory=set)

    def visit(self, label: str, value: Any, library_depth: int) -> None:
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
        return not issubclass(type(value), self.family)

    def _enter(self, label: str, value: Any, library_depth: int) -> None:
        kind = type(value)
        if issubclass(kind, type | functools.partial) or inspect.isroutine(value):
            if not library_depth:
                self._note_code(label, value)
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
            issubclass(kind, (self.family, argparse.Namespace, SimpleNamespace))
            or dataclasses.is_dataclass(kind)
            or hasattr(kind, "model_fields")
            or is_users(kind, self.skipped)
        )

    def _note_code(self, label: str, code: Any) -> None:
        # A model from an installed plug-in counts with its source. Other libraries do not.
        is_model = isinstance(code, type) and issubclass(code, self.family)
        survey = survey_class(code, self.skipped, installed_too=is_model)
        self.found.sources |= survey.sources
        self.found.reads_environment |= survey.reads_environment
        self.tallies |= survey.tallies
        if label:
            named = getattr(code, "func", code)
            self.found.fields[f"{label}.code"] = getattr(named, "__qualname__", None)
        if isinstance(code, functools.partial):
            self.visit(f"{label}.arguments", [code.args, code.keywords], 0)
        if inspect.ismethod(code):
            self.visit(f"{label}.self", code.__self__, 0)
        for name, value in survey.values.items() if self.with_globals else ():
            # The survey has picked out those attributes of a global that the code reads.
            depth = 0 if _is_plain(value) or is_array(value) else 1
            if not (depth and self._note_client(f"global.{name}", value)):
                self.visit(f"{label}.global.{name}".lstrip("."), value, depth)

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
            if not (name.startswith("__") or bare in self.ignored or is_derived or is_tally):
                yield name if bare in members else bare, member


def _is_plain(value: Any) -> bool:
    try:
        return is_setting(value)
    except RecursionError:
        return False


def _brief(value: Any) -> Any:
    if is_scalar(value) or len(value) <= _WIDEST:
        return detached(value)
    return "#" + digest("setting", without_secrets(value))
