"""Whether a reply is a whole answer, and its text. A stream is read as the list of its events."""

import itertools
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
from evalcache.owner.http.formats import DONE, Content, events_in
from evalcache.owner.http.routes import Body, Route, Whole

_CLOSING_EVENTS = ("message_stop", "message-end")
_LABEL = re.compile(r"id|created.*|meta|metrics|usage|.*_duration")
_WEB_PAGE = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)
_UNDER_WAY = (None, "", "in_progress", "queued")
# What a model says beside its text.
_DATA = ("name", "arguments", "partial_json", "args", "input")
_ODDS = ("logprob", "token_logprobs")
_TEXT_FIELDS = (
    "generated_text", "message", "delta", "content", "parts", "text", "response", "output",
    "generation", "outputText",
)  # fmt: skip
_NESTED = (dict, list)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def answer_in(
    route: Route, request: Body, reply: Content, *, is_cut: bool, run: Run | None = None
) -> Body | None:
    """What is read from a reply, or None unless all the answers are there and ended well.

    `is_cut` says that the reply was not read to its end, so it needs a closing event. `run` is
    warned of a bad ending.
    """
    try:
        if route.whole is Whole.BYTES:
            return _bytes_answer(route, reply, is_cut=is_cut)
        events = events_in(reply)
        if route.whole is Whole.JSON:
            return _json_answer(route, request, reply, events, is_cut, run)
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


def tokens_in(reply: Content) -> dict[str, int]:
    """Return the tokens of a reply that is no whole answer, and may have been billed anyway."""
    try:
        return tokens.in_reply(events_in(reply))
    except _MALFORMED:
        return {}


def _json_answer(
    route: Route, request: Body, reply: Content, events: list[Any], is_cut: bool, run: Run | None
) -> Body | None:
    objects = [event for event in events if isinstance(event, dict) and event is not DONE]
    if not events or any(map(_is_error, objects)):
        return None
    parts = [part for each in objects for part in (each, each.get("delta"), each.get("details"))]
    results = [each["results"] for each in objects if isinstance(each.get("results"), list)]
    parts += itertools.chain(*results)
    reasons = [reason for part in parts for reason in endings(part) if reason not in _UNDER_WAY]
    # A stream that breaks off between two events looks whole, unless its last one closes it.
    is_one_document = isinstance(reply, str) and len(events) == 1 and not reply.startswith("data:")
    closing = events[-1] is DONE or (objects and objects[-1].get("type") in _CLOSING_EVENTS)
    is_whole = not is_cut or is_one_document or closing
    # A server may also end the stream in good order before the model has ended its answer.
    is_unfinished = not reasons and _members(events, ("finish_reason", "stop_reason"))
    if not is_whole or is_unfinished or not _has_its_answers(route, request, events):
        return None
    has_choices = reasons and any(each.get("choices") for each in objects)
    if has_choices and not _ended_well(route, request, events, run):
        return None
    if not all(is_good(reason, run) for reason in reasons):
        return None
    texts = ["".join(_text_within(each)) for each in objects]
    # SGLang and TGI give the whole text again in their last event.
    text = texts[-1] if texts and "generated_text" in route.answers else "".join(texts)
    calls = "".join(str(value) for _, value in _members(events, _DATA) if value) if text else ""
    data = [calls] if text else [digest("reply", [_without_labels(each) for each in events])]
    return {"text": text, "data": list(filter(None, data)), "usage": tokens.in_reply(objects)}


def _is_error(event: Body) -> bool:
    is_failure = event.get("status") in ("error", "failed")
    return bool(event.get("error") or event.get("type") == "error" or is_failure)


def _has_its_answers(route: Route, request: Body, events: list[Any]) -> bool:
    found = [value for _, value in _members(events, route.answers) if value not in (None, [], {})]
    if not route.answers_each:
        return bool(found or not route.answers)
    # TEI gives a bare list of vectors, and Cohere a list for each type of number.
    answers = events if isinstance(events[0], list) else found[0]
    wanted = _prompt_count(request[route.prompt_field(request)])
    lists = filter(None, answers.values()) if isinstance(answers, dict) else [answers]
    return {len(each) for each in lists} == {wanted}


def _bytes_answer(route: Route, reply: Content, *, is_cut: bool) -> Body | None:
    if is_cut or not reply:
        return None
    if isinstance(reply, bytes):
        return {"text": "", "data": [digest("reply", reply)], "usage": {}}
    try:
        events = events_in(reply)
    except ValueError:  # A transcript in plain text may begin with a bracket, as in "[Music]".
        events = []
    objects = [event for event in events if event is not DONE]
    if not events:
        is_whole = not _WEB_PAGE.match(reply)
    elif reply.lstrip().startswith("{"):
        is_whole = bool(_members(events, route.answers))
    else:
        is_whole = events[-1] is DONE or events[-1].get("type", "").endswith(".done")
    if not is_whole or any(map(_is_error, objects)):
        return None
    text = objects[-1].get("text", "") if objects else reply
    return {"text": text, "data": [], "usage": tokens.in_reply(objects)}


def _without_labels(event: Any) -> Any:
    """Leave out what differs between two replies that say the same."""
    if not isinstance(event, dict):
        return event
    return {name: value for name, value in event.items() if not _LABEL.fullmatch(name)}


def named_snapshot(reply: Content) -> str | None:
    """Return the model that a reply names: "" if it names none, and None if it is no answer."""
    try:
        events = events_in(reply)
        if not events or any(event.get("error") for event in events):
            return None
    except _MALFORMED:
        return None
    # A stream that changes its model on the way is neither one's answer.
    return " and ".join(dict.fromkeys(filter(None, map(snapshot_in, events))))


def lacks_only_its_closing(route: Route, request: Body, reply: str) -> bool:
    try:
        events = events_in(reply[: reply.rfind("\n\n") + 1])
        if route.whole is not Whole.ENDINGS:
            return bool(events and any(map(endings, [events[-1], events[-1].get("details")])))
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
    if any(map(_is_error, events)):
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
        return events[-1] is DONE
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


def _texts(route: Route, events: list[Any]) -> list[str]:
    """The text of each choice."""
    texts: dict[int, list[str]] = {0: []}
    if route is routes.RESPONSES:
        last = [event.get("response", event) for event in events if event is not DONE][-1]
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
        yield from _text_within(next(filter(None, map(value.get, _TEXT_FIELDS)), None))
