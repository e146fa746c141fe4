"""Turns a stored request into the turns of a conversation, for a person to read."""

import json
from typing import Any, NamedTuple

from evalcache.canonical import jsonable
from evalcache.runs.answers import Answer

# These are where the common APIs put a system prompt, the turns, a turn's text and a tool call.
_SYSTEM_FIELDS = ("system", "instructions", "systemInstruction", "system_instruction")
_TURN_FIELDS = ("messages", "input", "contents")
_TEXT_FIELDS = ("content", "parts", "text")
_CALL_FIELDS = ("tool_calls", "functionCall", "functionResponse")
_CALL_TYPES = ("tool_use", "function_call", "function_call_output")


class Turn(NamedTuple):
    """A part of a prompt. The role is empty where the prompt is plain text."""

    role: str
    text: str


def conversation(answer: Answer) -> tuple[Turn, ...]:
    """Return the whole prompt that led to an answer, with its system prompt and its examples."""
    sent = answer.response.sent_prompt
    if isinstance(sent, str) and sent:
        return (Turn("", sent),)
    request = answer.request
    params, query = request["params"], as_text(request["query"])
    turns = [Turn("system", _text(params[name], "")) for name in _SYSTEM_FIELDS if params.get(name)]
    if params.get("earlier_messages"):
        turns.append(Turn("earlier turns", "[stored only as a digest]"))
    candidates = [sent, *map(params.get, _TURN_FIELDS)]
    messages = next(filter(_are_messages, candidates), None)
    if not messages:
        turns += _examples(params)
        return (*turns, Turn("question" if turns else "", query))
    for message in messages:
        # The adapters take the last message's text out of it, to store that as the query.
        is_query = message is messages[-1] and message.keys().isdisjoint({*_TEXT_FIELDS, "type"})
        text = query if is_query else _text(message, query)
        turns.append(Turn(str(message.get("role") or message.get("type") or "user"), text))
    return tuple(turns)


def as_text(value: Any) -> str:
    """Return a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(m, dict) for m in value)


def _examples(params: dict[str, Any]) -> list[Turn]:
    """Return lighteval's few-shot examples, for a backend that does not say what it was sent."""
    shots = params.get("fewshot_samples")
    if not (shots and _are_messages(shots)):
        return []
    pairs = ([shot.get("query", ""), *shot.get("answer", ())] for shot in shots)
    return [Turn("example", "\n".join(map(as_text, pair))) for pair in pairs]


def _text(content: Any, query: str) -> str:
    """Return a message's text. An image or a file is only named, as it may be megabytes long."""
    if content == ():  # The HTTP adapter leaves this in the place of the query.
        return query
    if isinstance(content, list):
        return "\n".join(filter(None, (_text(part, query) for part in content)))
    if not isinstance(content, dict):
        return "" if content is None else as_text(content)
    if content.keys() == {"starts", "digest"}:
        return f"{content['starts']} [the rest is stored only as a digest]"
    if content.get("type") in _CALL_TYPES:
        return as_text(content)
    parts = [_text(content[name], query) for name in _TEXT_FIELDS if name in content]
    parts += [as_text(content[name]) for name in _CALL_FIELDS if content.get(name)]
    return "\n".join(filter(None, parts)) if parts else f"[{content.get('type', 'attachment')}]"
