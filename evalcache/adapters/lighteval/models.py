"""Watches every lighteval model: its construction, its request methods, and changes to it.

Hooking attribute access on the base class covers every subclass, mixin and existing object, with
or without `@cached`, and leaves `super()` calls alone.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.lighteval import evaluation, identity, live, transformers
from evalcache.adapters.lighteval.backends import CUSTOM, TRANSFORMERS, backend_of, is_built_in
from evalcache.adapters.lighteval.requests import METHODS
from evalcache.adapters.lighteval.state import HOLLOW, State, inside, own
from evalcache.engine.exits import explained
from evalcache.engine.ranks import world_size
from evalcache.engine.settings import Settings, current
from evalcache.errors import IdentityError

_WATCHED = "_evalcache_watched"
# All that a Pipeline reads. None of it needs the weights, or can change them.
_HARMLESS = frozenset({"__class__", "config", "is_async"})
_ABSENT = object()
_NO_CACHE = SimpleNamespace(_init_registry=lambda registry: None)

_pipeline_config: ContextVar[Any] = ContextVar("evalcache_pipeline_config", default=None)


def is_inside() -> bool:
    return inside.get()


@contextlib.contextmanager
def deferring(config: Any) -> Iterator[None]:
    """A model that is built from this config waits for its first miss before it loads."""
    token = _pipeline_config.set(config)
    try:
        yield
    finally:
        _pipeline_config.reset(token)


def intercept(base: Any) -> None:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        owner = next(parent for parent in cls.__mro__ if "__init__" in vars(parent))
        if issubclass(owner, base):
            _watch_constructor(owner)
        return object.__new__(cls)

    def __getattribute__(self: Any, name: str) -> Any:
        if name == "_cache":
            return _stock_cache(self)
        state = State.find(self)
        if name in METHODS:
            if not inside.get() and (settings := current()):
                return evaluation.cached_method(self, name, settings)
        elif name == "cleanup" and state:
            return functools.partial(_clean_up, self, state)
        if state and (state.load or state.untouched) and not state.busy and name not in _HARMLESS:
            _touch(self, state)
        return object.__getattribute__(self, name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        state = State.find(self)
        if state and not state.busy and name != "_cache":
            _touch(self, state)
            state.assigned.setdefault(name, own(self).get(name, getattr(type(self), name, _ABSENT)))
        super(base, self).__setattr__(name, value)

    base.__new__ = staticmethod(__new__)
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
            state.baseline = live.snapshot(model)


def _watch_constructor(owner: Any) -> None:
    construct = vars(owner)["__init__"]
    if hasattr(construct, _WATCHED):
        return

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        settings, state = current(), State.find(self)
        if not settings or (state and state.busy):
            construct(self, *args, **kwargs)
            return
        bound = inspect.signature(construct).bind(self, *args, **kwargs)
        arguments = dict(list(bound.arguments.items())[1:]) | bound.kwargs
        arguments |= {str(place): v for place, v in enumerate(arguments.pop("args", ()))}
        with explained():
            _begin(self, functools.partial(construct, self, *args, **kwargs), arguments, settings)

    setattr(__init__, _WATCHED, True)
    owner.__init__ = __init__


def _begin(model: Any, construct: Any, arguments: dict[str, Any], settings: Settings) -> None:
    cls, state = type(model), State.of(model)
    backend = backend_of(cls)
    config = next((v for v in arguments.values() if hasattr(v, "generation_parameters")), None)
    state.config, state.arguments = config, live.plain_values(arguments)
    state.sources, state.baseline, state.untouched = identity.sources(cls), None, False

    def find_checkpoints() -> dict[str, str] | None:
        if settings.off or (config is None and backend is not CUSTOM):
            return None
        return identity.find_checkpoints(cls, config or {}, state.arguments, settings)

    def load() -> None:
        was_alone = world_size() == 1
        with state.working():
            construct()
        state.load = state.weightless = None
        state.started_ranks = was_alone and world_size() > 1
        state.untouched = is_built_in(cls) and not settings.off
        if find_checkpoints() != state.checkpoints:
            raise IdentityError(
                "The model's files changed while it was being loaded, so it is not known which "
                "weights would answer. Run again when the checkpoint is complete."
            )

    state.checkpoints = find_checkpoints()
    can_wait = backend is CUSTOM or (backend.can_wait and is_built_in(cls))
    # Under torchrun a custom model may start the process group, which the first lookup needs.
    can_wait = can_wait and not (backend is CUSTOM and evaluation.launched_as_rank())
    if can_wait and config is not None and config is _pipeline_config.get() and not settings.off:
        _pipeline_config.set(None)
        state.load, state.was_deferred = load, True
        own(model)["config"] = config
        if backend is TRANSFORMERS:
            state.weightless = transformers.without_weights(cls, config)
    else:
        load()
