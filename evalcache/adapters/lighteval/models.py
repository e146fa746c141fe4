"""Watches every lighteval model: its request methods, and changes to it.

Hooking attribute access on the base class covers every subclass, mixin and existing object, with
or without `@cached`, and leaves `super()` calls alone.
"""

import functools
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.lighteval import construction, evaluation, live
from evalcache.adapters.lighteval.requests import METHODS
from evalcache.adapters.lighteval.state import HOLLOW, State, inside
from evalcache.hooks.exits import explained
from evalcache.hooks.sessions import current

# All that a Pipeline reads. None of it needs the weights, or can change them.
_HARMLESS = frozenset({"__class__", "config", "is_async"})
_ABSENT = object()
_NO_CACHE = SimpleNamespace(_init_registry=lambda registry: None)


def intercept(base: Any) -> None:
    def __getattribute__(self: Any, name: str) -> Any:
        if name == "_cache":
            return _stock_cache(self)
        state = State.find(self)
        if name in METHODS:
            if not inside.get() and (run := current()):
                return evaluation.cached_method(self, name, run)
        elif name == "cleanup" and state:
            return functools.partial(_clean_up, self, state)
        if state and (state.load or state.untouched) and not state.busy and name not in _HARMLESS:
            _touch(self, state)
        return object.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        state = State.find(self)
        if state and not state.busy and name != "_cache":
            _touch(self, state)
        super(base, self).__setattr__(name, value)

    construction.watch(base)
    base.__getattribute__, base.__setattr__ = __getattribute__, __setattr__


def _stock_cache(model: Any) -> Any:
    """None makes `@cached` step aside. Only a new Pipeline needs more than that."""
    state = State.find(model)
    try:
        cache = object.__getattribute__(model, "_cache")
    except AttributeError:
        cache = _ABSENT
    if hasattr(cache, HOLLOW) or (state and state.load) or inside.get() or current():
        if state and state.joining_pipeline and not state.busy:
            return _NO_CACHE
        # A custom model may keep something of its own under this name.
        if hasattr(cache, "_init_registry"):
            return None
    if cache is _ABSENT:
        raise AttributeError(f"{type(model).__name__!r} object has no attribute '_cache'")
    return cache


def _clean_up(model: Any, state: State) -> Any:
    if state.load:
        return None
    with state.working():
        return object.__getattribute__(model, "cleanup")()


def _touch(model: Any, state: State) -> None:
    """Outside code is about to use the model, and may change it."""
    if state.load:
        with explained():
            state.load()
    state.was_deferred = False
    if state.untouched:
        state.untouched = False
        with state.working():
            state.baseline = None if live.was_overwritten(model) else live.snapshot(model)
