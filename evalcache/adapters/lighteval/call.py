"""One call of a request method: its lookup, and the backend calls that fill its misses."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from evalcache.adapters.engines import seeding_vllm
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lighteval import api, backends, live, requests, transformers
from evalcache.adapters.lighteval.state import State, own
from evalcache.adapters.models import runs_own_code
from evalcache.adapters.quiet import Advance, one_bar
from evalcache.engine import served
from evalcache.engine.allocation import gc_paused
from evalcache.engine.chunks import make_chunks
from evalcache.engine.plan import Plan, Rules
from evalcache.engine.randomness import fresh_stream
from evalcache.engine.ranks import Ranks
from evalcache.errors import IdentityError
from evalcache.identity.mapped import OVERWRITTEN
from evalcache.keys import ModelIdentity, make_entries
from evalcache.run.state import Run
from evalcache.run.terminal import plural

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
        drawn: Counter[bytes],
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
        asked = requests.to_requests(docs, method, extras, custom=custom)
        is_greedy = not backends.is_sampled(backends.config_of(model))

        def is_deterministic(index: int) -> bool:
            if method != "greedy_until":
                return True
            # With no size, how far an answer may run depends on its batch.
            is_open_ended = self._limits is not None and docs[index].generation_size is None
            return is_greedy and docs[index].num_samples == 1 and not is_open_ended

        rules = Rules(
            method,
            functools.partial(requests.is_failure, empty_is_failure=self._backend.empty_is_failure),
            is_deterministic,
            lambda value: {name: value[name] for name in ("text", "logprobs") if value[name]},
            lambda index: method == "greedy_until" and not is_greedy,
            requests.of_other_model,
        )
        places = (doc.id or index for index, doc in enumerate(docs))
        self.drawn = Counter(drawn)
        entries = functools.partial(make_entries, identity.id, asked, self.drawn, places)
        linked = {index for index, doc in enumerate(docs) if requests.has_links(doc)}
        self.plan = Plan(run, identity, entries, rules, ranks=ranks, linked=linked)

    def cut_prompts_at(self, tokens: int) -> None:
        """To repeat an old call. The keys stay as they are, so this is for uncached calls only."""
        if self._limits:
            self._limits = [transformers.PromptLimit(tokens, True, None)] * len(self.docs)

    def run(self) -> list[Any]:
        with self._progress() as advance:
            for chunk in self.chunks:
                with self._backend_ready(chunk) as docs:
                    reply = self._ask(docs)
                self._commit(chunk, reply)
                advance(len(chunk))
        return self.plan.results(requests.response_builder())

    async def run_async(self) -> list[Any]:
        with self._progress() as advance:
            for chunk in self.chunks:
                with self._backend_ready(chunk) as docs:
                    reply = self._ask(docs)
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

    def _progress(self) -> contextlib.AbstractContextManager[Advance]:
        if self.advance:
            return contextlib.nullcontext(self.advance)
        return one_bar([self.plan], len(self.chunks), type(self._model), *LOUD_MODULES)

    def _ask(self, docs: list[Any]) -> Any:
        method = getattr(self._model, self.method)
        return method(docs, *self._options.get("args", ()), **self._options.get("kwargs", {}))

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
        with gc_paused():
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
            is_resumed = entry.draw or len(self.plan.misses) < len(self.docs)
            if (
                is_resumed
                and self.method == "greedy_until"
                and backends.is_sampled(backends.config_of(model))
            ):
                if self._backend.runs_on_torch:
                    stack.enter_context(fresh_stream(entry.key))
                elif self._backend.name == "vllm":
                    stack.enter_context(seeding_vllm(model, own(model), entry.key))
            accepts = functools.partial(served.accepts, self.plan.run, self.plan.model)
            stack.enter_context(api.marking_failures(model, accepts))
            yield stack.enter_context(self.plan.lending(docs))
