"""Hooks attribute access on every lighteval model.

That sends the request methods through the cache, and shows when other code uses a model, which may
need its weights or change them. Hooking the base class covers every subclass, mixin and existing
object, with or without `@cached`, and leaves `super()` calls alone.
"""

import functools
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.lighteval import construction, evaluation, introspection
from evalcache.adapters.lighteval.requests import METHODS
from evalcache.adapters.lighteval.state import DISABLED_CACHE, State, is_model_working
from evalcache.hooks.exits import explained
from evalcache.hooks.sessions import current

# The attributes that a Pipeline reads. None needs the weights, or can change them.
_READ_BY_PIPELINE = frozenset({"__class__", "config", "is_async"})
_ABSENT = object()
_STUB_CACHE = SimpleNamespace(_init_registry=lambda registry: None)


def intercept(base: Any) -> None:
    """Install the hooks on `base`, which is `LightevalModel`."""

    def __getattribute__(self: Any, name: str) -> Any:
        if name == "_cache":
            return _stock_cache(self)
        state = State.find(self)
        if name in METHODS:
            if not is_model_working.get() and (run := current()):
                return evaluation.cached_method(self, name, run)
        elif name == "cleanup" and state:
            return functools.partial(_clean_up, self, state)
        is_watched = state and (state.load or state.untouched) and not state.busy
        if state and is_watched and name not in _READ_BY_PIPELINE:
            _before_outside_use(self, state)
        return object.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        state = State.find(self)
        if state and not state.busy and name != "_cache":
            _before_outside_use(self, state)
        super(base, self).__setattr__(name, value)

    construction.watch(base)
    base.__getattribute__, base.__setattr__ = __getattribute__, __setattr__


def _stock_cache(model: Any) -> Any:
    """Return what `model._cache` gives, where lighteval expects its SampleCache.

    Under evalcache that is None, which turns `@cached` off. A Pipeline's constructor calls a method
    on it regardless, and so gets a stub.
    """
    state = State.find(model)
    try:
        cache = object.__getattribute__(model, "_cache")
    except AttributeError:
        cache = _ABSENT
    # A model that was built in a run has no working SampleCache, even after that run has ended.
    was_built_in_a_run = hasattr(cache, DISABLED_CACHE) or (state and state.load)
    if was_built_in_a_run or is_model_working.get() or current():
        if state and state.joining_pipeline and not state.busy:
            return _STUB_CACHE
        # A custom model may keep something of its own under this name.
        if hasattr(cache, "_init_registry"):
            return None
    if cache is _ABSENT:
        raise AttributeError(f"{type(model).__name__!r} object has no attribute '_cache'")
    return cache


def _clean_up(model: Any, state: State) -> Any:
    """Run a model's `cleanup`, unless the model was never loaded."""
    if state.load:
        return None
    with state.working():
        return object.__getattribute__(model, "cleanup")()


def _before_outside_use(model: Any, state: State) -> None:
    """Prepare for other code to use a model: load it, and note its state to see later changes."""
    if state.load:
        with explained():
            state.load()
    state.was_deferred = False
    if state.untouched:
        state.untouched = False
        with state.working():
            is_as_loaded = not introspection.was_overwritten(model)
            state.baseline = introspection.snapshot(model) if is_as_loaded else None
