"""Turns a provider's arguments into our request, and its output into plain data."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from evalcache import tokens
from evalcache.adapters.endings import UNNAMED_MODEL, ended_in_failure, is_null
from evalcache.adapters.inspect_ai.scopes import Sample
from evalcache.adapters.links import links_among, links_in
from evalcache.canonical import digest, map_text
from evalcache.hooks import credentials
from evalcache.identity.files import image_or_file
from evalcache.identity.hosted import snapshot_in
from evalcache.identity.secrets import cleaned_options, cleaned_setting
from evalcache.ignoring import IgnoreRules
from evalcache.keys import Request

# They decide how a call is made, or what is done with its output.
OPERATIONAL = frozenset({
    "adaptive_connections", "attempt_timeout", "batch", "cache", "cache_prompt", "fail_on_refusal",
    "max_connections", "max_retries", "max_tool_output", "stream_idle_timeout", "timeout",
})  # fmt: skip

_VOLATILE = {
    "id": True,
    "execution_id": True,
    "source": True,
    "metadata": True,
    "content": {"__all__": {"cache_breakpoint"}},
    "tool_calls": {"__all__": {"view"}},
}
_ATTACHED = ("audio", "document", "image", "video")
_SEARCHES_OF_THE_CLIENT = {"exa", "google", "tavily"}
# Each turn of an agent repeats its history. Past these sizes, the store gets digests of it.
_READABLE_MESSAGES = 8
_READABLE_TEXT = 4096

# The random code in the prompt that one of Inspect's graders has just built.
grader_code: ContextVar[str | None] = ContextVar("evalcache_grader_code", default=None)


def to_request(
    call: dict[str, Any], sample: Sample, cache_policy: Any, rules: IgnoreRules, *, custom: bool
) -> Request:
    """Return all of a provider's arguments that can change its answer."""
    search = sys.modules.get("inspect_ai.model._tool_search_policy")  # Older versions have none.
    messages = _messages(call["input"], custom=custom)
    query = call["input"][-1].text if messages else ""
    if messages and messages[-1]["content"] == query:
        del messages[-1]["content"]
    code_at: list[int] = []
    if (code := grader_code.get()) and code in query:
        query, messages = _without_code([query, messages], code, code_at)
    config = call["config"].model_dump(exclude_none=True, exclude=OPERATIONAL)
    tools = [
        tool.model_dump(exclude={"options"}) | {"options": tool.options} for tool in call["tools"]
    ]
    body = {"messages": messages, "tools": tools}
    if rules:
        query, body, config = (
            rules.without_text(query),
            rules.applied_to(body),
            _applied(rules, config),
        )
    config = cleaned_options(config)
    # A credential must be masked before a text that holds it is cut short or digested.
    messages = map_text(body["messages"], credentials.mask)
    earlier, recent = messages[:-_READABLE_MESSAGES], messages[-_READABLE_MESSAGES:]
    choice = call["tool_choice"]
    params = (
        config
        | rules.params
        | {
            "messages": map_text(recent, _shortened),
            "earlier_messages": digest("messages", earlier) if earlier else None,
            "tools": list(map(_tool, body.get("tools", ()))) or None,
            "tool_choice": choice if isinstance(choice, str) else {"name": choice.name},
            "tool_search": search and search.tool_search_tools_policy_cache_key(),
            "epoch": sample.epoch,
            "attached_files": _attached_files(call["input"]) or None,
            "grader_code": digest("places", code_at)[:32] if code_at else None,
            "scopes": getattr(cache_policy, "scopes", None) or None,
        }
    )
    return Request(
        query, task=sample.task.name, params={k: v for k, v in params.items() if v is not None}
    )


def _applied(rules: IgnoreRules, config: dict[str, Any]) -> dict[str, Any]:
    """Apply the rules to a config. They name fields as the API gets them, so also its extras."""
    config = rules.applied_to(config)
    if "extra_body" in config:
        config["extra_body"] = IgnoreRules(fields=rules.fields).applied_to(config["extra_body"])
    if "extra_headers" in config:
        config["extra_headers"] = dict(rules.applied_to_headers(config["extra_headers"].items()))
    return {name: value for name, value in config.items() if value != {}}


def has_links(call: dict[str, Any]) -> bool:
    """Return whether a call points at something that it lacks, or lets the provider search."""
    return (
        links_among(_attachments(call["input"])).has_unseen
        or any(_is_run_by_provider(tool.options or {}) for tool in call["tools"])
        or links_in(call["config"].extra_body or {}).has_unseen
    )


def _is_run_by_provider(options: dict[str, Any]) -> bool:
    kind = options.get("__internal_tool_type__")
    if kind == "web_search":
        return bool(options.keys() - _SEARCHES_OF_THE_CLIENT - {"__internal_tool_type__"})
    return kind in ("code_execution", "mcp_call") or "url" in options


