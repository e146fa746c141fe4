"""One call of a model, over all its retries.

The cache stands where the provider does, so Inspect logs a hit's token usage and holds it against
the sample's limits just as it did the first time.
"""

import dataclasses
import functools
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from evalcache.adapters.client.randomness import reseed
from evalcache.adapters.client.served import as_served
from evalcache.adapters.client.single import Single
from evalcache.adapters.engines import seed_from
from evalcache.adapters.inspect_ai import identity, requests, scopes
from evalcache.adapters.inspect_ai.draws import ASKER, Asker
from evalcache.adapters.inspect_ai.scopes import Known
from evalcache.adapters.models import let_pass_through, runs_own_code
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS
from evalcache.errors import EvalcacheError
from evalcache.hooks.computing import computing
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import HasResponses
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.identity import served
from evalcache.identity.values import changes
from evalcache.keys import ModelIdentity, as_sample, make_entry

_calling: ContextVar["_Call | None"] = ContextVar("evalcache_calling", default=None)
# The call whose provider is at work, and the last request of this branch of a sample's work.
_answering: ContextVar["_Call | None"] = ContextVar("evalcache_answering", default=None)
_branch: ContextVar[str] = ContextVar("evalcache_branch", default="")
# Stored in place of an output that a provider got from other models. They are cached themselves,
# each under its own key and with its own token usage.
_DELEGATED = {"delegated": True}
_intercepting: weakref.WeakSet[Any] = weakref.WeakSet()


