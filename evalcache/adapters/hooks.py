"""Patching a harness's modules as they load."""

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from evalcache.engine.exits import explained

# Entered before a module's code runs, and left after.
Patch = Callable[[Any], AbstractContextManager[None]]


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
