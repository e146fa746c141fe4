"""Tells what a model or its provider decided from a failure of the service.

A decision is stored, whatever it is. If refusals or filtered replies were asked again while other
answers stayed, each rerun would move the score towards compliance.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# This stands for the model's name when an outcome names none: a content filter's rejection, or a
# call that a time limit cut short.
UNNAMED_MODEL = "(unnamed)"

_FIELDS = (
    "finish_reason", "finishReason", "done_reason", "stop_reason", "stopReason", "completionReason",
)  # fmt: skip
# Providers keep adding reasons for which a model stops, but they all word a failure alike. Gemini
# says OTHER where it does not know why, and ollama `unload` where its model was taken away.
_FAILURE = re.compile(
    r"abort|cancel|disconnect|error(?!_toxic|_limit)|exception|expired|fail|insufficient|interrupt"
    r"|overload|preempt|time_?out|timed_out|unavailable|^(other|(un)?load|in_progress|queued)$",
    re.IGNORECASE,
)
_FILTER_CODE = re.compile(
    r"content_?(filter|policy|moderation|blocked).*|(bio|cyber)_policy|invalid_prompt"
    r"|ResponsibleAIPolicyViolation|data_inspection_failed|moderation_blocked",
    re.IGNORECASE,
)
_FILTER_MESSAGE = re.compile(
    r"content (management|filtering|moderation) policy|content exists risk|input was flagged",
    re.IGNORECASE,
)
# Further on, a message may quote the request, and a prompt may speak of filters.
_START_OF_MESSAGE = 300


class Failed(str):
    """A text that the harness gets as usual, but that is not stored as this model's answer."""

    # If it is a good answer from another model, such as a gateway's fallback: that model's name.
    other_model: str | None = None


class NoContent(str):
    """What a harness gets for an answer that has no text, such as a filtered one. It is stored."""


def from_other_model(mark: T, snapshot: str) -> T:
    """Note on a `Failed` text or score that it is an answer after all, of another model."""
    vars(mark)["other_model"] = snapshot
    return mark


def endings(reply: Any) -> list[Any]:
    """Return why each answer in a reply ended, in the formats of the common APIs."""
    if not isinstance(reply, Mapping):
        return []
    if parts := reply.get("choices") or reply.get("candidates"):
        return [reason for part in parts for reason in endings(part)]
    if reply.get("object") == "response":
        return [(reply.get("incomplete_details") or {}).get("reason", reply.get("status"))]
    if (reply.get("promptFeedback") or {}).get("blockReason"):
        return ["content_filter"]
    reasons = [reply[field] for field in _FIELDS if field in reply][:1]
    return reasons or endings(reply.get("meta_info"))


def is_failure(reason: Any) -> bool:
    """Return whether an answer that ended for this reason was broken off by the service."""
    name = reason.get("type") if isinstance(reason, Mapping) else reason
    return bool(name and _FAILURE.search(str(name)))


def ended_in_failure(reply: Any) -> bool:
    return any(map(is_failure, endings(reply)))


def is_null(choice: Mapping[str, Any]) -> bool:
    """Return whether a choice is blank and does not say why. Some servers fail like that."""
    message = choice.get("message") or {"content": choice.get("text", "")}
    has_other_parts = any(value for name, value in message.items() if name != "role")
    is_blank = message.get("content") is None and not has_other_parts
    return is_blank and choice.get("finish_reason") in (None, "stop")


def is_filter_error(error: Any) -> bool:
    """Return whether an API's error, as an object or a message, is its content filter's verdict."""
    if isinstance(error, str):
        return bool(_FILTER_MESSAGE.search(error[:_START_OF_MESSAGE]))
    if not isinstance(error, Mapping):
        return False
    codes = (str(error.get(name)) for name in ("code", "type"))
    inner_parts = (error.get(name) for name in ("message", "error", "innererror"))
    return any(map(_FILTER_CODE.fullmatch, codes)) or any(map(is_filter_error, inner_parts))