def _attachments(messages: Sequence[Any]) -> list[str]:
    """Return the path or URL of each image, sound, video and document that is not inline."""
    parts = [part for each in messages if isinstance(each.content, list) for part in each.content]
    given = [getattr(part, part.type) for part in parts if part.type in _ATTACHED]
    return [each for each in given if not each.startswith("data:")]


def _attached_files(messages: Sequence[Any]) -> list[Any]:
    return [each for each in map(image_or_file, _attachments(messages)) if isinstance(each, dict)]


def _messages(messages: Sequence[Any], *, custom: bool) -> list[dict[str, Any]]:
    numbers: dict[str, int] = {}

    def numbered(call_id: Any) -> Any:
        """Which result belongs to which call counts. What the two are called does not."""
        if isinstance(call_id, list):
            return list(map(numbered, call_id))
        return numbers.setdefault(call_id, len(numbers))

    dumped = [message.model_dump(exclude=_VOLATILE, exclude_none=True) for message in messages]
    for message, fields in zip(messages, dumped, strict=True):
        for call in fields.get("tool_calls", ()):
            call["id"] = numbered(call["id"])
        if "tool_call_id" in fields:
            fields["tool_call_id"] = numbered(fields["tool_call_id"])
        # Built-in providers send no metadata. `combined_from` lists the ids of merged messages.
        metadata = {k: v for k, v in (message.metadata or {}).items() if k != "combined_from"}
        if custom and metadata:
            fields["metadata"] = digest("metadata", metadata)
    return dumped


def _without_code(value: Any, code: str, places: list[int]) -> Any:
    """Replace a grader's code, and note in `places` where it stood, so no text can pass for it."""

    def masked(text: str) -> str:
        places.extend(map(len, text.split(code)))
        return text.replace(code, "code")

    return map_text(value, masked)


def _shortened(text: str) -> Any:
    is_long = len(text) > _READABLE_TEXT
    return {"starts": text[:80], "digest": digest("text", text)} if is_long else text


def _tool(fields: dict[str, Any]) -> dict[str, Any]:
    # A remote tool's options hold its headers.
    options = fields.pop("options", None)
    return fields | {"options": options and digest("options", cleaned_setting(options))}


def is_deterministic(config: Any) -> bool:
    return bool(config.temperature == 0 and (config.num_choices or 1) == 1)


def to_value(result: Any) -> dict[str, Any] | None:
    """Return what a provider gave as plain data, or None if that is no answer."""
    output, call = _output_and_call(result)
    if isinstance(output, Exception) or output.empty:
        return None
    if output.stop_reason != "content_filter":
        # Providers turn a rejected request into an output that says so, and that cost nothing.
        is_too_long = output.stop_reason == "model_length" and output.usage is None
        is_rejected = is_too_long or getattr(output, "_rejection", None) or output.error
        if is_rejected or _has_failed(output, getattr(call, "response", None)):
            return None
    return dict(output.model_dump())


def _has_failed(output: Any, reply: Any) -> bool:
    """Go by the API's own reply, since Inspect calls most endings "unknown"."""
    if ended_in_failure(reply):
        return True
    message = output.message
    if message.content or message.tool_calls:
        return False
    try:
        return is_null(reply["choices"][0])
    except (AttributeError, LookupError, TypeError):  # It is not in OpenAI's format.
        return False


def _output_and_call(result: Any) -> tuple[Any, Any]:
    """Split what a provider returns: its output, alone or with a record of the API call."""
    return result if isinstance(result, tuple) else (result, None)


def failed_output(result: Any) -> dict[str, Any] | None:
    """Return an output that is no answer as plain data, or None if there is only an error."""
    output = _output_and_call(result)[0]
    return None if isinstance(output, Exception) else dict(output.model_dump())


def seconds_of(result: Any) -> float | None:
    """Return how long the provider says that its successful attempt took."""
    return getattr(_output_and_call(result)[1], "time", None)


def tokens_of(result: Any) -> tokens.Tokens:
    usage = getattr(_output_and_call(result)[0], "usage", None)
    return tokens.in_responses([usage.model_dump()] if usage else [])


def named_snapshot(result: Any) -> str | None:
    """Return the model that a provider's reply names, or None if the call failed."""
    output, call = _output_and_call(result)
    if isinstance(output, Exception):
        return None
    if output.stop_reason == "content_filter" and output.usage is None:
        return UNNAMED_MODEL
    # Where the reply names no model, a provider puts the requested name in its output.
    reply = getattr(call, "response", None)
    return snapshot_in(reply) if reply else str(output.model or "")


def to_output(value: dict[str, Any]) -> Any:
    """Return a stored value as Inspect's `ModelOutput`."""
    from inspect_ai.model import ModelOutput

    return ModelOutput.model_validate(value)


def compared_fields(value: dict[str, Any]) -> Any:
    """Return the part of an output that a recheck compares."""
    calls = value["choices"][0]["message"]["tool_calls"] or ()
    return [value["completion"], *([call["function"], call["arguments"]] for call in calls)]
