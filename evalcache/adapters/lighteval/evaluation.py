"""Takes lighteval's request calls through the engine."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.adapters.client.ranks import ALONE, Ranks, TorchRanks, world_size
from evalcache.adapters.engines import seeding_sglang
from evalcache.adapters.lighteval import api, live
from evalcache.adapters.lighteval.backends import CUSTOM, backend_of
from evalcache.adapters.lighteval.call import LOUD_MODULES, Call, at_backends
from evalcache.adapters.lighteval.identity import identify
from evalcache.adapters.lighteval.requests import METHODS, has_links
from evalcache.adapters.lighteval.state import State, own
from evalcache.adapters.models import let_pass_through
from evalcache.adapters.quiet import one_bar
from evalcache.errors import EvalcacheError
from evalcache.hooks.exits import explained
from evalcache.hooks.run import Run
from evalcache.hooks.stopping import end_of_dry_run
from evalcache.keys import ModelIdentity


def load_if_needed(pipeline: Any, run: Run) -> None:
    """Load local weights as the Pipeline is built, like lighteval, unless all answers are stored.

    A training loop may replace or delete its checkpoint before it calls `evaluate`.
    """
    model = pipeline.model
    state = State.find(model)
    checkpoints = (state and state.checkpoints) or {}
    is_local = any("files:" in checkpoint for checkpoint in checkpoints.values())
    if state and state.load and is_local and not (run.replay or run.dry_run):
        ranks = _ranks(model, run, pipeline)
        identity, wanted = _agreed_identity(model, run, ranks), _wanted(pipeline)
        if identity.doubt or any(has_links(doc) for docs in wanted.values() for doc in docs):
            ranks.each(state.load)
            return
        calls = [
            Call(model, method, docs, {}, run, identity, ranks, purpose="peek")
            for method, docs in wanted.items()
        ]
        _load_for(calls, model, ranks)


def _load_for(calls: Sequence[Call], model: Any, ranks: Ranks) -> None:
    if (load := State.of(model).load) and any(call.plan.pending for call in calls):
        salt = next((call.plan.salt for call in calls if call.method == "greedy_until"), None)
        with seeding_sglang(type(model), salt):
            ranks.each(load)


@contextlib.contextmanager
def preflight(pipeline: Any, run: Run) -> Iterator[None]:
    """Look up all of a Pipeline's requests, so that any trouble shows before any inference."""
    model, docs = pipeline.model, pipeline.sampling_docs
    # Stock order is that of a set, and ranks that disagree on it would hang.
    for kind in sorted(docs):
        docs[kind] = docs.pop(kind)
    ranks, state = _ranks(model, run, pipeline), State.of(model)
    if (identity := _agreed_identity(model, run, ranks)).doubt:
        let_pass_through(run, identity)
        yield
        return
    calls = _prepare(model, run, identity, _wanted(pipeline), {}, ranks)
    if run.dry_run:
        raise end_of_dry_run(run)
    state.prepared = {call.method: call for call in calls}
    plans, chunks = [call.plan for call in calls], sum(call.backend_calls for call in calls)
    try:
        with one_bar(plans, chunks, type(model), *LOUD_MODULES) as advance:
            for call in calls:
                call.advance = advance
            yield
    finally:
        state.prepared = {}


def cached_method(model: Any, method: str, run: Run) -> Callable[..., Any]:
    uncached = object.__getattribute__(model, method)
    # A Pipeline goes by the flag alone, and a model that is not loaded yet may not have set it.
    is_direct = method not in State.of(model).prepared
    awaited = model.is_async or (
        is_direct and inspect.iscoroutinefunction(inspect.unwrap(uncached))
    )
    # A partial, so that it can be pickled like the method that it stands for.
    answer = functools.partial(_answer_async if awaited else _answer, model, method, run)
    return functools.update_wrapper(answer, uncached, updated=())


def _answer(model: Any, method: str, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    with explained():
        call = _begin(model, method, run, args, kwargs)
        if isinstance(call, Call):
            return call.run()
    with call:
        return object.__getattribute__(model, method)(*args, **kwargs)


async def _answer_async(model: Any, method: str, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    with explained():
        call = _begin(model, method, run, args, kwargs)
        if isinstance(call, Call):
            return await call.run_async()
    with call:
        return await object.__getattribute__(model, method)(*args, **kwargs)


def _begin(
    model: Any, method: str, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | contextlib.AbstractContextManager[None]:
    """Return the cached call, or else the context in which the model answers by itself."""
    if run.replacement_job:
        raise EvalcacheError("That command calls its model before it builds a Pipeline.")
    state, named = State.of(model), dict(kwargs)
    # If called by keyword, the docs go by whatever name this model gives them.
    given = args[0] if args else named.pop("docs" if "docs" in named else next(iter(named)))
    call: Call | None = state.prepared.get(method)
    if call and call.docs is given:
        del state.prepared[method]
        return call
    first = given[0] if isinstance(given, Sequence) and given else given
    if id(first) in at_backends:  # A backend's own call, from a worker thread while it answers us.
        return state.working()
    ranks = _ranks(model, run, None)
    if (identity := _agreed_identity(model, run, ranks)).doubt:
        let_pass_through(run, identity)
        return _passing_through(state)
    docs: Sequence[Any] = [given] if dataclasses.is_dataclass(given) else list(given)
    wanted = {method: docs}
    options = {"args": list(args[1:]), "kwargs": named} if args[1:] or named else {}
    return _prepare(model, run, identity, wanted, options, ranks)[0]


@contextlib.contextmanager
def _passing_through(state: State) -> Iterator[None]:
    """The model answers as it would with no cache. Its calls to other models are cached."""
    if state.load:
        state.load()
    state.untouched = False
    with state.occupied(), api.without_litellm_cache():
        yield


def _wanted(pipeline: Any) -> dict[str, Sequence[Any]]:
    by_name = {kind.name: docs for kind, docs in pipeline.sampling_docs.items()}
    if pipeline.model.is_async:
        by_name.pop("PERPLEXITY", None)  # The async Pipeline never asks for it.
    return {method: by_name[kind] for method, kind in METHODS.items() if kind in by_name}


def _ranks(model: Any, run: Run, pipeline: Any) -> Ranks:
    """The ranks that make this same call. A custom model, called directly, may hold a shard."""
    if world_size() == 1 or run.off or (not pipeline and backend_of(type(model)) is CUSTOM):
        return ALONE
    groups = [live.accelerator(model), own(model).get("parallel_context")]
    if pipeline:
        groups += [pipeline.accelerator, pipeline.parallel_context, State.of(model).started_ranks]
    return TorchRanks() if any(groups) else ALONE


def _prepare(
    model: Any,
    run: Run,
    identity: ModelIdentity,
    wanted: dict[str, Sequence[Any]],
    options: dict[str, Any],
    ranks: Ranks,
) -> list[Call]:
    calls = [
        Call(model, method, docs, options, run, identity, ranks) for method, docs in wanted.items()
    ]
    if run.dry_run and any(call.plan.misses for call in calls):
        raise end_of_dry_run(run)
    _load_for(calls, model, ranks)
    return calls


def _agreed_identity(model: Any, run: Run, ranks: Ranks) -> ModelIdentity:
    return ranks.agree_on_model(lambda: identify(model, run))
