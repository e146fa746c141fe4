"""Whether a reply is a whole answer, and its text. A stream is read as the list of its events."""

import json
import re
from array import array
from base64 import b64decode
from collections.abc import Collection, Iterator
from typing import Any

from evalcache import tokens
from evalcache.adapters.endings import endings, is_good
from evalcache.canonical import digest
from evalcache.hooks.run import Run
from evalcache.identity.hosted import snapshot_in
from evalcache.owner.http import routes
from evalcache.owner.http.routes import Body, Route

_DONE = {"type": "[DONE]"}
_EVENT_END = re.compile(r"\r\n\r\n|\n\n|\r\r")
_LINE_END = re.compile(r"\r\n|\n|\r")
_UNDER_WAY = (None, "", "in_progress", "queued")
# What a model says beside its text.
_DATA = ("name", "arguments", "partial_json", "args", "input")
_ODDS = ("logprob", "token_logprobs")
_NESTED = (dict, list)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def pieces(body: str, content_type: str) -> list[bytes]:
    """A reply as a server sends it: an event or a line at a time, if it is a stream."""
    if not _is_stream(content_type):
        return [body.encode()]
    end = _EVENT_END if "event-stream" in content_type else _LINE_END
    cuts = [match.end() for match in end.finditer(body)]
    parts = (body[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True))
    return [part.encode() for part in parts if part]


def answer_in(
    route: Route, request: Body, reply: str, *, is_cut: bool, run: Run | None = None
) -> Body | None:
    """What is read from a reply, or None unless all the answers are there and ended well.

    `is_cut` says that the reply was not read to its end, so it needs a closing event. `run` is
    warned of a bad ending.
    """
    try:
        events = _events(reply)
        is_whole = _is_whole(route, request, events, is_cut)
        if not (is_whole and _ended_well(route, request, events, run)):
            return None
        text, *other_texts = _texts(route, events)
        calls = "".join(str(value) for _, value in _members(events, _DATA) if value)
        odds = _members([logprobs for _, logprobs in _members(events, ["logprobs"])], _ODDS)
        data = [calls, other_texts, [value for _, value in odds]]
        if route is routes.EMBEDDINGS:
            data = [digest("vectors", events[0]["data"])]
        return {"text": text, "data": list(filter(None, data)), "usage": tokens.in_reply(events)}
    except _MALFORMED:
        return None


def tokens_in(reply: str) -> dict[str, int]:
    """Return the tokens of a reply that is no whole answer, and may have been billed anyway."""
    try:
        return tokens.in_reply(_events(reply))
    except _MALFORMED:
        return {}


def named_snapshot(reply: str) -> str | None:
    """Return the model that a reply names: "" if it names none, and None if it is no answer."""
    try:
        events = _events(reply)
        if not events or any(event.get("error") for event in events):
            return None
    except _MALFORMED:
        return None
    # A stream that changes its model on the way is neither one's answer.
    return " and ".join(dict.fromkeys(filter(None, map(snapshot_in, events))))


def lacks_only_its_closing(route: Route, request: Body, reply: str) -> bool:
    try:
        events = _events(reply[: reply.rfind("\n\n") + 1])
        is_closed = _is_whole(route, request, events, is_cut=True)
        return not is_closed and _ended_well(route, request, events, None)
    except _MALFORMED:
        return False


def essence(route: Route, response: dict[str, Any]) -> Any:
    """What a recheck compares."""
    if route is routes.EMBEDDINGS:
        vectors = [item["embedding"] for item in json.loads(response["body"])["data"]]
        return [list(array("f", b64decode(v))) if isinstance(v, str) else v for v in vectors]
    return [response["text"], response["data"]]


def _ended_well(route: Route, request: Body, events: list[Any], run: Run | None) -> bool:
    if any(event.get("error") or event.get("type") == "error" for event in events):
        return False
    if route is routes.EMBEDDINGS:
        vectors = [item["embedding"] for item in events[0]["data"]]
        return len(vectors) == _prompt_count(request["input"]) and all(vectors)
    reasons: dict[int, list[Any]] = {}
    for event in events:
        parts = event.get("choices") or event.get("candidates")
        for at, part in enumerate(parts or [event.get("response"), event.get("delta"), event]):
            index = part.get("index", at) if parts else 0
            reasons.setdefault(index, []).extend(r for r in endings(part) if r not in _UNDER_WAY)
            if parts and _is_null(part):
                return False
    wanted = request.get("n") or (request.get("generationConfig") or {}).get("candidateCount") or 1
    wanted *= _prompt_count(request["prompt"]) if route is routes.COMPLETIONS else 1
    return len(reasons) >= wanted and all(
        own and all(is_good(reason, run) for reason in own) for own in reasons.values()
    )


def _is_whole(route: Route, request: Body, events: list[Any], is_cut: bool) -> bool:
    if request.get("stream") and route in (routes.CHAT, routes.COMPLETIONS):
        return events[-1] is _DONE
    if request.get("stream") and route is routes.MESSAGES:
        return any(event.get("type") == "message_stop" for event in events)
    # In the others the reason comes last, but Gemini may yet send its token counts.
    return not (is_cut and route is routes.GEMINI)


def _is_null(choice: Body) -> bool:
    """Some servers give a failure as a message with nothing in it."""
    message = choice.get("message", {"content": choice.get("text", "")})
    has_other = any(message.get(k) for k in ("tool_calls", "function_call", "refusal", "audio"))
    is_blank = message.get("content") is None and not has_other
    return bool(is_blank and choice.get("finish_reason") != "length")


def _prompt_count(prompt: Any) -> int:
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1


def _is_stream(content_type: str) -> bool:
    return "event-stream" in content_type or "ndjson" in content_type


def _events(reply: str) -> list[Any]:
    if (text := reply.lstrip("\ufeff").strip()).startswith(("{", "[")):
        try:
            return whole if isinstance(whole := json.loads(text), list) else [whole]
        except ValueError:
            return [json.loads(line) for line in text.split("\n") if line.strip()]
    events = []
    for event in _EVENT_END.split(text):
        lines = [line[5:].strip() for line in _LINE_END.split(event) if line.startswith("data:")]
        if data := "\n".join(lines):
            events.append(_DONE if data == "[DONE]" else json.loads(data))
    return events


def _texts(route: Route, events: list[Any]) -> list[str]:
    """The text of each choice."""
    texts: dict[int, list[str]] = {0: []}
    if route is routes.RESPONSES:
        last = [event.get("response", event) for event in events if event is not _DONE][-1]
        events = [item for item in last.get("output", ()) if item.get("type") == "message"]
    for event in events:
        parts = event.get("choices") or event.get("candidates") or [event]
        for at, part in enumerate(parts):
            index = 0 if part is event else part.get("index", at)
            texts.setdefault(index, []).extend(_text_within(part))
    return ["".join(texts[index]) for index in sorted(texts)]


def _members(value: Any, names: Collection[str]) -> list[tuple[str, Any]]:
    found = []
    for name, member in value.items() if type(value) is dict else enumerate(value):
        if name in names:
            found.append((str(name), member))
        elif type(member) in _NESTED and name not in ("embedding", "logprobs", "tools"):
            found += _members(member, names)
    return found


def _text_within(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for member in value:
            yield from _text_within(member)
    elif isinstance(value, dict) and not value.get("thought"):
        fields = ("message", "delta", "content", "parts", "text", "response")
        yield from _text_within(next(filter(None, map(value.get, fields)), None))
