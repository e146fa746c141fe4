"""Decides whether a reply is a whole answer, and reads its text and tokens.

A stream is read as the list of its events, and any other reply as a list of one.
"""

import itertools
import json
import re
from array import array
from base64 import b64decode
from collections.abc import Collection, Iterator
from typing import Any

from evalcache import tokens
from evalcache.adapters.endings import endings, is_failure, is_filter_error, is_null
from evalcache.canonical import digest
from evalcache.identity.hosted import snapshot_in
from evalcache.owner.http import routes
from evalcache.owner.http.formats import DONE, Content, events_in
from evalcache.owner.http.routes import Body, Route, Whole

_CLOSING_EVENTS = ("message_stop", "message-end")
# Fields that differ between two replies that say the same.
_LABEL = re.compile(r"id|created.*|meta|metrics|usage|.*_duration")
_WEB_PAGE = re.compile(r"\s*<(!doctype )?html", re.IGNORECASE)
# What an event gives as its reason while the answer has not ended.
_UNDER_WAY = (None, "", "in_progress", "queued")
# With any other status, the service failed, whatever its message says.
_FILTER_STATUSES = (200, 400, 403, 422, 451)
_TOOL_CALL_FIELDS = ("name", "arguments", "partial_json", "args", "input")
_LOGPROB_FIELDS = ("logprob", "token_logprobs")
_TEXT_FIELDS = (
    "generated_text", "message", "delta", "content", "parts", "text", "response", "output",
    "generation", "outputText",
)  # fmt: skip
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


def answer_in(route: Route, request: Body, reply: Content, *, is_cut: bool) -> Body | None:
    """Return a reply's `text`, other `data` and `usage`, or None if it is no whole answer.

    `is_cut` says that the reply was not read to its end, so a stream needs its closing event.
    """
    try:
        if route.whole is Whole.BYTES:
            return _bytes_answer(route, reply, is_cut=is_cut)
        events = events_in(reply)
        if not events or any(map(_is_error, _objects(events))):
            return None
        is_stream = _is_stream(reply, events)
        if route.whole is Whole.JSON:
            return _json_answer(route, request, events, is_stream, is_cut=is_cut)
        if route is routes.EMBEDDINGS:
            return _embeddings_answer(request, events)
        if not _has_all_choices(route, request, events, is_stream, is_cut=is_cut):
            return None
        text, *other_texts = _texts(route, events)
        logprobs = [each for _, each in _members(events, ["logprobs"])]
        numbers = [value for _, value in _members(logprobs, _LOGPROB_FIELDS)]
        return _answer(text, [_tool_calls(events), other_texts, numbers], events)
    except _MALFORMED:
        return None


def filter_verdict_in(status: int, reply: Content) -> Body | None:
    """Return an empty answer if the reply is the error of a provider's content filter."""
    try:
        events = events_in(reply) if status in _FILTER_STATUSES else []
        errors = [each for each in _objects(events) if status != 200 or _is_error(each)]
        # A failed stream of OpenAI's Responses API holds its error inside the response.
        failed = [each for each in _objects(events) if each.get("type") == "response.failed"]
        errors += [each["response"] for each in failed]
        return (
            _answer("", ["content_filter"], events) if any(map(is_filter_error, errors)) else None
        )
    except _MALFORMED:
        return None


def tokens_in(reply: Content) -> dict[str, int]:
    """Return the tokens of a reply that is no whole answer, and may have been billed anyway."""
    try:
        return tokens.in_reply(events_in(reply))
    except _MALFORMED:
        return {}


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


def response_id(reply: Content) -> str | None:
    """Return the id under which a server may keep this reply, for a later turn to name."""
    try:
        first = events_in(reply)[0]
        return str((first.get("response") or first.get("message") or first)["id"])
    except _MALFORMED:
        return None


def lacks_only_its_closing(route: Route, request: Body, reply: str) -> bool:
    """Return whether a stream that has been read this far holds all of its answer."""
    try:
        events = events_in(reply[: reply.rfind("\n\n") + 1])
        if route.whole is not Whole.ENDINGS:
            return bool(events and any(map(endings, [events[-1], events[-1].get("details")])))
        is_closed = _is_closed(route, events)
        return not is_closed and _has_all_choices(route, request, events, True, is_cut=False)
    except _MALFORMED:
        return False


def compared_fields(route: Route, response: dict[str, Any]) -> Any:
    """Return the part of a stored response that a recheck compares."""
    if route is routes.EMBEDDINGS and "status" not in response:
        vectors = [item["embedding"] for item in json.loads(response["body"])["data"]]
        return [list(array("f", b64decode(v))) if isinstance(v, str) else v for v in vectors]
    return [response["text"], response["data"]]


def _answer(text: str, data: list[Any], events: list[Any]) -> Body:
    usage = tokens.in_reply(_objects(events))
    return {"text": text, "data": list(filter(None, data)), "usage": usage}


def _embeddings_answer(request: Body, events: list[Any]) -> Body | None:
    vectors = [item["embedding"] for item in events[0]["data"]]
    if len(vectors) != _prompt_count(request["input"]) or not all(vectors):
        return None
    return _answer("", [digest("vectors", events[0]["data"])], events)


