"""Answers the requests of an lm-eval evaluation: hits from the cache, and misses from the model."""

import contextlib
import copy
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from evalcache.adapters.client import served
from evalcache.adapters.client.chunks import make_chunks
from evalcache.adapters.client.plan import Plan, Rules
from evalcache.adapters.client.randomness import fresh_stream
from evalcache.adapters.client.ranks import ALONE, GatheringRanks, Ranks, TorchRanks, world_size
from evalcache.adapters.client.shards import Shards
from evalcache.adapters.engines import seeding_vllm
from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import api, backends, metering, requests, transformers
from evalcache.adapters.lm_eval.identity import with_server
from evalcache.adapters.lm_eval.requests import METHODS, InstanceInSplit
from evalcache.adapters.lm_eval.state import State
from evalcache.adapters.models import runs_user_code
from evalcache.adapters.progress import one_bar
from evalcache.canonical import encode_key
from evalcache.errors import AttachError, IdentityError
from evalcache.hooks.run import Run
from evalcache.hooks.stopping import end_of_dry_run
from evalcache.identity.mapped import OVERWRITTEN
from evalcache.keys import ModelIdentity, make_entries

# The seeds that simple_evaluate has given to `random`, NumPy and torch.
random_seeds: ContextVar[list[int | None] | None] = ContextVar("evalcache_seeds", default=None)


class _Chunk(NamedTuple):
    """One chunk of misses, as indices into a plan and its instances, cut into backend calls."""

    plan: Plan
    instances: list[Any]
    calls: list[list[int]]


class CachedLM:
    """A proxy that takes the model's place in lm-eval's `evaluate`.

    The first call of a request method answers the requests of all tasks and methods, so that any
    trouble shows before inference. Later calls return those answers. Other attributes are the
    model's.
    """

    def __init__(self, lm: Any, model: ModelIdentity, tasks: Sequence[Any], run: Run) -> None:
        self._lm = lm
        self._evaluate = functools.cache(
            lambda: Evaluation(lm, model, run, Counter()).answer_tasks(tasks)
        )

    def __getattr__(self, name: str) -> Any:
        return self._respond if name in METHODS else getattr(self._lm, name)

    def _respond(self, instances: Sequence[Any]) -> list[Any]:
        answers = self._evaluate()
        if not answers.keys() >= set(map(id, instances)):
            raise AttachError("lm-eval made a request that belongs to none of its tasks.")
        # To even out its ranks, lm-eval asks for the last instance again and again.
        return [next(answers[id(instance)]) for instance in instances]


