"""Takes one lm-eval evaluation through the engine."""

import contextlib
import copy
import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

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
from evalcache.adapters.lm_eval.requests import METHODS, Asked
from evalcache.adapters.lm_eval.state import State
from evalcache.adapters.models import runs_own_code
from evalcache.adapters.quiet import one_bar
from evalcache.canonical import encode_key
from evalcache.errors import AttachError, IdentityError
from evalcache.hooks.run import Run
from evalcache.hooks.stopping import end_of_dry_run
from evalcache.identity.mapped import OVERWRITTEN
from evalcache.keys import ModelIdentity, make_entries

# What simple_evaluate has seeded the random streams with.
seeds: ContextVar[list[int | None] | None] = ContextVar("evalcache_seeds", default=None)


class CachedLM:
    """Stands for the model in `evaluate`. Its first request call does the work of them all."""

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
    """Answers a set of requests to one model, from the store where it can."""

    def __init__(self, lm: Any, model: ModelIdentity, run: Run, drawn: Counter[bytes]) -> None:
        """`drawn` counts the identical requests that were asked before these."""
        self._lm, self._described, self._run, self._drawn = lm, model, run, drawn
        self._state = State.of(lm)
        self._custom = runs_own_code(model, is_built_in=backends.is_built_in(type(lm)))
        self._ranks = _ranks_of(lm)
        self._shards = Shards(self._ranks, lm.rank)

    def answer_tasks(self, tasks: Sequence[Any]) -> dict[int, Iterator[Any]]:
        """Return the responses of each instance of the tasks, by its id."""
        by_method = self._gather(tasks)
        responses = defaultdict(list)
        for asked, results in zip(by_method, self._answer(by_method), strict=True):
            for each, response in zip(asked, results, strict=True):
                responses[id(each.instance)].append(response)
        return {key: itertools.cycle(values) for key, values in responses.items()}

    def answer_call(self, instances: Sequence[Any]) -> list[Any]:
        """Return the responses to one direct call of a request method."""
        return self._answer([[Asked(instance, "") for instance in instances]])[0]

    def _answer(self, by_method: list[list[Asked]]) -> list[list[Any]]:
        settings = (requests.generation_settings(each.instance) for m in by_method for each in m)
        model = self._ranks.agree_on_model(
            lambda: with_server(self._lm, self._described, settings, self._run)
        )
        plans = [self._plan(model, asked) for asked in by_method]
        if self._run.dry_run:
            raise end_of_dry_run(self._run)
        if any(plan.pending for plan in plans):
            self._compute(plans, by_method)
        return [plan.results(requests.to_response) for plan in plans]

    def _gather(self, tasks: Sequence[Any]) -> list[list[Asked]]:
        """Every rank's requests for each method, in an order that no number of ranks changes."""
        own = [
            ((number, instance.doc_id or 0), Asked(instance, split))
            for number, task in enumerate(tasks)
            for split in [requests.split_of(task)]
            for instance in task.instances
        ]
        pool = self._shards.pool(own, lambda pair: (pair[0], self._portable(pair[1])))
        everyone = [asked for _, asked in sorted(pool, key=lambda pair: pair[0])]
        by_method = defaultdict(list)
        # All first draws come first, so that more repeats leave each row its earlier answers.
        for repeat in range(max((each.instance.repeats or 0 for each in everyone), default=0)):
            for each in everyone:
                if repeat < each.instance.repeats:
                    by_method[each.instance.request_type].append(each)
        return list(by_method.values())

    def _portable(self, asked: Asked) -> Asked:
        instance = copy.copy(asked.instance)
        instance.doc = instance.doc if self._custom else {}
        return Asked(instance, asked.split)

    def _may_be_random(self, instance: Any) -> bool:
        is_unknown = self._custom or backends.extends(type(self._lm), "DummyLM")
        return is_unknown or requests.is_sampled(instance)

    def _plan(self, model: ModelIdentity, asked: list[Asked]) -> Plan:
        seeded = {"random_seeds": seeds.get()}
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
            requests.to_request(each, extras(each.instance), custom=self._custom) for each in asked
        )
        rules = Rules(
            asked[0].instance.request_type,
            requests.is_failure,
            lambda index: not requests.is_sampled(asked[index].instance),
            is_sampled=lambda index: requests.is_sampled(asked[index].instance),
            of_other_model=requests.of_other_model,
        )
        places = (f"{each.instance.doc_id}.{each.instance.idx}" for each in asked)
        entries = functools.partial(make_entries, model.id, wanted, self._drawn, places)
        linked = {at for at, each in enumerate(asked) if requests.has_links(each.instance)}
        return Plan(self._run, model, entries, rules, ranks=self._ranks, linked=linked)

    def _compute(self, plans: list[Plan], by_method: list[list[Asked]]) -> None:
        lm = self._lm
        if self._state.load:
            self._ranks.each(self._state.load)
        work = [
            (plan, instances, metering.in_waves(lm, self._run, chunk))
            for plan, asked in zip(plans, by_method, strict=True)
            for instances in [[each.instance for each in asked]]
            for chunk in self._chunks(plan, instances)
        ]
        with contextlib.ExitStack() as stack:
            calls = sum(len(waves) for _, _, waves in work)
            advance = stack.enter_context(one_bar(plans, calls, type(lm), "lm_eval"))
            stack.enter_context(transformers.probing_once(lm, self._ranks))
            accepts = functools.partial(served.accepts, self._run, plans[0].model)
            stack.enter_context(api.marking_failures(lm, accepts))
            for plan, instances, waves in work:
                for wave in waves:
                    self._send(plan, instances, wave)
                advance(sum(map(len, waves)))

    def _chunks(self, plan: Plan, instances: list[Any]) -> list[list[int]]:
        def group(index: int) -> Any:
            settings = requests.generation_settings(instances[index])
            has_bos = transformers.starts_with_bos(self._lm, instances[index])
            return encode_key(settings, "gen_kwargs"), has_bos, len(instances[index].args)

        size = backends.chunk_size(self._lm) * self._shards.count
        return make_chunks(plan, size, group, lambda index: requests.length(instances[index]))

    def _send(self, plan: Plan, instances: list[Any], chunk: list[int]) -> None:
        lm, share = self._lm, self._shards.share(chunk)
        sent = [requests.for_backend(instances[index]) for index in share]
        is_stored_early = self._stores_each_reply(plan, chunk)

        def store_now(at: int, response: Any) -> None:
            if is_stored_early:
                plan.commit_one(share[at], self._values([response])[0])

        arrivals = api.Arrivals(sent, store_now)
        # Ranks have the same seed, as does a run that resumes.
        is_replayed = plan.needs_new_seeds or plan.entries[0].draw > 0 or self._shards.count > 1
        needs_seed = is_replayed and any(map(self._may_be_random, sent))
        salt = self._shards.salted(plan.entries[share[0]].key)
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(lm, "cache_hook", arrivals))
            stack.enter_context(metering.counting_replies(lm, plan.meter))
            if needs_seed:
                stack.enter_context(fresh_stream(salt))
            if needs_seed and backends.extends(type(lm), "VLLM"):
                stack.enter_context(seeding_vllm(lm, vars(lm), salt))
            reply = getattr(lm, sent[0].request_type)(stack.enter_context(plan.calling_model(sent)))
        if is_stored_early and len(reply) == len(sent):
            rest = arrivals.unreported(reply)
            chunk, reply = [share[at] for at in rest], list(rest.values())
        if chunk:
            values = self._shards.join(chunk, lambda: self._values(api.marked(lm, reply)))
            if self._ranks.is_leader:
                metering.count_local(lm, plan.meter, [instances[index] for index in chunk], values)
            plan.commit(chunk, lambda: values)

    def _stores_each_reply(self, plan: Plan, chunk: list[int]) -> bool:
        # Other backends report prompts that they have rewritten, or answers that they then edit.
        is_faithful = not self._custom and backends.extends(type(self._lm), "TemplateAPI")
        return is_faithful and self._ranks is ALONE and chunk[0] not in plan.rechecks

    def _values(self, reply: Any) -> list[Any]:
        mapped, network = self._state.mapped_files, vars(self._lm).get("_model")
        if mapped and hasattr(network, "parameters") and mapped.were_overwritten(lambda: [network]):
            raise IdentityError(OVERWRITTEN)
        return requests.to_values(reply)


def _ranks_of(lm: Any) -> Ranks:
    """The processes that must call the model in step. Others may each run an evaluation."""
    network = vars(lm).get("_model")
    is_split = backends.extends(type(lm), "MegatronLMEval", "NeMoLM") or any(
        hasattr(tensor, "device_mesh") or hasattr(tensor, "_is_flat_param")
        for tensor in (network.parameters() if hasattr(network, "parameters") else ())
    )
    if world_size() > 1 and (is_split or lm.world_size == world_size()):
        return TorchRanks()
    if lm.world_size > 1 and not hasattr(lm, "gather_object"):
        raise AttachError(
            "Ranks that torch.distributed does not know need lm-eval 0.4.12 or later."
        )
    return GatheringRanks(lm.rank, lm.world_size, lm.gather_object) if lm.world_size > 1 else ALONE
