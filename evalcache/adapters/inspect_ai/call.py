"""One call of a model, over all its retries.

The cache stands where the provider does, so Inspect logs a hit's token usage and holds it against
the sample's limits just as it did the first time.
"""

import functools
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.inspect_ai import identity, requests, scopes
from evalcache.adapters.inspect_ai.scopes import Known
from evalcache.adapters.objects import changes
from evalcache.engine.draws import Asker
from evalcache.engine.exits import explained
from evalcache.engine.randomness import reseed
from evalcache.engine.settings import Settings, current
from evalcache.engine.stream import Stream, Ticket
from evalcache.errors import EvalcacheError
from evalcache.keys import make_entry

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

    model, settings = given["self"], current()
    assert settings
    _intercept(model.api)
    call = _Call(model, settings, given.get("cache"), given.get("attempts") is not None)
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
        call.leave()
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


class _Call:
    def __init__(self, model: Any, settings: Settings, policy: Any, has_sidecar: bool) -> None:
        self.model = model
        self.was_hit = False
        self.delegates = False
        self._branch = _branch.get()
        self._settings = settings
        self._policy = policy
        self._has_sidecar = has_sidecar
        self._run, self._sample = scopes.locate(settings)
        # A miss that has no answer yet, under the key of its first draw.
        self._open: tuple[bytes, Stream, Ticket] | None = None

    async def attempt(self, send: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        if self._run.error:
            raise self._run.error
        known = await self._known()
        stream, ticket = await self._look_up(known, arguments)
        if ticket.stored is None:
            return await self._compute(send, known, stream, ticket)
        self._sample.answered.append(ticket.give_back)
        if ticket.stored == _DELEGATED:
            return await send()
        if ticket.is_recheck:
            try:
                fresh = requests.to_value(await send())
            except Exception:
                fresh = None
            stream.compare(ticket, fresh, requests.essence)
        from inspect_ai.util._concurrency import _request_was_cache_hit

        # Or Inspect would take the quick answer as room for more connections.
        _request_was_cache_hit.set(True)
        self.was_hit = True
        return requests.to_output(ticket.stored)

    def end(self, *, failed: bool) -> None:
        """Close a miss that got no answer, so that whoever asks next gets its draw."""
        if self._open:
            key, stream, ticket = self._open
            self._open, self._sample.had_failure = None, True
            self._sample.asked[key, self._branch] -= 1
            _branch.set(self._branch)
            ticket.give_back()
            if failed:
                stream.fail(ticket)

    def leave(self) -> None:
        if self._run.is_one_call:
            self._run.end()

    async def _known(self) -> Known:
        import anyio

        api = self.model.api
        known = self._run.models.setdefault(id(api), Known(api, anyio.Lock()))
        async with known.lock:
            switches = identity.switches(api)
            if known.identity is None or changes(known.switches, switches):
                if known.has_answered:
                    identity.has_answered(api)
                known.switches = switches
                known.identity = await _in_thread(identity.identify, self.model, self._settings)
        return known

    async def _look_up(self, known: Known, arguments: dict[str, Any]) -> tuple[Stream, Ticket]:
        sample, model = self._sample, known.identity
        assert model
        if self._has_sidecar:
            model = identity.through_sidecar(model)
        custom = identity.is_custom(known.api)
        request = requests.to_request(arguments, sample, self._policy, custom=custom)
        first = make_entry(model.id, request, 0, f"{sample.id}.{len(sample.answered)}")
        if self._open and self._open[0] == first.key:
            return self._open[1:]
        self.end(failed=True)  # A hook has edited the request since the last attempt.
        asker = Asker(
            sample.id, sample.content, sample.asked[first.key, self._branch], self._branch
        )
        sample.asked[first.key, self._branch] += 1
        _branch.set(first.key.hex()[:16])
        stream = Stream.of(self._settings, model, sample.task.name)
        is_deterministic = requests.is_deterministic(arguments["config"])
        ticket = await _in_thread(
            stream.ask,
            first,
            asker,
            self._run.draws,
            sample.task.holds,
            is_deterministic=is_deterministic,
        )
        if ticket.stored is None:
            self._open = first.key, stream, ticket
        return stream, ticket

    async def _compute(
        self,
        send: Callable[[], Awaitable[Any]],
        known: Known,
        stream: Stream,
        ticket: Ticket,
    ) -> Any:
        is_local = bool(known.identity and known.identity.execution.get("hardware"))
        if is_local and not known.has_answered and stream.has_responses:
            reseed(ticket.entry.key)
        known.has_answered = True
        result = await send()
        if (value := requests.to_value(result)) is not None:
            stream.answer(ticket, _DELEGATED if self.delegates else value)
            self._open = None
            self._sample.answered.append(ticket.give_back)
        return result


async def _in_thread(work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import anyio

    return await anyio.to_thread.run_sync(functools.partial(work, *args, **kwargs))
