"""Takes lighteval's request calls through the engine."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.adapters.lighteval import live
from evalcache.adapters.lighteval.backends import config_of, is_sampled
from evalcache.adapters.lighteval.call import Call
from evalcache.adapters.lighteval.identity import identify
from evalcache.adapters.lighteval.requests import METHODS
from evalcache.adapters.lighteval.state import State, own
from evalcache.engine.exits import explained
from evalcache.engine.ranks import ALONE, Ranks, TorchRanks, world_size
from evalcache.engine.settings import Settings
from evalcache.keys import ModelIdentity


def launched_as_rank() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


@contextlib.contextmanager
def preflight(pipeline: Any, settings: Settings) -> Iterator[None]:
    """Look up all of a Pipeline's requests, so that any trouble shows before any inference."""
    model, docs = pipeline.model, pipeline.sampling_docs
    # Stock order is that of a set, and ranks that disagree on it would hang.
    for kind in sorted(docs):
        docs[kind] = docs.pop(kind)
    by_name = {kind.name: members for kind, members in docs.items()}
    wanted = {method: by_name[kind] for method, kind in METHODS.items() if kind in by_name}
    if model.is_async:
        wanted.pop("loglikelihood_rolling", None)  # The async Pipeline never asks for it.
    together = bool(pipeline.accelerator or pipeline.parallel_context)
    state = State.of(model)
    calls = _prepare(model, settings, wanted, {}, Counter(), together=together)
    state.prepared = {call.method: call for call in calls}
    try:
        yield
    finally:
        state.prepared = {}


def cached_method(model: Any, method: str, settings: Settings) -> Callable[..., Any]:
    state = State.of(model)
    uncached = object.__getattribute__(model, method)

    def begin(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        if not args:  # Called by keyword, under whatever name this model gives its docs.
            args = (kwargs.pop("docs" if "docs" in kwargs else next(iter(kwargs))),)
        call: Call | None = state.prepared.get(method)
        if call and call.docs is args[0]:
            del state.prepared[method]
            return call
        docs = [args[0]] if dataclasses.is_dataclass(args[0]) else list(args[0])
        options = {"args": list(args[1:]), "kwargs": kwargs} if args[1:] or kwargs else {}
        # Asking a sampling model again means asking for another sample.
        sampled = is_sampled(config_of(model))
        drawn = state.drawn if sampled else Counter()
        [call] = _prepare(model, settings, {method: docs}, options, drawn, together=False)
        if sampled:
            state.drawn = call.plan.drawn
        return call

    @functools.wraps(uncached)
    def answer(*args: Any, **kwargs: Any) -> Any:
        with explained():
            return begin(args, kwargs).run()

    @functools.wraps(uncached)
    async def answer_async(*args: Any, **kwargs: Any) -> Any:
        with explained():
            return await begin(args, kwargs).run_async()

    # A Pipeline goes by the flag alone, and a model that is not loaded yet may not have set it.
    awaited = method not in state.prepared and inspect.iscoroutinefunction(inspect.unwrap(uncached))
    return answer_async if model.is_async or awaited else answer


def _prepare(
    model: Any,
    settings: Settings,
    wanted: dict[str, Sequence[Any]],
    options: dict[str, Any],
    drawn: Counter[bytes],
    *,
    together: bool,
) -> list[Call]:
    state = State.of(model)
    together = together or bool(live.accelerator(model) or own(model).get("parallel_context"))
    ranks = TorchRanks() if world_size() > 1 and (together or state.started_ranks) else ALONE

    def look_up(identity: ModelIdentity) -> list[Call]:
        return [
            Call(model, method, docs, options, settings, identity, ranks, drawn)
            for method, docs in wanted.items()
        ]

    identity = _agreed_identity(model, settings, ranks)
    calls = look_up(identity)
    # A custom model shows its weights only once it is loaded, so a miss is not final till then.
    if state.load and not identity.verified and any(call.plan.misses for call in calls):
        ranks.each(state.load)
        loaded = _agreed_identity(model, settings, ranks)
        if (loaded.id, loaded.doubt) != (identity.id, identity.doubt):
            calls = look_up(loaded)
    for call in calls:
        call.plan.start()
    if state.load and any(call.plan.misses for call in calls):
        ranks.each(state.load)
    return calls


def _agreed_identity(model: Any, settings: Settings, ranks: Ranks) -> ModelIdentity:
    identities = ranks.each(lambda: identify(model, settings))
    first, ids = identities[0], [identity.id for identity in identities]
    if len(set(ids)) == 1:
        return first
    # Each rank holds a shard of the weights, or its own copy differs. All of them count.
    return dataclasses.replace(first, keyed={**first.keyed, "shards": ids})
