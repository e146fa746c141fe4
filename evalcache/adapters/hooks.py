"""Patching a harness's modules as they load."""

import contextlib
import dataclasses
import functools
import importlib.abc
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from evalcache.engine.exits import explained
from evalcache.errors import AttachError

# Entered before a module's code runs, and left after.
Patch = Callable[[Any], AbstractContextManager[None]]
# Given a new object, a function that runs its constructor, and the arguments by name.
Around = Callable[[Any, Callable[[], None], dict[str, Any]], None]

_WATCHED = "_evalcache_watched"


def patch_on_import(patches: Mapping[str, Patch]) -> None:
    """Patch each module now if it is loaded, and else when it loads."""
    for name, patch in patches.items():
        if name in sys.modules:
            with patch(sys.modules[name]):
                pass
    sys.meta_path.insert(0, _Finder(patches))


def after(apply: Callable[[Any], None]) -> Patch:
    @contextlib.contextmanager
    def patch(module: Any) -> Iterator[None]:
        yield
        with explained():
            apply(module)

    return patch


@dataclasses.dataclass(frozen=True)
class Harness:
    """Checks that what an adapter patches is still there."""

    name: str
    supported: str

    def moved(self, what: str) -> AttachError:
        return AttachError(
            f"Cannot attach to this {self.name}: {what}. Nothing was evaluated. "
            "Install a version that evalcache supports: "
            f"pip install '{self.name}=={self.supported}'"
        )

    def require(self, module: Any, name: str, *members: str) -> Any:
        owner = getattr(module, name, None)
        for member in members:
            if not hasattr(owner, member):
                raise self.moved(f"{module.__name__} has no {name}.{member}")
        return owner

    def require_modules(self, names: Iterable[str]) -> None:
        for name in names:
            package, *parts = name.split(".")
            root = Path(next(iter(sys.modules[package].__path__)))
            if not root.joinpath(*parts).with_suffix(".py").is_file():
                raise self.moved(f"it has no module {name}")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for a while."""
    own = vars(owner)
    had, before = name in own, own.get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def watch_constructors(base: Any, around: Around) -> None:
    """Put `around` in charge of building the objects of every subclass, later ones included."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        owner: Any = next(parent for parent in cls.__mro__ if "__init__" in vars(parent))
        if issubclass(owner, base) and not hasattr(vars(owner)["__init__"], _WATCHED):
            owner.__init__ = _watched(vars(owner)["__init__"], around)
        return object.__new__(cls)

    base.__new__ = staticmethod(__new__)


def _watched(construct: Any, around: Around) -> Any:
    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            bound = inspect.signature(construct).bind(self, *args, **kwargs)
        except TypeError:  # The constructor words it better.
            construct(self, *args, **kwargs)
            return
        arguments = dict(list(bound.arguments.items())[1:])
        for name, parameter in bound.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name, {})
            elif parameter.kind is parameter.VAR_POSITIONAL:
                arguments |= {f"{name}.{n}": v for n, v in enumerate(arguments.pop(name, ()))}
        around(self, functools.partial(construct, self, *args, **kwargs), arguments)

    setattr(__init__, _WATCHED, True)
    return __init__


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, patches: Mapping[str, Patch]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches:
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec and spec.loader:
                    spec.loader = _Loader(spec.loader, self._patches[name])
                    return spec
        return None


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any, patch: Patch) -> None:
        self._loader = loader
        self._patch = patch

    def exec_module(self, module: ModuleType) -> None:
        with self._patch(module):
            self._loader.exec_module(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
