"""Puts a `Call` between Inspect's retries and the provider that they call."""

import functools
import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.inspect_ai import scopes
from evalcache.adapters.inspect_ai.call import Call, RecordedError
from evalcache.errors import EvalcacheError
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import Failure
from evalcache.hooks.raised import Raised
from evalcache.hooks.sessions import current

# The call that Inspect is making, and the call whose provider is at work.
_calling: ContextVar[Call | None] = ContextVar("evalcache_calling", default=None)
_answering: ContextVar[Call | None] = ContextVar("evalcache_answering", default=None)
_intercepting: weakref.WeakSet[Any] = weakref.WeakSet()


async def generate(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Run `Model._generate` with Inspect's cache off, and ours before the provider."""
    import anyio

    model, run = given["self"], current()
    assert run
    _intercept(model.api)
    call = Call(model, run, given.get("cache"), given.get("attempts") is not None)
    given["cache"] = False
    if outer := _answering.get():
        outer.delegates = True
    token = _calling.set(call)
    try:
        output, event = await real()
    except anyio.get_cancelled_exc_class():
        await call.end_cancelled()
        raise
    except RecordedError as recorded:
        raise recorded.raised.rebuilt() from None
    except Exception as error:
        call.end({"error": list(Raised.of(error))}, Failure.RETRYABLE)
        raise
    finally:
        call.end(call.failed_output, Failure.RETRYABLE)
        _calling.reset(token)
    if call.was_hit:
        event.cache = "read"
    if call.seconds is not None:  # Inspect has put the time of the lookup there.
        output.time = call.seconds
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
        if call is None or list(map(id, args)) != ([id(call.model.api)] if is_method else []):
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
