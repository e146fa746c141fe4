"""One call of a request method: its lookup, and the backend calls that fill its misses."""

import contextlib
import functools
import inspect
import itertools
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
from evalcache.adapters.lighteval import api, backends, live, requests, seeds, transformers
from evalcache.adapters.lighteval.state import State, own
from evalcache.adapters.models import runs_own_code
from evalcache.adapters.quiet import Advance, one_bar
from evalcache.errors import IdentityError
from evalcache.hooks.run import Run
from evalcache.identity.mapped import OVERWRITTEN
from evalcache.keys import ModelIdentity, make_entries
from evalcache.terminal import plural

# The ids of the docs that backends are working on.
at_backends: set[int] = set()
LOUD_MODULES = ("lighteval", "lighteval.data")


class Call:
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
        self._limits = None
        if self._backend is backends.TRANSFORMERS and method == "greedy_until":
            prompter = State.of(model).weightless or model
            with State.of(prompter).working():
                self._limits = transformers.prompt_limits(prompter, docs)

        extras = [options] * len(docs)
        if cut := {i: limit for i, limit in enumerate(self._limits or ()) if limit.cuts}:
            for index, limit in cut.items():
                extras[index] = {**options, "prompt_cut_to": limit.tokens}
            if ranks.is_leader:
                run.warn(
                    f"lighteval cuts the start off {plural(len(cut), 'prompt')}, "
                    "with or without a cache.",
                )
        custom = runs_own_code(identity, is_built_in=backends.is_built_in(type(model)))
        # A built-in API backend is asked for one doc at a time, to store each reply at once.
        self._asks_singly = self._backend.is_remote and not custom and ranks is ALONE
        samples = method == "greedy_until" and backends.is_sampled(backends.config_of(model))
        self._is_sampled = [
            samples or (method == "greedy_until" and doc.num_samples > 1) for doc in docs
        ]
        if any(self._is_sampled) and (seeded := self._seeds(ranks, runs_own_code=custom)):
            for index in itertools.compress(range(len(docs)), self._is_sampled):
                extras[index] = extras[index] | {"random_seeds": seeded}
        asked = requests.to_requests(docs, method, extras, custom=custom)

        def is_deterministic(index: int) -> bool:
            if method != "greedy_until":
                return True
            # With no size, how far an answer may run depends on its batch.
            is_open_ended = self._limits is not None and docs[index].generation_size is None
            return not (self._is_sampled[index] or is_open_ended)

        rules = Rules(
            method,
            functools.partial(requests.is_failure, empty_is_failure=self._backend.empty_is_failure),
            is_deterministic,
            lambda value: {name: value[name] for name in ("text", "logprobs") if value[name]},
            self._is_sampled.__getitem__,
            requests.of_other_model,
        )
        places = (doc.id or index for index, doc in enumerate(docs))
        entries = functools.partial(make_entries, identity.id, asked, Counter(), places)
        linked = {index for index, doc in enumerate(docs) if requests.has_links(doc)}
        self.plan = Plan(run, identity, entries, rules, ranks=ranks, linked=linked, purpose=purpose)

    def _seeds(self, ranks: Ranks, *, runs_own_code: bool) -> Any:
        """Return the script's seeds. If the ranks have different ones, all of them count."""
        of_torch = runs_own_code or self._backend.runs_on_torch
        used = ranks.each(lambda: seeds.in_use(of_torch=of_torch, of_others=runs_own_code))
        return used[0] if all(each == used[0] for each in used) else used

    def cut_prompts_at(self, tokens: int) -> None:
        """To repeat an old call. The keys stay as they are, so this is for uncached calls only."""
        if self._limits:
            self._limits = [transformers.PromptLimit(tokens, True, None)] * len(self.docs)

    def run(self) -> list[Any]:
        with self._progress() as advance:
            for chunk in self.chunks:
                if self._asks_singly and chunk[0] not in self.plan.rechecks:
                    self._ask_singly(chunk)
                else:
                    with self._backend_ready(chunk) as docs, self._marking_failures(self._model):
                        reply = self._ask(self._model, docs)
                    self._commit(chunk, reply)
                advance(len(chunk))
        return self.plan.results(requests.response_builder())

    async def run_async(self) -> list[Any]:
        with self._progress() as advance:
            for chunk in self.chunks:
                with self._backend_ready(chunk) as docs, self._marking_failures(self._model):
                    reply = self._ask(self._model, docs)
                    if inspect.isawaitable(reply):
                        reply = await reply
                self._commit(chunk, reply)
                advance(len(chunk))
        return self.plan.results(requests.response_builder())

    @functools.cached_property
    def chunks(self) -> list[list[int]]:
        size = backends.chunk_size(self._backend, backends.config_of(self._model))
        return make_chunks(
            self.plan, size, self._group, lambda i: requests.length(self.docs[i], self.method)
        )

    @property
    def backend_calls(self) -> int:
        return len(self.plan.pending) if self._asks_singly else len(self.chunks)

    def _progress(self) -> contextlib.AbstractContextManager[Advance]:
        if self.advance:
            return contextlib.nullcontext(self.advance)
        return one_bar([self.plan], self.backend_calls, type(self._model), *LOUD_MODULES)

    def _ask(self, model: Any, docs: list[Any]) -> Any:
        method = getattr(model, self.method)
        return method(docs, *self._options.get("args", ()), **self._options.get("kwargs", {}))

    def _marking_failures(self, model: Any) -> contextlib.AbstractContextManager[None]:
        accepts = functools.partial(served.accepts, self.plan.run, self.plan.model)
        return api.marking_failures(model, accepts, self.plan.meter)

    def _ask_singly(self, chunk: list[int]) -> None:
        def answer(index: int, doc: Any) -> None:
            self.plan.meter.require_budget()
            with self._marking_failures(twin := api.twin_of(self._model)):
                [value] = requests.to_values(self._ask(twin, [doc]))
            self.plan.commit_one(index, value)

        workers = backends.concurrency(backends.config_of(self._model))
        with self._backend_ready(chunk) as docs:
            pool = ThreadPoolExecutor(workers)
            try:
                jobs = zip(chunk, docs, strict=True)
                for done in as_completed(
                    [pool.submit(copy_context().run, answer, *j) for j in jobs]
                ):
                    done.result()
            finally:  # The calls under way are paid for, so they may end. No new one starts.
                pool.shutdown(cancel_futures=True)

    def _commit(self, chunk: list[int], reply: Any) -> None:
        def values() -> list[dict[str, Any]]:
            if live.was_overwritten(self._model) and not self.plan.run.off:
                State.of(self._model).untouched = False
                raise IdentityError(OVERWRITTEN)
            return requests.to_values(reply)

        self.plan.commit(chunk, values)

    def _group(self, index: int) -> Hashable:
        if self.method != "greedy_until":
            return None
        crowded = self._limits[index].crowded_length if self._limits else None
        return requests.generation_settings(self.docs[index]), crowded

    @contextlib.contextmanager
    def _backend_ready(self, chunk: list[int]) -> Iterator[list[Any]]:
        """Yields the docs to send."""
        model = self._model
        docs = [requests.for_backend(self.docs[index]) for index in chunk]
        with State.of(model).working(), contextlib.ExitStack() as stack:
            at_backends.update(ids := set(map(id, docs)))
            stack.callback(at_backends.difference_update, ids)
            stack.enter_context(api.without_litellm_cache())
            if self._backend is backends.TRANSFORMERS:
                limit = self._limits[chunk[0]] if self._limits else None
                stack.enter_context(transformers.probing_once(model, self._batch_sizes, limit))
                if limit:
                    stack.enter_context(transformers.pinned(model, limit))
            if self._backend.name == "sglang":
                # It would keep the temperature of 0 that it sets for log-likelihoods.
                stack.enter_context(replaced(model, "sampling_params", dict(model.sampling_params)))
            entry = self.plan.entries[chunk[0]]
            is_sampled = any(self._is_sampled[index] for index in chunk)
            if is_sampled and (entry.draw or self.plan.needs_new_seeds):
                if self._backend.name == "vllm":
                    stack.enter_context(seeding_vllm(model, own(model), entry.key))
                elif not self._backend.is_remote:
                    stack.enter_context(fresh_stream(entry.key))
            yield stack.enter_context(self.plan.calling_model(docs))
