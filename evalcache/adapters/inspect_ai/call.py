"""One call of a model, over all its retries.

The cache stands where the provider does, so Inspect logs a hit's token usage and holds it against
the sample's limits just as it did the first time.
"""

import dataclasses
import functools
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from evalcache.adapters.client.randomness import reseed
from evalcache.adapters.client.served import with_server_evidence
from evalcache.adapters.client.single import SingleLookup
from evalcache.adapters.endings import UNNAMED_MODEL
from evalcache.adapters.engines import seed_from
from evalcache.adapters.inspect_ai import identity, requests, scopes
from evalcache.adapters.inspect_ai.draws import ASKER, Asker
from evalcache.adapters.inspect_ai.scopes import Provider
from evalcache.adapters.inspect_ai.time_limits import Clock
from evalcache.adapters.models import let_pass_through, runs_user_code
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS
from evalcache.errors import ReplayMissError
from evalcache.hooks.computing import computing
from evalcache.hooks.messages import Failure, HasResponses, LookUp
from evalcache.hooks.raised import Raised
from evalcache.hooks.run import Run
from evalcache.identity import served
from evalcache.identity.values import changes
from evalcache.ignoring import IgnoreRules
from evalcache.keys import ModelIdentity, as_sample, make_entry

# The last request in this branch of a sample's work.
_branch: ContextVar[str] = ContextVar("evalcache_branch", default="")
# Stored in place of an output that a provider got from other models. They are cached themselves,
# each under its own key and with its own token usage.
_DELEGATED = {"delegated": True}
# Stored beside an output: how long its call took with all its retries, as a time limit counts it.
_WHOLE_SECONDS = "whole_seconds"
# Stored in place of an output: after how many seconds a time limit cut the call short.
_OUT_OF_TIME = "out_of_time"
# How far two runs of one sample may drift apart, and how long a replay waits to be cancelled.
_JITTER_SECONDS, _CANCELLED_WITHIN_SECONDS = 0.5, 60


