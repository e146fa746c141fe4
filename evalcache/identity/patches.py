"""Finds code that was put into a harness or a library at run time, and says whose it is."""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import wrapt

from evalcache.identity.source import (
    class_sources,
    function_source,
    is_installed,
    is_standard_library,
    package_of,
)

# These libraries wrap and inherit each other's functions, which is no patching.
FRAMEWORKS = frozenset({"accelerate", "deepspeed", "peft", "torch", "transformers"})
# transformers imports a checkpoint's own code under this name. It is keyed with the checkpoint.
_REMOTE_CODE = "transformers_modules"
_NO_PATCH = FRAMEWORKS | {_REMOTE_CODE, "evalcache", "pydantic", "typing_extensions"}
# Where transformers keeps the attention functions and model classes that others register.
_REGISTRIES = ("_extra_content", "_global_mapping", "_local_mapping")
_PARTIALS = (functools.partial, functools.partialmethod)


@dataclasses.dataclass
class Patches:
    """The foreign code that a built-in model runs."""

    # For each installed package that has put code there, the names under which that stands.
    of_packages: dict[str, set[str]] = dataclasses.field(default_factory=dict)
    # The user's own functions and classes, by the name under which each stands.
    of_user: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def user_sources(self) -> set[str]:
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


def find_patches(modules: Sequence[ModuleType], held: dict[str, Any], harness: str) -> Patches:
    """Look at the functions and classes of these modules, and at the objects that a model holds."""
    patches = Patches()
    for label, value in held.items():
        origin = _origin(value, harness)
        # A backend holds many objects of libraries. Only a function of one is a patch.
        if origin and not origin.package:
            patches.of_user[label] = origin.code
        elif origin and origin.package and isinstance(origin.code, FunctionType):
            of_harness = (module for module in modules if package_of(module.__name__) == harness)
            if not any(_imports(module, origin.package) for module in of_harness):
                patches.of_packages.setdefault(origin.package, set()).add(label)
    for module in modules:
        for owner, name, value in _members(module):
            origin = _origin(value, harness, home=package_of(module.__name__))
            if not origin or _came_with(module, owner, name, origin):
                continue
            label = f"{owner or module.__name__}.{name}"
            if origin.package:
                patches.of_packages.setdefault(origin.package, set()).add(label)
            else:
                patches.of_user[label] = origin.code
    return patches


def _members(module: ModuleType) -> Iterator[tuple[str, str, Any]]:
    """Yield the code in a module, its classes and its registries, each with its owner and name."""
    for name, value in list(vars(module).items()):
        is_class = issubclass(type(value), type)
        if is_class and vars(value).get("__module__") == module.__name__:
            members = dict(vars(value))
            yield from ((name, key, each) for key, each in members.items() if _is_code(each))
        elif _is_code(value):
            yield "", name, value
            continue
        else:
            members = getattr(value, "__dict__", {}) if issubclass(type(value), Mapping) else {}
        for registry in filter(None, map(members.get, _REGISTRIES)):
            yield from ((name, str(key), each) for key, each in registry.items() if _is_code(each))


def _is_code(value: Any) -> bool:
    # isinstance would ask a lazy proxy for its class, and so import what it stands for.
    descriptors = (property, classmethod, functools.cached_property, functools.partialmethod)
    return callable(value) or issubclass(type(value), descriptors)


def _origin(value: Any, harness: str, home: str = "") -> _Origin | None:
    """Return None for code of the harness, of the frameworks, or of the `home` package."""
    kind = type(value)
    if issubclass(kind, wrapt.FunctionWrapper):
        inner = [value._self_wrapper, value.__wrapped__]
    elif issubclass(kind, property):
        inner = [value.fget]
    elif issubclass(kind, MethodType | classmethod | staticmethod):
        inner = [value.__func__]
    elif issubclass(kind, (*_PARTIALS, functools.cached_property)):
        inner = [value.func]
    else:
        code = value if issubclass(kind, FunctionType | type) else kind
        if origin := _author(code, (harness, home)):
            return origin
        # A decorator of the frameworks may stand around a patch.
        wrapped = vars(value).get("__wrapped__") if kind is FunctionType else None
        inner = [wrapped] if wrapped else []
    origin = next(filter(None, (_origin(each, harness, home) for each in inner)), None)
    # Binding other arguments to a library's own method changes it too.
    return origin or (_Origin(kind, None) if kind is functools.partialmethod else None)


def _author(code: Any, native: tuple[str, ...]) -> _Origin | None:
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
    if package in _NO_PATCH or package in native or is_generated:
        return None
    if is_standard_library(package, file):
        return None
    # A compiled extension's classes may name a module that has no file, but its package has.
    file = file or getattr(sys.modules.get(package), "__file__", None)
    is_library = package != "__main__" and file and is_installed(file)
    return _Origin(code, package if is_library else None)


def _came_with(module: ModuleType, owner: str, name: str, origin: _Origin) -> bool:
    """Whether the module's own source put this foreign code there, by an import or a decorator."""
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


def _imports(module: ModuleType, package: str) -> bool:
    return bool(re.search(rf"(from|import) {package}\b", _source_of(module)))


@functools.cache
def _source_of(module: ModuleType) -> str:
    file = Path(vars(module).get("__file__") or "")
    return file.read_text("utf-8") if file.suffix == ".py" and file.is_file() else ""