class Evaluation:
    """Answers a set of requests to one model, from the cache where it can.

    `drawn` counts the identical requests that were asked before these, so that a repeat gets a new
    sample.
    """

    def __init__(self, lm: Any, model: ModelIdentity, run: Run, drawn: Counter[bytes]) -> None:
        self._lm, self._identity, self._run, self._drawn = lm, model, run, drawn
        self._state = State.of(lm)
        self._runs_user_code = runs_user_code(model, is_built_in=backends.is_built_in(type(lm)))
        self._ranks = _ranks_of(lm)
        self._shards = Shards(self._ranks, lm.rank)

    def answer_tasks(self, tasks: Sequence[Any]) -> dict[int, Iterator[Any]]:
        """Return, by the `id` of each instance, an endless iterator over its responses."""
        by_method = self._gather(tasks)
        responses = defaultdict(list)
        for asked, results in zip(by_method, self._answer(by_method), strict=True):
            for each, response in zip(asked, results, strict=True):
                responses[id(each.instance)].append(response)
        return {key: itertools.cycle(values) for key, values in responses.items()}

    def answer_call(self, instances: Sequence[Any]) -> list[Any]:
        """Return the responses to one direct call of a request method."""
        return self._answer([[InstanceInSplit(instance, "") for instance in instances]])[0]

    def _answer(self, by_method: list[list[InstanceInSplit]]) -> list[list[Any]]:
        settings = (requests.generation_settings(each.instance) for m in by_method for each in m)
        model = self._ranks.agree_on_model(
            lambda: with_server(self._lm, self._identity, settings, self._run)
        )
        plans = [self._plan(model, asked) for asked in by_method]
        if self._run.dry_run:
            raise end_of_dry_run(self._run)
        if any(plan.pending for plan in plans):
            self._compute(plans, by_method)
        return [plan.results(requests.to_response) for plan in plans]

    def _gather(self, tasks: Sequence[Any]) -> list[list[InstanceInSplit]]:
        """Return the requests of all ranks, as one list for each method.

        Their order does not depend on the number of ranks.
        """
        local = []
        for number, task in enumerate(tasks):
            split = requests.split_of(task)
            for instance in task.instances:
                position = number, instance.doc_id or 0
                local.append((position, InstanceInSplit(instance, split)))
        pool = self._shards.pool(local, lambda pair: (pair[0], self._portable(pair[1])))
        everyone = [asked for _, asked in sorted(pool, key=lambda pair: pair[0])]
        by_method = defaultdict(list)
        # All first draws come first, so that more repeats leave each row its earlier answers.
        for repeat in range(max((each.instance.repeats or 0 for each in everyone), default=0)):
            for each in everyone:
                if repeat < each.instance.repeats:
                    by_method[each.instance.request_type].append(each)
        return list(by_method.values())

    def _portable(self, asked: InstanceInSplit) -> InstanceInSplit:
        """Copy a request to send to other ranks. Only the user's code could read its doc."""
        instance = copy.copy(asked.instance)
        instance.doc = instance.doc if self._runs_user_code else {}
        return InstanceInSplit(instance, asked.split)

    def _may_be_random(self, instance: Any) -> bool:
        is_unknown = self._runs_user_code or backends.extends(type(self._lm), "DummyLM")
        return is_unknown or requests.is_sampled(instance)

    def _plan(self, model: ModelIdentity, asked: list[InstanceInSplit]) -> Plan:
        """Look up the requests of one method."""
        seeded = {"random_seeds": random_seeds.get()}
        stop_words: dict[str, dict[str, Any]] = {}

        def extras(instance: Any) -> dict[str, Any]:
            found = seeded if self._may_be_random(instance) else {}
            if instance.request_type != "generate_until" or self._run.off:
                return found
            settings = requests.generation_settings(instance)
            if (name := repr(settings)) not in stop_words:
                stop_words[name] = api.stop_words_sent(self._lm, settings)
            return found | stop_words[name]

        wanted = (
            requests.to_request(each, extras(each.instance), custom=self._runs_user_code)
            for each in asked
        )
        rules = Rules(
            kind=asked[0].instance.request_type,
            failed=requests.is_failure,
            is_deterministic=lambda index: not requests.is_sampled(asked[index].instance),
            is_sampled=lambda index: requests.is_sampled(asked[index].instance),
            of_other_model=requests.of_other_model,
        )
        places = (f"{each.instance.doc_id}.{each.instance.idx}" for each in asked)
        entries = functools.partial(make_entries, model.id, wanted, self._drawn, places)
        linked = {at for at, each in enumerate(asked) if requests.has_links(each.instance)}
        return Plan(self._run, model, entries, rules, ranks=self._ranks, linked=linked)

    def _compute(self, plans: list[Plan], by_method: list[list[InstanceInSplit]]) -> None:
        """Load the model if need be, and have it answer every pending request."""
        lm = self._lm
        if self._state.load:
            self._ranks.each(self._state.load)
        chunks = []
        for plan, asked in zip(plans, by_method, strict=True):
            instances = [each.instance for each in asked]
            for indices in self._chunks(plan, instances):
                parts = metering.split_for_budget(lm, self._run, indices)
                chunks.append(_Chunk(plan, instances, parts))
        with contextlib.ExitStack() as stack:
            calls = sum(len(chunk.calls) for chunk in chunks)
            advance = stack.enter_context(one_bar(plans, calls, type(lm), "lm_eval"))
            stack.enter_context(transformers.reusing_batch_sizes(lm, self._ranks))
            accepts = functools.partial(served.accepts, self._run, plans[0].model)
            stack.enter_context(api.marking_failures(lm, accepts))
            for chunk in chunks:
                for indices in chunk.calls:
                    self._send(chunk.plan, chunk.instances, indices)
                advance(sum(map(len, chunk.calls)))

    def _chunks(self, plan: Plan, instances: list[Any]) -> list[list[int]]:
        def group(index: int) -> Any:
            settings = requests.generation_settings(instances[index])
            has_bos = transformers.starts_with_bos(self._lm, instances[index])
            return encode_key(settings, "gen_kwargs"), has_bos, len(instances[index].args)

        size = backends.chunk_size(self._lm) * self._shards.count
        return make_chunks(plan, size, group, lambda index: requests.length(instances[index]))

    def _send(self, plan: Plan, instances: list[Any], chunk: list[int]) -> None:
        """Call the model with this rank's share of `chunk`, and store the answers."""
        lm, share = self._lm, self._shards.share(chunk)
        sent = [requests.for_backend(instances[index]) for index in share]
        is_stored_early = self._stores_each_reply(plan, chunk)

        def store_now(at: int, response: Any) -> None:
            if is_stored_early:
                plan.commit_one(share[at], self._values([response])[0])

        arrivals = api.Arrivals(sent, store_now)
        # All ranks start from one seed, and a resumed run from that of the run before it.
        would_repeat_samples = (
            plan.needs_new_seeds or plan.entries[0].draw > 0 or self._shards.count > 1
        )
        needs_seed = would_repeat_samples and any(map(self._may_be_random, sent))
        salt = self._shards.salted(plan.entries[share[0]].key)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(lm, "cache_hook", arrivals))
            stack.enter_context(metering.counting_replies(lm, plan.meter))
            if needs_seed:
                stack.enter_context(fresh_stream(salt))
            if needs_seed and backends.extends(type(lm), "VLLM"):
                stack.enter_context(seeding_vllm(lm, vars(lm), salt))
            with plan.calling_model(sent) as batch:
                reply = getattr(lm, sent[0].request_type)(batch)
        if is_stored_early and len(reply) == len(sent):
            rest = arrivals.unreported(reply)
            chunk, reply = [share[at] for at in rest], list(rest.values())
        if chunk:
            values = self._shards.join(
                chunk, lambda: self._values(api.mark_empty_replies(lm, reply))
            )
            if self._ranks.is_leader:
                metering.count_local(lm, plan.meter, [instances[index] for index in chunk], values)
            plan.commit(chunk, lambda: values)

    def _stores_each_reply(self, plan: Plan, chunk: list[int]) -> bool:
        """Return whether each answer can be stored as it arrives, before the call returns."""
        # Other backends report prompts that they have rewritten, or answers that they then edit.
        reports_exactly = not self._runs_user_code and backends.extends(
            type(self._lm), "TemplateAPI"
        )
        return reports_exactly and self._ranks is ALONE and chunk[0] not in plan.rechecks

    def _values(self, reply: Any) -> list[Any]:
        """Return a reply as plain data. Raises if the weights were overwritten meanwhile."""
        mapped, network = self._state.mapped_files, vars(self._lm).get("_model")
        if mapped and hasattr(network, "parameters") and mapped.were_overwritten(lambda: [network]):
            raise IdentityError(OVERWRITTEN)
        return requests.to_values(reply)


def _ranks_of(lm: Any) -> Ranks:
    """Return the processes that must call this model in step.

    Processes that each run an evaluation of their own do not count.
    """
    network = vars(lm).get("_model")
    is_split = backends.extends(type(lm), "MegatronLMEval", "NeMoLM") or _is_sharded(network)
    if world_size() > 1 and (is_split or lm.world_size == world_size()):
        return TorchRanks()
    if lm.world_size <= 1:
        return ALONE
    if not hasattr(lm, "gather_object"):
        raise AttachError(
            "Ranks that torch.distributed does not know need lm-eval 0.4.12 or later."
        )
    return GatheringRanks(lm.rank, lm.world_size, lm.gather_object)


def _is_sharded(network: Any) -> bool:
    """Return whether a torch module's parameters are spread over ranks, as DTensors or by FSDP."""
    return hasattr(network, "parameters") and any(
        hasattr(tensor, "device_mesh") or hasattr(tensor, "_is_flat_param")
        for tensor in network.parameters()
    )