def _json_answer(
    route: Route, request: Body, events: list[Any], is_stream: bool, *, is_cut: bool
) -> Body | None:
    objects = _objects(events)
    parts = [part for each in objects for part in (each, each.get("delta"), each.get("details"))]
    results = [each["results"] for each in objects if isinstance(each.get("results"), list)]
    parts += itertools.chain(*results)
    reasons = [reason for part in parts for reason in endings(part) if reason not in _UNDER_WAY]
    # A server may end a stream in good order before the model has ended its answer.
    is_unfinished = not reasons and _members(events, ("finish_reason", "stop_reason"))
    if is_stream and (is_cut or is_unfinished) and not _is_closed(route, events):
        return None
    if any(map(is_failure, reasons)) or not _has_its_answers(route, request, events):
        return None
    has_choices = reasons and any(each.get("choices") for each in objects)
    if has_choices and not _has_all_choices(route, request, events, True, is_cut=False):
        return None
    texts = ["".join(_text_within(each)) for each in objects]
    # SGLang and TGI give the whole text again in their last event.
    text = texts[-1] if texts and "generated_text" in route.answers else "".join(texts)
    if text:
        return _answer(text, [_tool_calls(events)], events)
    return _answer("", [digest("reply", [_without_labels(each) for each in events])], events)


def _bytes_answer(route: Route, reply: Content, *, is_cut: bool) -> Body | None:
    if is_cut or not reply:
        return None
    if isinstance(reply, bytes):
        return _answer("", [digest("reply", reply)], [])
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
    return _answer(objects[-1].get("text", "") if objects else reply, [], events)


def _has_all_choices(
    route: Route, request: Body, events: list[Any], is_stream: bool, *, is_cut: bool
) -> bool:
    """Return whether every answer that was asked for is there, and was not broken off."""
    reasons: dict[int, list[Any]] = {}
    for event in _objects(events):
        choices = event.get("choices") or event.get("candidates")
        if choices and any(map(is_null, choices)):
            return False
        parts: list[Any] = choices or [event.get("response"), event.get("delta"), event]
        for at, part in enumerate(parts):
            index = part.get("index", at) if choices else 0
            given = endings(part)
            if is_stream:
                given = [reason for reason in given if reason not in _UNDER_WAY]
            reasons.setdefault(index, []).extend(filter(None, given))
    if any(map(is_failure, itertools.chain(*reasons.values()))):
        return False
    is_prompt_blocked = "promptFeedback" in events[-1] and not events[-1].get("candidates")
    if len(reasons) < _wanted_choices(route, request) and not is_prompt_blocked:
        return False
    is_complete = not is_stream or _is_closed(route, events)
    if any(reasons.values()):
        return all(reasons.values()) and (is_complete or not is_cut)
    # Some servers never say why an answer ended. Then only the reply's form shows that it did.
    has_answer = any(event.get(name) for event in _objects(events) for name in route.answers)
    return is_complete and has_answer and events[-1].get("done") is not False


def _wanted_choices(route: Route, request: Body) -> int:
    each = request.get("n") or (request.get("generationConfig") or {}).get("candidateCount") or 1
    return int(each) * (_prompt_count(request["prompt"]) if route is routes.COMPLETIONS else 1)


def _is_stream(reply: Content, events: list[Any]) -> bool:
    """Return whether a reply may have stopped between two events, and still be well formed."""
    is_one_object = isinstance(reply, str) and reply.lstrip("\ufeff \r\n").startswith("{")
    return len(events) > 1 or not is_one_object


def _is_closed(route: Route, events: list[Any]) -> bool:
    """Return whether a stream has the event after which its server sends nothing of use."""
    last = _objects(events)[-1] if _objects(events) else {}
    if events[-1] is DONE or last.get("type") in _CLOSING_EVENTS or last.get("done") is True:
        return True
    return route is routes.RESPONSES and any(
        reason not in _UNDER_WAY for reason in endings(last.get("response"))
    )


def _objects(events: list[Any]) -> list[Body]:
    return [event for event in events if isinstance(event, dict) and event is not DONE]


def _is_error(event: Body) -> bool:
    has_failed_status = event.get("status") in ("error", "failed")
    return bool(event.get("error") or event.get("type") == "error" or has_failed_status)


def _has_its_answers(route: Route, request: Body, events: list[Any]) -> bool:
    found = [value for _, value in _members(events, route.answers) if value not in (None, [], {})]
    if not route.answers_each:
        return bool(found or not route.answers)
    # TEI gives a bare list of vectors, and Cohere a list for each type of number.
    answers = events if isinstance(events[0], list) else found[0]
    wanted = _prompt_count(request[route.prompt_field(request)])
    lists = filter(None, answers.values()) if isinstance(answers, dict) else [answers]
    return {len(each) for each in lists} == {wanted}


def _without_labels(event: Any) -> Any:
    if not isinstance(event, dict):
        return event
    return {name: value for name, value in event.items() if not _LABEL.fullmatch(name)}


def _prompt_count(prompt: Any) -> int:
    return len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1


def _tool_calls(events: list[Any]) -> str:
    return "".join(str(value) for _, value in _members(events, _TOOL_CALL_FIELDS) if value)


def _texts(route: Route, events: list[Any]) -> list[str]:
    """Return the text of each choice."""
    texts: dict[int, list[str]] = {0: []}
    if route is routes.RESPONSES:
        last = _objects(events)[-1]
        output = last.get("response", last).get("output", ())
        events = [item for item in output if item.get("type") == "message"]
    for event in events:
        parts = event.get("choices") or event.get("candidates") or [event]
        for at, part in enumerate(parts):
            index = 0 if part is event else part.get("index", at)
            texts.setdefault(index, []).extend(_text_within(part))
    return ["".join(texts[index]) for index in sorted(texts)]


def _members(value: Any, names: Collection[str]) -> list[tuple[str, Any]]:
    """Return the members with these names, but none inside `embedding`, `logprobs` or `tools`."""
    found = []
    for name, member in value.items() if type(value) is dict else enumerate(value):
        if name in names:
            found.append((str(name), member))
        elif type(member) in (dict, list) and name not in ("embedding", "logprobs", "tools"):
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
