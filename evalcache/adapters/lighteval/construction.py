"""Notes what each lighteval model is built from, and puts off its constructor where it can.

A model that a Pipeline builds from a config is only constructed at its first miss, or when other
code first uses it. So a fully cached run never loads the weights.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.client.ranks import world_size
from evalcache.adapters.hooks import watch_constructors
from evalcache.adapters.lighteval import identity, transformers
from evalcache.adapters.lighteval.backends import (
    CUSTOM,
    TRANSFORMERS,
    backend_of,
    config_of,
    is_built_in,
)
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.adapters.models import has_cache_key, plain_arguments
from evalcache.errors import IdentityError
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.identity.mapped import CHANGED_WHILE_LOADING, MappedFiles

_pipeline_config: ContextVar[Any] = ContextVar("evalcache_pipeline_config", default=None)


@contextlib.contextmanager
def deferring(config: Any) -> Iterator[None]:
    """Within this block, let the model that is built from `config` put off its constructor."""
    token = _pipeline_config.set(config)
    try:
        yield
    finally:
        _pipeline_config.reset(token)


def watch(base: Any) -> None:
    """Take charge of constructing every subclass of `base`, which is `LightevalModel`."""

    def around(model: Any, construct: Callable[[], None], arguments: dict[str, Any]) -> None:
        run, state = current(), State.find(model)
        if not run or (state and state.busy):
            construct()
        else:
            with explained():
                _build(model, construct, arguments, run)

    watch_constructors(base, around)


def _build(model: Any, construct: Callable[[], None], arguments: dict[str, Any], run: Run) -> None:
    """Note a model's config, arguments and checkpoints. Call `construct` now, or on demand."""
    cls, state = type(model), State.of(model)
    backend = backend_of(cls)
    identity.CODE.own_sources(cls)  # Read its files now, before anyone can edit them.
    config = next((v for v in arguments.values() if hasattr(v, "generation_parameters")), None)
    other_arguments = plain_arguments({name: v for name, v in arguments.items() if v is not config})
    state.config, state.arguments = config, other_arguments
    state.baseline, state.untouched = None, False

    def find_checkpoints() -> dict[str, str] | None:
        if run.off or (config is None and backend is not CUSTOM):
            return None
        return identity.find_checkpoints(cls, config or {}, other_arguments, run)

    def require_same_files() -> None:
        if find_checkpoints() != state.checkpoints:
            raise IdentityError(CHANGED_WHILE_LOADING)

    def load() -> None:
        was_alone = world_size() == 1
        if backend.runs_on_torch and config:
            state.mapped_files = MappedFiles(config.model_name)
        with state.working():
            construct()
        state.load = state.weightless = None
        state.started_ranks = was_alone and world_size() > 1
        state.untouched = is_built_in(cls) and not run.off
        state.built_with = identity.copy_of_fields(config_of(model))
        if backend.checkpoint_fields:
            require_same_files()

    state.checkpoints = find_checkpoints()
    if run.off or not _may_load_later(cls, config):
        load()
        return

    def load_later() -> None:
        with _original_values(config, original):
            require_same_files()
            load()

    _pipeline_config.set(None)
    state.load, state.was_deferred = load_later, True
    raw_attributes(model)["config"] = config
    if backend is TRANSFORMERS:
        state.weightless = transformers.without_weights(cls, config)
    original = copy.deepcopy(vars(config))
    state.built_with = identity.copy_of_fields(config)


def _may_load_later(cls: type, config: Any) -> bool:
    """Return whether a model's constructor can be put off.

    It cannot if the class has a `cache_key()`, which needs the finished object.
    """
    if config is None or config is not _pipeline_config.get() or has_cache_key(cls):
        return False
    backend = backend_of(cls)
    if backend is CUSTOM:
        # Under torchrun it may start the process group, which the first lookup needs.
        return os.environ.get("WORLD_SIZE", "1") == "1"
    return backend.can_load_later and is_built_in(cls)


@contextlib.contextmanager
def _original_values(config: Any, original: dict[str, Any]) -> Iterator[None]:
    """Give a config its original values within this block.

    A script may have edited it since, to build its next Pipeline.
    """
    edits = {name: value for name, value in vars(config).items() if original.get(name) != value}
    vars(config).update({name: original.get(name) for name in edits})
    try:
        yield
    finally:
        vars(config).update(edits)
