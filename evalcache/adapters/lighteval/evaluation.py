"""Decides how each call of a lighteval model's request methods is answered.

A Pipeline's requests are all looked up at once, by `preflight`, and each method call then takes its
prepared `Call`. A direct call is looked up on its own. A model that cannot be identified answers
uncached.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.adapters.client.ranks import ALONE, Ranks, TorchRanks, world_size
from evalcache.adapters.engines import seeding_sglang
from evalcache.adapters.lighteval import api, introspection
from evalcache.adapters.lighteval.backends import CUSTOM, backend_of
from evalcache.adapters.lighteval.call import NOISY_MODULES, Call, docs_in_progress
from evalcache.adapters.lighteval.identity import identify
from evalcache.adapters.lighteval.requests import METHODS, has_links
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.adapters.models import let_pass_through
from evalcache.adapters.progress import one_bar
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
    if not (state and state.load) or run.replay or run.dry_run:
        return
    if not any("files:" in checkpoint for checkpoint in (state.checkpoints or {}).values()):
        return
    ranks = _ranks(model, run, pipeline)
    identity, docs_by_method = _agreed_identity(model, run, ranks), _docs_by_method(pipeline)
    if identity.why_uncached or any(
        has_links(doc) for docs in docs_by_method.values() for doc in docs
    ):
        ranks.each(state.load)
        return
    calls = [
        Call(model, method, docs, {}, run, identity, ranks, purpose="peek")
        for method, docs in docs_by_method.items()
    ]
    _load_for(calls, model, ranks)


def _load_for(calls: Sequence[Call], model: Any, ranks: Ranks) -> None:
    """Load a model that is not loaded yet, if any of these calls needs it."""
    load = State.of(model).load
    if load and any(call.plan.pending for call in calls):
        salt = next((call.plan.salt for call in calls if call.method == "greedy_until"), None)
        with seeding_sglang(type(model), salt):
            ranks.each(load)


@contextlib.contextmanager
def preflight(pipeline: Any, run: Run) -> Iterator[None]:
    """Look up all of a Pipeline's requests, so that any trouble shows before any inference."""
    model, docs = pipeline.model, pipeline.sampling_docs
    # lighteval takes the methods in the order of a set. Ranks that disagreed on it would hang.
    for kind in sorted(docs):
        docs[kind] = docs.pop(kind)
    ranks, state = _ranks(model, run, pipeline), State.of(model)
    identity = _agreed_identity(model, run, ranks)
    if identity.why_uncached:
        let_pass_through(run, identity)
        yield
        return
    calls = _prepare(model, run, identity, _docs_by_method(pipeline), {}, ranks)
    if run.dry_run:
        raise end_of_dry_run(run)
    state.prepared = {call.method: call for call in calls}
    plans = [call.plan for call in calls]
    backend_calls = sum(call.backend_calls for call in calls)
    try:
        with one_bar(plans, backend_calls, type(model), *NOISY_MODULES) as advance:
            for call in calls:
                call.advance = advance
            yield
    finally:
        state.prepared = {}


def cached_method(model: Any, method: str, run: Run) -> Callable[..., Any]:
    """Return the function that takes the place of one of a model's request methods."""
    uncached = object.__getattribute__(model, method)
    # A Pipeline goes by `is_async` alone, and a model that is not loaded yet may not have set it.
    is_direct = method not in State.of(model).prepared
    is_awaited = model.is_async or (
        is_direct and inspect.iscoroutinefunction(inspect.unwrap(uncached))
    )
    # A partial, so that it can be pickled like the method that it stands for.
    answer = functools.partial(_answer_async if is_awaited else _answer, model, method, run)
    return functools.update_wrapper(answer, uncached, updated=())


def _answer(model: Any, method: str, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    with explained():
        started = _start_call(model, method, run, args, kwargs)
        if isinstance(started, Call):
            return started.run()
    with started.context:
        return object.__getattribute__(model, method)(*args, **kwargs)


async def _answer_async(model: Any, method: str, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    with explained():
        started = _start_call(model, method, run, args, kwargs)
        if isinstance(started, Call):
            return await started.run_async()
    with started.context:
        return await object.__getattribute__(model, method)(*args, **kwargs)


class _Uncached(NamedTuple):
    """A call that goes straight to the model's own method, which must run within `context`."""

    context: contextlib.AbstractContextManager[None]


def _start_call(
    model: Any, method: str, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Call | _Uncached:
    """Look up the docs in a request method's arguments, unless the call must not be cached."""
    if run.replacement_job:
        raise EvalcacheError("That command calls its model before it builds a Pipeline.")
    state, named = State.of(model), dict(kwargs)
    if args:
        given = args[0]
    elif "docs" in named:
        given = named.pop("docs")
    else:  # A custom model may have another name for its first parameter.
        given = named.pop(next(iter(named)))
    call: Call | None = state.prepared.get(method)
    if call and call.docs is given:
        del state.prepared[method]
        return call
    first = given[0] if isinstance(given, Sequence) and given else given
    if id(first) in docs_in_progress:  # The backend calls itself, from a worker thread.
        return _Uncached(state.working())
    ranks = _ranks(model, run, None)
    identity = _agreed_identity(model, run, ranks)
    if identity.why_uncached:
        let_pass_through(run, identity)
        return _Uncached(_passing_through(state))
    docs: Sequence[Any] = [given] if dataclasses.is_dataclass(given) else list(given)

    options = {"args": list(args[1:]), "kwargs": named} if args[1:] or named else {}
    return _prepare(model, run, identity, {method: docs}, options, ranks)[0]


@contextlib.contextmanager
def _passing_through(state: State) -> Iterator[None]:
    """Let the model answer as it would with no cache. Its calls to other models are cached."""
    if state.load:
        state.load()
    state.untouched = False
    with state.unwatched(), api.without_litellm_cache():
        yield


def _docs_by_method(pipeline: Any) -> dict[str, Sequence[Any]]:
    """Return the docs that a Pipeline will ask about, by the name of the request method."""
    by_name = {kind.name: docs for kind, docs in pipeline.sampling_docs.items()}
    if pipeline.model.is_async:
        by_name.pop("PERPLEXITY", None)  # The async Pipeline never asks for it.
    return {method: by_name[kind] for method, kind in METHODS.items() if kind in by_name}


def _ranks(model: Any, run: Run, pipeline: Any) -> Ranks:
    """Return the ranks that make this same call.

    A custom model that is called directly counts as alone, since each rank may give it other docs.
    """
    if world_size() == 1 or run.off or (not pipeline and backend_of(type(model)) is CUSTOM):
        return ALONE
    groups = [introspection.accelerator(model), raw_attributes(model).get("parallel_context")]
    if pipeline:
        groups += [pipeline.accelerator, pipeline.parallel_context, State.of(model).started_ranks]
    return TorchRanks() if any(groups) else ALONE


def _prepare(
    model: Any,
    run: Run,
    identity: ModelIdentity,
    docs_by_method: dict[str, Sequence[Any]],
    options: dict[str, Any],
    ranks: Ranks,
) -> list[Call]:
    """Look up the docs of each method, and load the model if there is anything to compute."""
    calls = [
        Call(model, method, docs, options, run, identity, ranks)
        for method, docs in docs_by_method.items()
    ]
    if run.dry_run and any(call.plan.misses for call in calls):
        raise end_of_dry_run(run)
    _load_for(calls, model, ranks)
    return calls


def _agreed_identity(model: Any, run: Run, ranks: Ranks) -> ModelIdentity:
    return ranks.agree_on_model(lambda: identify(model, run))
