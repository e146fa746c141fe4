"""Tools to patch a harness's modules, and to check that what is patched is still there."""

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

# Builds an object. It gets the new object, a function that runs the real constructor on it, and
# the constructor's arguments by name.
ConstructorHook = Callable[[Any, Callable[[], None], dict[str, Any]], None]

_WATCHED = "_evalcache_watched"
_BACKEND_MODULE = re.compile(r"\.(models|_providers)\.")


def patch_on_import(patches: Mapping[str, Callable[[Any], None]]) -> None:
    """Patch each module now if it is loaded, and else when it loads."""
    for name, patch in patches.items():
        wrapt.register_post_import_hook(explained()(patch), name)


def in_runs(function: Any, wrapper: Callable[..., Any]) -> Any:
    """Return `function`, wrapped so that inside a run its calls go to `wrapper`.

    The wrapper is called as `wrapper(real, instance, args, kwargs)`. Outside a run it is skipped.
    """
    return wrapt.FunctionWrapper(function, wrapper, enabled=_is_in_a_run)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function `name` of a class or module for good, wrapped as by `in_runs`."""
    wrapt.patch_function_wrapper(owner, name, enabled=_is_in_a_run)(wrapper)


def _is_in_a_run() -> bool:
    return current() is not None


@dataclasses.dataclass(frozen=True)
class Harness:
    """The versions of a harness that an adapter supports, and the names that it needs from them.

    Each check raises AttachError, since a patch that silently failed would leave calls uncached or
    wrongly keyed.
    """

    name: str
    # The oldest and the newest version that are tested.
    oldest: str
    supported: str
    # Each private name that the adapter uses, as "module:attribute", and the versions that should
    # have it, such as ">=0.4.12". An empty string means all versions.
    private: Mapping[str, str]

    def moved(self, what: str) -> AttachError:
        """Return the error for a harness that has changed. `what` says how."""
        return AttachError(
            f"Cannot attach to this {self.name}: {what}. Nothing was evaluated. "
            "Install a version that evalcache supports: "
            f"pip install '{self.name}=={self.supported}'"
        )

    def check(self) -> None:
        """Raise if the installed version is too old, or lacks one of the `private` names.

        Call this before inference. A name in a backend's module is checked only if that module is
        loaded, since it may need packages that are not installed.
        """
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
            is_unused_backend = _BACKEND_MODULE.search(module) and module not in sys.modules
            if is_unused_backend or not is_among(versions):
                continue
            try:
                pkgutil.resolve_name(path)
            except (ImportError, AttributeError):
                raise self.moved(f"it has no {path.replace(':', '.')}") from None

    def require(self, module: Any, name: str, *members: str) -> Any:
        """Return the module's attribute `name`, or raise if that lacks one of `members`."""
        owner = getattr(module, name, None)
        for member in members:
            if not hasattr(owner, member):
                raise self.moved(f"{module.__name__} has no {name}.{member}")
        return owner

    def require_modules(self, names: Iterable[str]) -> None:
        """Raise unless each of these modules has a source file. None is imported."""
        for name in names:
            package, *parts = name.split(".")
            root = Path(next(iter(sys.modules[package].__path__)))
            if not root.joinpath(*parts).with_suffix(".py").is_file():
                raise self.moved(f"it has no module {name}")


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute within this block. Afterwards, restore it or remove it again."""
    was_set, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_set:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def watch_constructors(base: Any, around: ConstructorHook) -> None:
    """Have `around` build every object of `base` and its subclasses, even those defined later."""

    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        owner: Any = next(parent for parent in cls.__mro__ if "__init__" in vars(parent))
        if issubclass(owner, base) and not hasattr(vars(owner)["__init__"], _WATCHED):
            owner.__init__ = _watched(vars(owner)["__init__"], around)
        return object.__new__(cls)

    base.__new__ = staticmethod(__new__)


def _watched(construct: Any, around: ConstructorHook) -> Any:
    """Return an `__init__` that names its arguments, and leaves the construction to `around`."""

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            bound = inspect.signature(construct).bind(self, *args, **kwargs)
        except TypeError:  # The arguments do not fit. Let the constructor raise its own error.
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
