"""Answers one call of a request method: hits from the cache, and misses from the backend."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import copy_context
from typing import Any, Literal

from evalcache.adapters.client import served
from evalcache.adapters.client.chunks import make_chunks
from evalcache.adapters.client.plan import Plan, Rules
from evalcache.adapters.client.randomness import fresh_stream
from evalcache.adapters.client.ranks import ALONE, Ranks
from evalcache.adapters.engines import seeding_vllm
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lighteval import (
    api,
    backends,
    introspection,
    requests,
    responses,
    seeds,
    transformers,
)
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.adapters.models import runs_user_code
from evalcache.adapters.progress import Advance, one_bar
from evalcache.errors import IdentityError
from evalcache.hooks.run import Run
from evalcache.identity.mapped import OVERWRITTEN
from evalcache.keys import ModelIdentity, make_entries
from evalcache.terminal import plural

# The `id` of each doc that a backend is answering now. It tells a backend's calls to itself from
# new requests, even in a worker thread.
docs_in_progress: set[int] = set()
# The arguments that tell `one_bar` which of lighteval's modules to quieten.
NOISY_MODULES = ("lighteval", "lighteval.data")


class Call:
    """One call of a request method, such as `greedy_until`, on a list of docs.

    Making it looks the docs up. `run` or `run_async` then computes the misses, and returns all the
    responses. `options` holds the method's other `args` and `kwargs`. With the purpose "peek", the
    lookup only finds out what is stored.
    """

    def __init__(
        self,
        model: Any,
        method: str,
        docs: Sequence[Any],
        options: dict[str, Any],
        run: Run,
        identity: ModelIdentity,
        ranks: Ranks,
        *,
        purpose: Literal["answer", "peek"] = "answer",
    ) -> None:
        self.method = method
        self.docs = docs
        # Set if the call shares a progress bar with others.
        self.advance: Advance | None = None
        self._model = model
        self._options = options
        self._backend = backends.backend_of(type(model))
        self._batch_sizes: dict[int, int] = {}
        self._limits = self._prompt_limits()
        custom = runs_user_code(identity, is_built_in=backends.is_built_in(type(model)))
        # A built-in API backend is asked for one doc at a time, to store each reply at once.
        self._asks_singly = self._backend.is_remote and not custom and ranks is ALONE
        self._is_sampled = [False] * len(docs)
        if method == "greedy_until":
            has_temperature = backends.is_sampled(backends.config_of(model))
            self._is_sampled = [has_temperature or doc.num_samples > 1 for doc in docs]

        extras = self._extras(run, ranks, custom=custom)
        asked = requests.to_requests(docs, method, extras, custom=custom)
        rules = Rules(
            method,
            functools.partial(
                responses.is_failure, empty_is_failure=self._backend.empty_is_failure
            ),
            self._is_deterministic,
            responses.compared_fields,
            self._is_sampled.__getitem__,
            responses.of_other_model,
        )
        places = (doc.id or index for index, doc in enumerate(docs))
        entries = functools.partial(make_entries, identity.id, asked, Counter(), places)
        linked = {index for index, doc in enumerate(docs) if requests.has_links(doc)}
        self.plan = Plan(run, identity, entries, rules, ranks=ranks, linked=linked, purpose=purpose)

    def _prompt_limits(self) -> list[transformers.PromptLimit] | None:
        """Return where each doc's prompt is cut, if this is a generation with transformers."""
        if self._backend is not backends.TRANSFORMERS or self.method != "greedy_until":
            return None
        model = State.of(self._model).weightless or self._model
        with State.of(model).working():
            return transformers.prompt_limits(model, self.docs)

    def _extras(self, run: Run, ranks: Ranks, *, custom: bool) -> list[dict[str, Any]]:
        """Return what shapes each doc's response beside the doc: options, a cut, and seeds."""
        extras = [self._options] * len(self.docs)
        cuts = {index: limit for index, limit in enumerate(self._limits or ()) if limit.cuts}
        for index, limit in cuts.items():
            extras[index] = {**self._options, "prompt_cut_to": limit.tokens}
        if cuts and ranks.is_leader:
            run.warn(
                f"lighteval cuts the start off {plural(len(cuts), 'prompt')}, "
                "with or without a cache.",
            )
        if any(self._is_sampled) and (seeded := self._seeds(ranks, runs_user_code=custom)):
            for index, is_sampled in enumerate(self._is_sampled):
                if is_sampled:
                    extras[index] = extras[index] | {"random_seeds": seeded}
        return extras

    def _is_deterministic(self, index: int) -> bool:
        if self.method != "greedy_until":
            return True
        # With no generation size, how far an answer may run depends on its batch.
        is_open_ended = self._limits is not None and self.docs[index].generation_size is None
        return not (self._is_sampled[index] or is_open_ended)

    def _seeds(self, ranks: Ranks, *, runs_user_code: bool) -> Any:
        """Return the script's seeds. If the ranks have different ones, all of them count."""
        of_torch = runs_user_code or self._backend.runs_on_torch
        used = ranks.each(lambda: seeds.in_use(of_torch=of_torch, of_others=runs_user_code))
        return used[0] if all(each == used[0] for each in used) else used

    def cut_prompts_at(self, tokens: int) -> None:
        """Cut every prompt to this many tokens, to repeat a call that stock lighteval made.

        The keys do not change with it, so use it only with the cache off.
        """
        if self._limits:
            self._limits = [transformers.PromptLimit(tokens, True, None)] * len(self.docs)

    def run(self) -> list[Any]:
        """Compute and store the misses, chunk by chunk. Return a response for each doc."""
        with self._progress() as advance:
            for chunk in self.chunks:
                if self._asks_singly and chunk[0] not in self.plan.rechecks:
                    self._ask_singly(chunk)
                else:
                    with self._backend_ready(chunk) as docs, self._marking_failures(self._model):
                        reply = self._ask(self._model, docs)
                    self._commit(chunk, reply)
                advance(len(chunk))
        return self.plan.results(responses.to_response)

    async def run_async(self) -> list[Any]:
        """Do as `run` does, for a backend whose request methods are coroutines."""
        with self._progress() as advance:
            for chunk in self.chunks:
                with self._backend_ready(chunk) as docs, self._marking_failures(self._model):
                    reply = self._ask(self._model, docs)
                    if inspect.isawaitable(reply):
                        reply = await reply
                self._commit(chunk, reply)
                advance(len(chunk))
        return self.plan.results(responses.to_response)

    @functools.cached_property
    def chunks(self) -> list[list[int]]:
        """The indices of the docs that must be computed, in chunks."""
        size = backends.chunk_size(self._backend, backends.config_of(self._model))
        return make_chunks(
            self.plan, size, self._group, lambda i: requests.length(self.docs[i], self.method)
        )

    @property
    def backend_calls(self) -> int:
        """How many times the backend will be called."""
        return len(self.plan.pending) if self._asks_singly else len(self.chunks)

    def _progress(self) -> contextlib.AbstractContextManager[Advance]:
        if self.advance:
            return contextlib.nullcontext(self.advance)
        return one_bar([self.plan], self.backend_calls, type(self._model), *NOISY_MODULES)

    def _ask(self, model: Any, docs: list[Any]) -> Any:
        method = getattr(model, self.method)
        return method(docs, *self._options.get("args", ()), **self._options.get("kwargs", {}))

    def _marking_failures(self, model: Any) -> contextlib.AbstractContextManager[None]:
        accepts = functools.partial(served.accepts, self.plan.run, self.plan.model)
        return api.marking_failures(model, accepts, self.plan.meter)

    def _ask_singly(self, chunk: list[int]) -> None:
        """Send each doc of a chunk in a call of its own, from a pool of threads."""

        def answer(index: int, doc: Any) -> None:
            self.plan.meter.require_budget()
            client = api.copy_for_thread(self._model)
            with self._marking_failures(client):
                [value] = responses.to_values(self._ask(client, [doc]))
            self.plan.commit_one(index, value)

        workers = backends.concurrency(backends.config_of(self._model))
        with self._backend_ready(chunk) as docs:
            pool = ThreadPoolExecutor(workers)
            try:
                jobs = zip(chunk, docs, strict=True)
                futures = [pool.submit(copy_context().run, answer, *job) for job in jobs]
                for done in as_completed(futures):
                    done.result()
            finally:  # The calls under way are paid for, so they may end. No new one starts.
                pool.shutdown(cancel_futures=True)

    def _commit(self, chunk: list[int], reply: Any) -> None:
        """Store a chunk's reply, unless the weights were overwritten while it was computed."""

        def values() -> list[dict[str, Any]]:
            if introspection.was_overwritten(self._model) and not self.plan.run.off:
                State.of(self._model).untouched = False
                raise IdentityError(OVERWRITTEN)
            return responses.to_values(reply)

        self.plan.commit(chunk, values)

    def _group(self, index: int) -> Hashable:
        """Return a value that is equal for docs that may share a call to the backend."""
        if self.method != "greedy_until":
            return None
        crowded = self._limits[index].crowded_length if self._limits else None
        return requests.generation_settings(self.docs[index]), crowded

    @contextlib.contextmanager
    def _backend_ready(self, chunk: list[int]) -> Iterator[list[Any]]:
        """Set the backend up for one chunk, and yield copies of the docs to send to it."""
        model = self._model
        docs = [requests.for_backend(self.docs[index]) for index in chunk]
        with State.of(model).working(), contextlib.ExitStack() as stack:
            ids = set(map(id, docs))
            docs_in_progress.update(ids)
            stack.callback(docs_in_progress.difference_update, ids)
            stack.enter_context(api.without_litellm_cache())
            if self._backend is backends.TRANSFORMERS:
                limit = self._limits[chunk[0]] if self._limits else None
                stack.enter_context(
                    transformers.reusing_batch_sizes(model, self._batch_sizes, limit)
                )
                if limit:
                    stack.enter_context(transformers.cutting_prompts_at(model, limit))
            if self._backend.name == "sglang":
                # It would keep the temperature of 0 that it sets for log-likelihoods.
                stack.enter_context(replaced(model, "sampling_params", dict(model.sampling_params)))
            entry = self.plan.entries[chunk[0]]
            is_sampled = any(self._is_sampled[index] for index in chunk)
            if is_sampled and (entry.draw or self.plan.needs_new_seeds):
                if self._backend.name == "vllm":
                    stack.enter_context(seeding_vllm(model, raw_attributes(model), entry.key))
                elif not self._backend.is_remote:
                    stack.enter_context(fresh_stream(entry.key))
            yield stack.enter_context(self.plan.calling_model(docs))
