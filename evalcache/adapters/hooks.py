"""Patching a harness's modules as they load."""

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import wrapt

from evalcache.errors import AttachError
from evalcache.hooks.exits import explained
from evalcache.hooks.sessions import current

# Given a new object, a function that runs its constructor, and the arguments by name.
Around = Callable[[Any, Callable[[], None], dict[str, Any]], None]

_WATCHED = "_evalcache_watched"


def patch_on_import(patches: Mapping[str, Callable[[Any], None]]) -> None:
    """Patch each module now if it is loaded, and else when it loads."""
    for name, patch in patches.items():
        wrapt.register_post_import_hook(explained()(patch), name)


def in_runs(function: Any, wrapper: Callable[..., Any]) -> Any:
    """`wrapper(real, instance, args, kwargs)` stands around the function, inside a run only."""
    return wrapt.FunctionWrapper(function, wrapper, enabled=_is_in_a_run)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    wrapt.patch_function_wrapper(owner, name, enabled=_is_in_a_run)(wrapper)


def _is_in_a_run() -> bool:
    return current() is not None


@dataclasses.dataclass(frozen=True)
class Harness:
    """Checks that what an adapter patches is still there."""

    name: str
    # The oldest and the newest version that are tested.
    oldest: str
    supported: str
    # Each private name that the adapter uses, and the versions that should have it.
    private: Mapping[str, str]

    def moved(self, what: str) -> AttachError:
        return AttachError(
            f"Cannot attach to this {self.name}: {what}. Nothing was evaluated. "
            "Install a version that evalcache supports: "
            f"pip install '{self.name}=={self.supported}'"
        )

    def check(self) -> None:
        """Before inference. A name in a backend's module counts only once that is loaded."""
        from packaging.specifiers import SpecifierSet

        def is_among(versions: str) -> bool:
            return SpecifierSet(versions).contains(version, prereleases=True)

        try:
            version = metadata.version(self.name)
        except metadata.PackageNotFoundError:  # A checkout on the path.
            version = self.supported
        if is_among(f"<{self.oldest}"):
            raise self.moved(f"{version} is older than {self.oldest}")
        for path, versions in self.private.items():
            module = path.partition(":")[0]
            is_unused = re.search(r"\.(models|_providers)\.", module) and module not in sys.modules
            try:
                if is_among(versions) and not is_unused:
                    pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                raise self.moved(f"it has no {path.replace(':', '.')}") from None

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
