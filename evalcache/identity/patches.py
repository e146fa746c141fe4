"""Finds monkey patches: code that was put into a harness or a library at run time.

A patch changes a model's answers without changing any file that is hashed. So this file looks at
what the modules and the model hold now, and sorts all foreign code by whose it is. Code is
*foreign* unless it comes from the harness, a framework such as torch, or the standard library.
"""

import dataclasses
import functools
import inspect
import operator
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import wrapt

from evalcache.identity.attributes import Attributes
from evalcache.identity.source import (
    FRAMEWORKS,
    class_sources,
    function_source,
    is_installed,
    is_standard_library,
    package_of,
)

# transformers imports a checkpoint's own code under this name. It is keyed with the checkpoint.
_REMOTE_CODE = "transformers_modules"
_NEVER_A_PATCH = FRAMEWORKS | {_REMOTE_CODE, "evalcache", "pydantic", "typing_extensions"}
# transformers keeps the attention functions and model classes that others register under these.
_REGISTRIES = ("_extra_content", "_global_mapping", "_local_mapping")
# accelerate replaces `forward` to move tensors, and evalcache a few methods to watch them.
_MAY_REPLACE_METHODS = FRAMEWORKS | {"evalcache"}
_DEFINITION = re.compile(r"^( {4})?(?:async )?(class|def) (\w+)", re.MULTILINE)


@dataclasses.dataclass
class Patches:
    """The foreign code that a model runs. Each piece is named by the place where it was found."""

    # For each installed package, the places that hold its code.
    of_packages: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    # The user's own functions and classes, by their places.
    of_user: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The places where a function was replaced by a constant, or by another that is not foreign,
    # each with that constant's repr or that function's name.
    rearranged: dict[str, str] = dataclasses.field(default_factory=dict)

    def add(self, label: str, origin: "_Origin | None") -> None:
        """Record the code that was found at `label`, unless it has no foreign origin."""
        if origin and origin.package:
            self.of_packages.setdefault(origin.package, set()).add(label)
        elif origin:
            self.of_user[label] = origin.code

    @property
    def user_sources(self) -> set[str]:
        """The digests of the source of the user's own patches."""
        sources = set()
        for code in self.of_user.values():
            if isinstance(code, FunctionType):
                sources.add(function_source(code))
            else:
                sources |= class_sources(code, FRAMEWORKS)
        return sources


class _Origin(NamedTuple):
    """The function or class behind a value, and its installed package, if it is not the user's."""

    code: Any
    package: str | None


class _Examined(NamedTuple):
    """What a module held when it was last examined, and the patches among that."""

    values: list[Any]
    foreign: list[tuple[str, _Origin]]
    rearranged: dict[str, str]


# A model is identified for each direct call, so an unchanged module is not examined again.
_examined: dict[tuple[ModuleType, str], _Examined] = {}


def find_patches(modules: Sequence[ModuleType], attributes: Attributes, harness: str) -> Patches:
    """Return the foreign code in these modules, and in the attributes of a model.

    `harness` is the name of the harness's top-level package.
    """
    patches = Patches()
    of_harness = [module for module in modules if package_of(module.__name__) == harness]
    for label, value in attributes.objects().items():
        origin = _foreign_origin(value, harness)
        # A backend holds many objects of libraries. Only a function that it did not import counts.
        if origin and origin.package:
            is_imported = any(_imports(module, origin.package) for module in of_harness)
            if is_imported or not isinstance(origin.code, FunctionType):
                continue
        patches.add(label, origin)
    for label, value in attributes.replaced_methods().items():
        origin = _foreign_origin(value, harness)
        if not (origin or _is_routine_replacement(value)):
            origin = _Origin(type(value), None)
        patches.add(label, origin)
    for module in modules:
        found = _examine(module, harness)
        for label, origin in found.foreign:
            patches.add(label, origin)
        patches.rearranged |= found.rearranged
    return patches


def _is_routine_replacement(method: Any) -> bool:
    """Return whether a framework or evalcache made this method, and bound no keyword to it."""
    function = getattr(method, "func", method)
    package = package_of(getattr(function, "__globals__", {}).get("__name__"))
    return package in _MAY_REPLACE_METHODS and not getattr(method, "keywords", None)


def _examine(module: ModuleType, harness: str) -> _Examined:
    members = list(_members(module))
    values = [value for _, _, value in members]
    last = _examined.get((module, harness))
    if last and len(values) == len(last.values) and all(map(operator.is_, values, last.values)):
        return last
    found = _Examined(values, [], {})
    for owner, name, value in members:
        label = f"{owner or module.__name__}.{name}"
        origin = None
        if _is_code(value):
            origin = _foreign_origin(value, harness, package_of(module.__name__))
        if origin and not _is_put_there_by_module(module, owner, name, origin):
            found.foreign.append((label, origin))
        elif replacement := _describe_replacement(module, owner, name, value):
            found.rearranged[label] = replacement
    _examined[module, harness] = found
    return found


