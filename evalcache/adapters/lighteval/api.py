"""lighteval's API backends: where their calls go, and which of their replies are answers."""

import contextlib
import copy
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from evalcache import tokens
from evalcache.adapters.client.meter import Meter
from evalcache.adapters.endings import (
    UNNAMED_MODEL,
    Failed,
    from_other_model,
    is_failure,
    is_filter_error,
    is_null,
)
from evalcache.adapters.hooks import in_runs, replaced, wrap
from evalcache.adapters.lighteval.backends import LITELLM, backend_of, config_of
from evalcache.adapters.lighteval.responses import EmptyAnswer
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.adapters.routes import SMALL_PROMPT, SMALL_TOKENS, litellm_route, litellm_server
from evalcache.hooks.computing import computing
from evalcache.hooks.fetch import Connection
from evalcache.identity.hosted import provider_url
from evalcache.identity.servers import Server

# The methods that make one call and return its whole reply. The other backends show us no reply.
_SINGLE_CALLS = ("_LiteLLMClient__call_api", "_InferenceProvidersClient__call_api")
_thread = threading.local()


def server_of(model: Any, name: str) -> Server:
    members, backend, config = raw_attributes(model), backend_of(type(model)), config_of(model)
    if backend is LITELLM:
        route = litellm_route(members["model"], members["base_url"])
        return litellm_server(route, members.get("api_key"))
    if backend.name == "inference-providers":
        return Server.at(provider_url("huggingface"), name, Connection())
    url = getattr(config, "inference_server_address", None)
    url = url or getattr(members.get("endpoint"), "url", None)
    connection = Connection.with_key(getattr(config, "inference_server_auth", None))
    return Server.at(url or "", name, connection)


def small_call(model: Any) -> str | None:
    """Ask the backend for a few tokens, and return the model that its reply names."""
    from lighteval.tasks.requests import Doc

    named: list[str] = []

    def note(snapshot: str) -> bool:
        named.append(snapshot)
        return True

    doc = Doc(SMALL_PROMPT, [], 0, generation_size=SMALL_TOKENS, stop_sequences=[])
    if any(hasattr(type(model), name) for name in _SINGLE_CALLS):
        with (
            State.of(model).working(),
            computing(),
            without_litellm_cache(),
            marking_failures(model, note),
        ):
            model.greedy_until([doc])
    return next(iter(named), None)


def copy_for_thread(model: Any) -> Any:
    """Return a copy of an API backend for one call, so that calls can run in several threads."""
    twin, members = object.__new__(type(model)), raw_attributes(model)
    raw_attributes(twin).update(members)
    # Each call runs its own event loop, to which an async client is tied, and edits these settings.
    for name in members.keys() & {"async_client", "generation_config"}:
        raw_attributes(twin)[name] = copy.copy(members[name])
    return twin


def without_litellm_cache() -> contextlib.AbstractContextManager[None]:
    """LiteLLM's own cache would answer with old data."""
    if getattr(sys.modules.get("litellm"), "cache", None) is None:
        return contextlib.nullcontext()
    return replaced(sys.modules["litellm"], "cache", None)


@contextlib.contextmanager
def marking_failures(
    model: Any, accepts: Callable[[str], bool], meter: Meter | None = None
) -> Iterator[None]:
    """Mark the texts that are no answers. The backends drop who wrote each, and why it ended.

    They drop its count of tokens too, which goes to the `meter`.
    """

    def mark(reply: Any) -> Any:
        was_filtered = vars(_thread).pop("was_filtered", False)
        if was_filtered:  # lighteval has put a blank reply in place of the error.
            return _reply_with(from_other_model(EmptyAnswer(), UNNAMED_MODEL))
        if reply is None:  # Its retries ran out. It would raise, and lose the call's other answers.
            return _reply_with(None)
        answered = [choice for choice in getattr(reply, "choices", ()) if not _is_null(choice)]
        spent = tokens.in_responses([_usage_of(reply)])
        if meter and (spent or answered):
            meter.add(spent)
        snapshot = getattr(reply, "model", None) or ""
        is_expected_model = bool(answered or snapshot) and accepts(snapshot)
        for choice in answered:
            text = choice.message.content
            if is_failure(choice.finish_reason):
                text = Failed(text or "")
            elif not is_expected_model:
                text = from_other_model(Failed(text) if text else EmptyAnswer(), snapshot)
            choice.message.content = text if text or type(text) is Failed else EmptyAnswer()
        return reply

    async def mark_later(reply: Any) -> Any:
        return mark(await reply)

    def call_api(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
        reply = real(*args, **kwargs)
        return mark_later(reply) if inspect.isawaitable(reply) else mark(reply)

    if backend_of(type(model)) is LITELLM:
        _watch_for_filter_errors()
    with contextlib.ExitStack() as stack:
        for name in _SINGLE_CALLS:
            if hasattr(type(model), name):
                stack.enter_context(replaced(model, name, in_runs(getattr(model, name), call_api)))
        if backend_of(type(model)).name == "inference-providers":
            # Each call runs its own event loop, and a used client is tied to the last one.
            stack.enter_context(replaced(model, "client", copy.copy(model.client)))
        yield


@functools.cache
def _watch_for_filter_errors() -> None:
    """Note in each thread whether a filter rejected its last call, as lighteval hides that."""

    def completion(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
        _thread.was_filtered = False
        try:
            return real(*args, **kwargs)
        except Exception as error:
            is_policy = type(error).__name__ == "ContentPolicyViolationError"
            is_rejected = getattr(error, "status_code", None) == 400
            _thread.was_filtered = is_policy or (is_rejected and is_filter_error(str(error)))
            raise

    wrap(sys.modules["litellm"], "completion", completion)


def _reply_with(content: str | None) -> Any:
    return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=content))])


def _is_null(choice: Any) -> bool:
    fields = ("content", "reasoning_content", "refusal", "tool_calls")
    message = {name: getattr(choice.message, name, None) for name in fields}
    return is_null({"message": message, "finish_reason": choice.finish_reason})


def _usage_of(reply: Any) -> dict[str, Any]:
    """LiteLLM's usage is a pydantic model, and that of huggingface_hub a dict."""
    usage: Any = getattr(reply, "usage", None) or {}
    return dict(usage.model_dump() if hasattr(usage, "model_dump") else usage)