async def generate(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Stands around `Model._generate`."""
    import anyio

    model, run = given["self"], current()
    assert run
    _intercept(model.api)
    call = _Call(model, run, given.get("cache"), given.get("attempts") is not None)
    given["cache"] = False
    if outer := _answering.get():
        outer.delegates = True
    token = _calling.set(call)
    try:
        output, event = await real()
    except anyio.get_cancelled_exc_class():
        call.end(failed=False)
        raise
    finally:
        call.end(failed=True)
        _calling.reset(token)
    if call.was_hit:
        event.cache = "read"
    return output, event


def _intercept(api: Any) -> None:
    """Wrap the provider's `generate` where it is defined."""
    owner: Any = next(each for each in (api, *type(api).__mro__) if "generate" in vars(each))
    real = vars(owner)["generate"]
    if real in _intercepting:
        return
    is_method = owner is not api

    @functools.wraps(real, updated=())
    async def intercepted(*args: Any, **kwargs: Any) -> Any:
        call = _calling.get()
        # Inspect passes all by name, so a call with more than `self` is someone else's.
        if call is None or list(map(id, args)) != [id(call.model.api)] * is_method:
            return await real(*args, **kwargs)
        tokens = _calling.set(None), _answering.set(call)
        try:
            with explained():
                return await call.attempt(lambda: real(*args, **kwargs), kwargs)
        except EvalcacheError as error:
            raise scopes.fatal(error) from None
        finally:
            _calling.reset(tokens[0])
            _answering.reset(tokens[1])

    _intercepting.add(intercepted)
    owner.generate = intercepted


class _Ticket(NamedTuple):
    request: Single
    # The key of its first draw.
    first: bytes
    asker: Asker
    # Frees its draw for whoever asks the same next.
    give_back: Callable[[], None]


class _Call:
    def __init__(self, model: Any, run: Run, policy: Any, has_sidecar: bool) -> None:
        self.model = model
        self.was_hit = False
        self.delegates = False
        self._branch = _branch.get()
        self._run = run
        self._policy = policy
        self._has_sidecar = has_sidecar
        self._evaluation, self._sample = scopes.locate(run)
        # A miss that has no answer yet.
        self._open: _Ticket | None = None

    async def attempt(self, send: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        if self._evaluation.error:
            raise self._evaluation.error
        known = await self._known()
        if known.identity and known.identity.doubt:
            let_pass_through(self._run, known.identity)
            return await send()
        ticket = await self._look_up(known, arguments)
        request = ticket.request
        if request.stored is None and self._run.dry_run:
            raise scopes.not_stored(self._run)
        if request.stored is None:
            is_local = request.model.execution.get("hardware")
            config, is_vllm = arguments["config"], identity.is_vllm(known.api, request.model)
            is_resumed = (is_local or is_vllm) and await self._needs_new_seed(request)
            if is_local and is_resumed and not known.has_answered:
                reseed(request.entry.key)
            known.has_answered = True
            if is_vllm and is_resumed and config.seed is None and config.temperature != 0:
                arguments["config"] = config.model_copy(
                    update={"seed": seed_from(request.entry.key)}
                )
            result, value = await self._send(send, request)
            if not identity.has_its_own_arguments(known.api):
                self._run.warn(
                    f"Not caching {self.model}: it shares a server that was started with other "
                    "arguments than its own."
                )
                self._open = None
            elif value is not None:
                answer = (_DELEGATED if self.delegates else value) | {ASKER: ticket.asker._asdict()}
                await _unhindered(request.answer, answer, requests.named_snapshot(result) or "")
                self._open = None
                self._sample.answered.append(ticket.give_back)
            return result
        self._sample.answered.append(ticket.give_back)
        request.stored.pop(ASKER, None)
        if request.stored == _DELEGATED:
            return await send()
        if request.is_recheck:
            try:
                fresh = (await self._send(send, request))[1]
            except Exception:
                fresh = None
            request.compare(fresh, requests.essence)
        from inspect_ai.util._concurrency import _request_was_cache_hit

        # Or Inspect would take the quick answer as room for more connections.
        _request_was_cache_hit.set(True)
        self.was_hit = True
        return requests.to_output(request.stored)

    def end(self, *, failed: bool) -> None:
        """Close a miss that got no answer, so that whoever asks next gets its draw."""
        if ticket := self._open:
            self._open, self._sample.had_failure = None, True
            self._sample.asked[ticket.first, self._branch] -= 1
            _branch.set(self._branch)
            if failed:
                ticket.request.fail()
            if not (failed and ticket.request.entry.is_counted):  # A failure has freed that draw.
                ticket.give_back()

    async def _needs_new_seed(self, request: Single) -> bool:
        """Whether a seeded model, left to itself, would repeat samples that it has given before."""
        question = HasResponses(request.model, request.entry.task)
        return self._run.is_later_repeat or await _in_thread(self._run.ask, question)

    async def _send(
        self, send: Callable[[], Awaitable[Any]], request: Single
    ) -> tuple[Any, dict[str, Any] | None]:
        with computing(processes=False):
            result = await send()
        value = requests.to_value(result, names_endings=identity.is_client(self.model.api))
        if not self.delegates:  # The models that it has asked are counted by themselves.
            count = functools.partial(request.count_spent, was_billed=value is not None)
            await _unhindered(count, requests.tokens_of(result))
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
        return requests.named_snapshot(result)

    async def _answerer(self, known: Known, arguments: dict[str, Any]) -> ModelIdentity:
        """Return the identity that this call's answer is stored under."""
        import anyio

        model, run = known.identity, self._run
        assert model
        if self._has_sidecar:
            return identity.through_sidecar(model)
        if server := identity.server_of(self.model, model, arguments["config"]):
            small_call = functools.partial(anyio.from_thread.run, self._small_call)
            options = {"is_named": "config.declared" in model.keyed, "max_age": served.LOOK_SECONDS}
            async with known.lock:
                model = await _in_thread(as_served, run, model, server, small_call, **options)
        return served.with_links(run, model) if requests.has_links(arguments) else model

    async def _known(self) -> Known:
        import anyio

        api = self.model.api
        known = self._evaluation.models.setdefault(id(api), Known(api, anyio.Lock()))
        async with known.lock:
            outline = identity.outline(api, self._run)
            if known.identity is None or changes(known.outline, outline):
                known.outline = outline
                known.identity = await _in_thread(identity.identify, self.model, self._run)
        return known

    async def _look_up(self, known: Known, arguments: dict[str, Any]) -> _Ticket:
        sample, draws = self._sample, self._evaluation.draws
        model = await self._answerer(known, arguments)
        custom = runs_own_code(model, is_built_in=not identity.is_custom(known.api))
        request = requests.to_request(arguments, sample, self._policy, custom=custom)
        if served.lacks_evidence(model) and (number := draws.evaluation(self._run, model, request)):
            request = dataclasses.replace(request, params={**request.params, "evaluation": number})
        first = make_entry(model.id, request, 0, f"{sample.id}.{len(sample.answered)}")
        if not requests.is_deterministic(arguments["config"]):
            first = as_sample(model.id, first, self._run.repeat)
        if self._open and self._open.first == first.key:
            return self._open
        self.end(failed=True)  # A hook has edited the request since the last attempt.
        repeat = sample.asked[first.key, self._branch]
        asker = Asker(sample.id, sample.content, repeat, self._branch)
        sample.asked[first.key, self._branch] += 1
        _branch.set(first.key.hex()[:16])

        def ask() -> Single:
            self._run.note_versions()
            entry = draws.take(self._run, model, first, asker, sample.task.holds)
            return Single(self._run, model, entry, numbering="none")

        single = await _in_thread(ask)
        ticket = _Ticket(single, first.key, asker, lambda: draws.give_back(first.key, single))
        self._open = ticket if single.stored is None else None
        return ticket


async def _in_thread(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import anyio

    return await anyio.to_thread.run_sync(functools.partial(work, *args, **kwargs))


async def _unhindered(work: Callable[..., Any], *args: Any) -> Any:
    """Run in a thread even if the sample is cancelled, so that a paid answer is not lost."""
    import anyio

    with anyio.CancelScope(shield=True):
        return await _in_thread(work, *args)