def _members(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Yield what is in a module, its classes and its registries, each with its owner and name.

    The owner is the name of the class or the registry, and is "" at the top level of the module.
    """
    for name, value in list(vars(module).items()):
        kind, registries = type(value), []
        if name.startswith("__"):
            continue
        if issubclass(kind, type) and vars(value).get("__module__") == module.__name__:
            yield from ((name, key, each) for key, each in dict(vars(value)).items())
            registries = [vars(value).get(each) for each in _REGISTRIES]
        elif issubclass(kind, Mapping):
            registries = [value, *map(getattr(value, "__dict__", {}).get, _REGISTRIES)]
        else:
            yield "", name, value
        for registry in registries:
            if issubclass(type(registry), dict):
                entries = list(dict.items(registry))  # A lazy mapping would import what it lists.
                yield from ((name, str(key), each) for key, each in entries if _is_code(each))


def _describe_replacement(module: ModuleType, owner: str, name: str, value: Any) -> str | None:
    """Describe a constant or another function that has replaced a `def` of the module's source.

    Return None if the value is no such replacement, or if the module itself assigned it.
    """
    place = f"{owner}.{name}" if owner else name
    if type(value) in (FunctionType, BuiltinFunctionType):
        described = value.__qualname__
        is_wrapper = "<" in described or hasattr(value, "__wrapped__")  # It may have any name.
        if described == place or is_wrapper:
            return None
    elif type(value) in (bool, int, float, str) and owner and not name.startswith("__"):
        described = repr(value)
    else:
        return None
    if place not in _definitions(module):
        return None
    before_name = rf"( {{4}}| *{owner}\.)" if owner else " *"
    is_assigned_by_module = re.search(rf"^{before_name}{name} = ", _source_of(module), re.M)
    return None if is_assigned_by_module else described


@functools.cache
def _definitions(module: ModuleType) -> set[str]:
    """Return the names of the functions and methods that a module's source defines."""
    names, owner = set(), ""
    for indent, keyword, name in _DEFINITION.findall(_source_of(module)):
        if not indent:
            owner = name if keyword == "class" else ""
        if keyword == "def" and bool(indent) == bool(owner):
            names.add(f"{owner}.{name}" if indent else name)
    return names


def _is_code(value: Any) -> bool:
    # isinstance would ask a lazy proxy for its class, and so import what it stands for.
    descriptors = (property, classmethod, functools.cached_property, functools.partialmethod)
    return callable(value) or issubclass(type(value), descriptors)


def _foreign_origin(value: Any, harness: str, home: str = "") -> _Origin | None:
    """Return the foreign code behind a value, looking through wrappers and descriptors.

    Return None if there is none. The code of the `home` package does not count as foreign.
    """
    kind = type(value)
    if issubclass(kind, wrapt.FunctionWrapper):
        inner = [value._self_wrapper, value.__wrapped__]
    elif issubclass(kind, property):
        inner = [value.fget]
    elif issubclass(kind, MethodType | classmethod | staticmethod):
        inner = [value.__func__]
    elif issubclass(kind, functools.partial | functools.partialmethod | functools.cached_property):
        inner = [value.func]
    else:
        code = value if issubclass(kind, FunctionType | type) else kind
        if origin := _origin_by_module(code, (harness, home)):
            return origin
        # A decorator of the frameworks may stand around a patch.
        wrapped = vars(value).get("__wrapped__") if kind is FunctionType else None
        inner = [wrapped] if wrapped else []
    for each in inner:
        if origin := _foreign_origin(each, harness, home):
            return origin
    # Binding other arguments to a library's own method changes it too.
    return _Origin(kind, None) if kind is functools.partialmethod else None


def _origin_by_module(code: Any, native: tuple[str, ...]) -> _Origin | None:
    """Return whose a function or a class is, or None if it is not foreign.

    `native` names further packages whose code is not foreign.
    """
    # functools.wraps gives a patch the module name of what it replaces, but not its globals.
    if isinstance(code, FunctionType):
        scope = code.__globals__
    else:
        name = inspect.getattr_static(code, "__module__", "builtins")
        name = name if isinstance(name, str) else type.__getattribute__(code, "__module__")
        scope = getattr(sys.modules.get(name), "__dict__", {"__name__": name})
    package, file = package_of(scope.get("__name__")), scope.get("__file__")
    if package == "unittest":  # A mock stands for code of the user's.
        return _Origin(code, None)
    is_generated = package.startswith("namedtuple_")
    if package in _NEVER_A_PATCH or package in native or is_generated:
        return None
    if is_standard_library(package, file):
        return None
    # A compiled extension's classes may name a module that has no file, but its package has.
    file = file or getattr(sys.modules.get(package), "__file__", None)
    is_library = package != "__main__" and file and is_installed(file)
    return _Origin(code, package if is_library else None)


def _is_put_there_by_module(module: ModuleType, owner: str, name: str, origin: _Origin) -> bool:
    """Return whether the module's own source put this code there, by an import or a decorator."""
    source, name = _source_of(module), re.escape(name)
    if origin.package:
        if _imports(module, origin.package):
            return True
        return not owner and not re.search(rf"(def|class) {name}\b|^{name} = ", source, re.M)
    # A module may hold partial methods of its own, or mocks for libraries that are not installed.
    for maker, word in (("functools", "partialmethod"), ("unittest.mock", "unittest")):
        if origin.code.__module__ == maker and word in source:
            return True
    # A replaced `datetime` or `isfile` shows in each module that imports it, and is no patch.
    other_package = rf"(?!\.|{package_of(module.__name__)}\b)[\w.]+"
    imported = rf"from {other_package} import (\([^)]*|.*)\b{name}\b"
    return not owner and bool(re.search(imported, source))


@functools.cache
def _imports(module: ModuleType, package: str) -> bool:
    return bool(re.search(rf"(from|import) {package}\b", _source_of(module)))


@functools.cache
def _source_of(module: ModuleType) -> str:
    file = Path(vars(module).get("__file__") or "")
    return file.read_text("utf-8") if file.suffix == ".py" and file.is_file() else ""