class RecordedError(Exception):
    """Carries a replayed error past Inspect's retries, which the recorded run has used up."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.text)
        self.raised = raised


class _Ticket(NamedTuple):
    """A request that has been looked up, with the sample that asked it."""

    request: SingleLookup
    # The key of its first draw.
    first: bytes
    asker: Asker
    # Frees its draw for whoever asks the same next.
    give_back: Callable[[], None]


class Call:
    """One `Model._generate`. Each of Inspect's tries at the provider is an `attempt`."""

    def __init__(self, model: Any, run: Run, policy: Any, has_sidecar: bool) -> None:
        self.model = model
        self.was_hit = False
        self.delegates = False
        # How long the provider took for the answer, now or in the run that stored it.
        self.seconds: float | None = None
        # What the last attempt returned, if that is no answer.
        self.failed_output: dict[str, Any] | None = None
        self._clock = Clock()
        # How often the provider has been tried, and how many stored timeouts have been passed over.
        self._attempts = self._timeouts = 0
        self._branch = _branch.get()
        self._run = run
        self._policy = policy
        self._has_sidecar = has_sidecar
        self._evaluation, self._sample = scopes.locate(run)
        # A miss that has no answer yet.
        self._open: _Ticket | None = None

    async def attempt(self, send: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        """Return the provider's output, from the cache or by `send`."""
        if self._evaluation.error:
            raise self._evaluation.error
        provider = await self._provider()
        if provider.identity and provider.identity.why_uncached:
            let_pass_through(self._run, provider.identity)
            return await send()
        self._attempts += 1
        ticket = await self._look_up(provider, arguments)
        while ticket.request.stored and _OUT_OF_TIME in ticket.request.stored:
            await self._run_out_again(ticket)
            ticket = await self._look_up(provider, arguments)
        request = ticket.request
        if request.recorded_failure:
            self._forget(ticket)
            return await self._fail_again(request.recorded_failure)
        if request.stored is not None:
            return await self._serve_hit(ticket, send)
        if self._run.dry_run:
            raise scopes.not_stored(self._run)
        await self._reseed_if_resumed(provider, request, arguments)
        return await self._compute(provider, ticket, send)

    def end(self, failure: dict[str, Any] | None, kind: Failure) -> None:
        """Close a miss that got no answer, so that whoever asks next gets its draw."""
        if ticket := self._open:
            ticket.request.fail(failure, kind)
            self._forget(ticket)

    async def end_cancelled(self) -> None:
        """Close a miss that was cancelled. If the model took too long, that is its answer.

        Else each rerun would ask the slow calls again and keep the quick ones. After a failed
        attempt, the service has taken the time, and not the model.
        """
        if (ticket := self._open) and self._attempts == 1 and self._clock.remaining <= 0:
            answer = {_OUT_OF_TIME: self._clock.elapsed, ASKER: ticket.asker._asdict()}
            await _shielded(ticket.request.answer, answer, UNNAMED_MODEL)
            self._open = None
        self.end({"cancelled": True}, Failure.UNCOUNTED)

    async def _run_out_again(self, ticket: _Ticket) -> None:
        """Replay a stored timeout.

        If the sample has more time now, count the timeout instead, so that the next lookup has
        another key and can get a real answer.
        """
        self._sample.answered.append(ticket.give_back)
        seconds = ticket.request.stored[_OUT_OF_TIME] - self._clock.elapsed
        if self._clock.remaining <= seconds + _JITTER_SECONDS:
            self._run.warn(
                "A call that met its time limit in an earlier run has met it again, unasked. If "
                "the server was only stalled then, remove the task's answers with: evalcache rm"
            )
            await self._clock.run_out()
        self._timeouts += 1

    def _forget(self, ticket: _Ticket) -> None:
        """Undo a request that has failed. The owner has freed its draw, if it counts that one."""
        self._open, self._sample.had_failure = None, True
        self._sample.asked[ticket.first, self._branch] -= 1
        _branch.set(self._branch)
        if not ticket.request.entry.is_counted:
            ticket.give_back()

    async def _fail_again(self, failure: dict[str, Any]) -> Any:
        import anyio

        if "output" in failure:
            return requests.to_output(failure["output"])
        if "error" in failure:
            raise RecordedError(Raised(*failure["error"]))
        await self._clock.run_out()
        await anyio.sleep(_CANCELLED_WITHIN_SECONDS)
        raise ReplayMissError("The recorded run cancelled a call that this replay waits for.")

    async def _serve_hit(self, ticket: _Ticket, send: Callable[[], Awaitable[Any]]) -> Any:
        from inspect_ai.util._concurrency import _request_was_cache_hit

        request, stored = ticket.request, ticket.request.stored
        self._sample.answered.append(ticket.give_back)
        stored.pop(ASKER, None)
        whole_seconds = stored.pop(_WHOLE_SECONDS, 0)
        if stored == _DELEGATED:
            return await send()
        if request.is_recheck:
            try:
                fresh = (await self._send(send, request))[1]
            except Exception:
                fresh = None
            request.compare(fresh, requests.compared_fields)
        await self._clock.take(whole_seconds)
        # Inspect would else take the quick answer as room for more connections.
        _request_was_cache_hit.set(True)
        self.was_hit, self.seconds = True, stored.get("time")
        return requests.to_output(stored)

    async def _compute(
        self, provider: Provider, ticket: _Ticket, send: Callable[[], Awaitable[Any]]
    ) -> Any:
        sent_at = self._clock.elapsed
        result, value = await self._send(send, ticket.request)
        if not identity.has_its_own_arguments(provider.api):
            self._run.warn(
                f"Not caching {self.model}: it shares a server that was started with other "
                "arguments than its own."
            )
            self._open = None
        elif value is None:
            output = requests.failed_output(result)
            self.failed_output = output and {"output": output}
        else:
            self.seconds = requests.seconds_of(result) or self._clock.elapsed - sent_at
            timed = value | {"time": self.seconds, _WHOLE_SECONDS: self._clock.elapsed}
            answer = (_DELEGATED if self.delegates else timed) | {ASKER: ticket.asker._asdict()}
            await _shielded(ticket.request.answer, answer, requests.named_snapshot(result) or "")
            self._open = None
            self._sample.answered.append(ticket.give_back)
        return result

    async def _reseed_if_resumed(
        self, provider: Provider, request: SingleLookup, arguments: dict[str, Any]
    ) -> None:
        is_local = request.model.execution.get("hardware")
        config, is_vllm = arguments["config"], identity.is_vllm(provider.api, request.model)
        is_resumed = (is_local or is_vllm) and await self._needs_new_seed(request)
        if is_local and is_resumed and not provider.has_answered:
            reseed(request.entry.key)
        provider.has_answered = True
        if is_vllm and is_resumed and config.seed is None and config.temperature != 0:
            arguments["config"] = config.model_copy(update={"seed": seed_from(request.entry.key)})

    async def _needs_new_seed(self, request: SingleLookup) -> bool:
        """Return whether a seeded model would repeat samples that it has given before."""
        question = HasResponses(request.model, request.entry.task)
        return self._run.is_later_repeat or await _in_thread(self._run.ask, question)

    async def _send(
        self, send: Callable[[], Awaitable[Any]], request: SingleLookup
    ) -> tuple[Any, dict[str, Any] | None]:
        with computing(processes=False):
            result = await send()
        value = requests.to_value(result)
        if not self.delegates:  # The models that it has asked are counted by themselves.
            count = functools.partial(request.count_spent, was_billed=value is not None)
            await _shielded(count, requests.tokens_of(result))
        return result, value

    async def _small_call(self) -> str | None:
        """Ask the provider for a few tokens, and return the model that its reply names."""
        from inspect_ai.model import ChatMessageUser, GenerateConfig

        own = self.model.config
        config = GenerateConfig(max_tokens=SMALL_TOKENS, extra_headers=own.extra_headers)
        asked = [ChatMessageUser(content=SMALL_PROMPT)]
        try:
            with computing(processes=False):
                result = await self.model.api.generate(asked, [], "none", config)
        except Exception:  # If it matters, the run's own calls will raise it too.
            return None
        snapshot = requests.named_snapshot(result)
        return None if snapshot == UNNAMED_MODEL else snapshot

    async def _answering_model(
        self, provider: Provider, arguments: dict[str, Any]
    ) -> ModelIdentity:
        """Return the identity that this call's answer is stored under."""
        import anyio

        model, run = provider.identity, self._run
        assert model
        if self._has_sidecar:
            return identity.through_sidecar(model)
        if server := identity.server_of(self.model, model, arguments["config"]):
            small_call = functools.partial(anyio.from_thread.run, self._small_call)
            options = {"is_named": "config.declared" in model.keyed, "max_age": served.LOOK_SECONDS}
            async with provider.lock:
                model = await _in_thread(
                    with_server_evidence, run, model, server, small_call, **options
                )
        return served.with_links(run, model) if requests.has_links(arguments) else model

    async def _provider(self) -> Provider:
        import anyio

        api = self.model.api
        provider = self._evaluation.models.setdefault(id(api), Provider(api, anyio.Lock()))
        async with provider.lock:
            outline = identity.outline(api, self._run)
            if provider.identity is None or changes(provider.outline, outline):
                provider.outline = outline
                provider.identity = await _in_thread(identity.identify, self.model, self._run)
        return provider

    async def _look_up(self, provider: Provider, arguments: dict[str, Any]) -> _Ticket:
        sample, draws = self._sample, self._evaluation.draws
        model = await self._answering_model(provider, arguments)
        custom = runs_user_code(model, is_built_in=not identity.is_custom(provider.api))
        rules = IgnoreRules(self._run.ignore_text, self._run.ignore_field)
        request = requests.to_request(arguments, sample, self._policy, rules, custom=custom)
        if served.lacks_evidence(model) and (number := draws.evaluation(self._run, model, request)):
            request = dataclasses.replace(request, params={**request.params, "evaluation": number})
        if self._timeouts:
            request = dataclasses.replace(
                request, params={**request.params, "timeouts": self._timeouts}
            )
        first = make_entry(model.id, request, 0, f"{sample.id}.{len(sample.answered)}")
        if not requests.is_deterministic(arguments["config"]):
            first = as_sample(model.id, first, self._run.repeat)
        if self._open and self._open.first == first.key:
            return self._open
        # If a miss is still open, a hook has edited the request since the last attempt.
        self.end(None, Failure.RETRYABLE)
        if self._run.replay and self._clock.remaining < _JITTER_SECONDS:
            # The recorded run may have met its limit a moment earlier, and never asked this.
            peek = LookUp(model, [first], "peek", numbering="none")
            if not any((await _in_thread(self._run.ask, peek)).payloads):
                await self._clock.run_out()
        repeat = sample.asked[first.key, self._branch]
        asker = Asker(sample.id, sample.content, repeat, self._branch)
        sample.asked[first.key, self._branch] += 1
        _branch.set(first.key.hex()[:16])

        def ask() -> _Ticket:
            self._run.note_versions()
            entry = draws.take(self._run, model, first, asker, sample.task.holds)
            single = SingleLookup(self._run, model, entry, numbering="none")
            ticket = _Ticket(single, first.key, asker, lambda: draws.give_back(first.key, single))
            # This is set here, as the sample may be cancelled before the thread's result is taken.
            is_miss = single.stored is None and not single.recorded_failure
            self._open = ticket if is_miss else None
            return ticket

        ticket: _Ticket = await _in_thread(ask)
        return ticket


async def _in_thread(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import anyio

    return await anyio.to_thread.run_sync(functools.partial(work, *args, **kwargs))


async def _shielded(work: Callable[..., Any], *args: Any) -> Any:
    """Run in a thread even if the sample is cancelled, so that a paid answer is not lost."""
    import anyio

    with anyio.CancelScope(shield=True):
        return await _in_thread(work, *args)
