"""Whether an API's reply ended for a known good reason. Only then is it an answer."""

from collections.abc import Mapping
from typing import Any, TypeVar

from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current

T = TypeVar("T")

_GOOD = frozenset({
    "completed", "end_turn", "eos", "eos_token", "function_call", "length", "max_output_tokens",
    "max_tokens", "model_context_window_exceeded", "model_length", "pause_turn", "stop",
    "complete", "finish", "finished", "stop_criteria_met", "stop_sequence", "tool_call",
    "tool_calls", "tool_use",
})  # fmt: skip
_FIELDS = (
    "finish_reason", "finishReason", "done_reason", "stop_reason", "stopReason", "completionReason",
)  # fmt: skip


class Failed(str):
    """A text that goes on to the harness as it would without a cache, and is not stored."""

    # If it is a good answer from another model, such as a gateway's fallback: that model's name.
    other_model: str | None = None


def from_other_model(mark: T, snapshot: str) -> T:
    """Note on a `Failed` text or score that it is an answer after all, of another model."""
    vars(mark)["other_model"] = snapshot
    return mark


def endings(reply: Any) -> list[Any]:
    """The reason that each answer in a reply gives, in the formats of the common APIs."""
    if not isinstance(reply, Mapping):
        return []
    if parts := reply.get("choices") or reply.get("candidates"):
        return [reason for part in parts for reason in endings(part)]
    if reply.get("object") == "response":
        return [(reply.get("incomplete_details") or {}).get("reason", reply.get("status"))]
    reasons = [reply[field] for field in _FIELDS if field in reply][:1]
    return reasons or endings(reply.get("meta_info"))


def is_good(reason: Any, run: Run | None) -> bool:
    """Return whether an answer may end for this reason. If not, warn the run."""
    name = reason.get("type") if isinstance(reason, Mapping) else reason
    if str(name).lower() not in _GOOD and run and not run.off:
        run.warn(f"A reply ended for the reason {name!r:.40}, so it is not stored as an answer.")
    return str(name).lower() in _GOOD


def ended_badly(reply: Any) -> bool:
    return not all(is_good(reason, current()) for reason in endings(reply))
