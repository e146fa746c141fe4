"""Whether an API marked a stored response as a refusal. The answer's wording is never judged."""

import json
import re
from typing import Any

# A quote inside an answer's text is escaped, so these match only the reply's own fields. They
# serve for a whole reply and for a stream of events alike.
_REASON = re.compile(r'"refusal"\s*:\s*("(?:[^"\\]|\\.)+")')
_ENDING = re.compile(
    r'"(?:finish_reason|finishReason|stop_reason|reason)"\s*:\s*'
    r'"(?:content_filter|refusal|SAFETY|RECITATION|BLOCKLIST|PROHIBITED_CONTENT|SPII)"'
)


def refusal_in(response: Any) -> str | None:
    """Return the reason that the model gave, "" if it gave none, and None for any other answer."""
    if not isinstance(response, dict):
        return None
    if response.keys() >= {"body", "headers", "text"}:
        return _in_http_body(str(response["body"]))
    if response.keys() >= {"choices", "completion", "usage", "model"}:
        return "" if _inspect_refused(response["choices"][0]) else None
    return None


def _in_http_body(body: str) -> str | None:
    if pieces := _REASON.findall(body):
        # A stream of OpenAI's Responses API repeats the whole reason in several events.
        pieces = pieces[-1:] if "response.refusal.done" in body else pieces
        return "".join(json.loads(piece, strict=False) for piece in pieces)
    return "" if _ENDING.search(body) else None


def _inspect_refused(choice: dict[str, Any]) -> bool:
    content = choice["message"].get("content")
    parts = content if isinstance(content, list) else []
    return choice.get("stop_reason") == "content_filter" or any(p.get("refusal") for p in parts)
