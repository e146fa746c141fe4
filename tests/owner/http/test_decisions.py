"""What a model or its provider decided is stored. A failure is asked again, but replays."""

import asyncio
import builtins
import contextlib
import itertools
import json
import random
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import requests

import evalcache
from evalcache.hooks.raised import Raised
from tests.owner.http.clients import ASKED, CLIENTS, KEY, ask
from tests.support.commands import counts
from tests.support.scripted_server import Response, completion, stream
from tests.support.stores import command, replay_of

AZURE = Response({"error": {"code": "content_filter", "message": "It was filtered."}}, 400)
CHAT, GEMINI = "/v1/chat/completions", "/v1beta/models/m:generateContent"
BODY = {"model": "m", "messages": ASKED, "contents": [{"parts": [{"text": "q"}]}], "input": "q"}


def chunk(text, reason=None):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": reason}]}


def candidate(reason):
    return {"candidates": [{"content": {"parts": [{"text": "a"}]}, "finishReason": reason}]}


def message(reason):
    return {"type": "message", "content": [{"type": "text", "text": "a"}], "stop_reason": reason}


def response(status, reason=None):
    details = reason and {"reason": reason}
    return {"object": "response", "status": status, "incomplete_details": details, "output": []}


DECISIONS = [
    (CHAT, completion(None, refusal="No.")),
    (CHAT, completion(None, "content_filter")),
    (CHAT, completion(None, reasoning_content="Hm.")),
    (CHAT, completion("a", None)),
    (CHAT, completion("a", "a_reason_of_next_year")),
    (CHAT, AZURE),
    (CHAT, Response({"error": {"innererror": {"code": "ResponsibleAIPolicyViolation"}}}, 400)),
    (CHAT, stream(chunk("a"), chunk("", "stop"))),
    (CHAT, stream(chunk("a"), "[DONE]")),
    (CHAT, stream(chunk("a"), {"error": {"code": "content_filter"}})),
    (GEMINI, candidate("CONTINUATION")),
    (GEMINI, candidate("SAFETY")),
    (GEMINI, {"promptFeedback": {"blockReason": "OTHER"}}),
    ("/v1/messages", message("compaction")),
    ("/v1/messages", message("refusal")),
    ("/v1/messages", Response({"error": {"message": "Blocked by content filtering policy"}}, 400)),
    ("/v1/responses", response("incomplete", "content_filter")),
    ("/model/m/converse", {"output": {}, "stopReason": "guardrail_intervened"}),
]
FAILURES = [
    (CHAT, completion("a", "abort")),
    (CHAT, completion("a", "insufficient_system_resource")),
    (CHAT, completion(None)),
    (CHAT, {"message": "busy"}),
    (CHAT, stream(chunk("a"))),
    (CHAT, Response(AZURE.body, 500)),
    (CHAT, Response({"error": {"code": "invalid_api_key"}}, 401)),
    (CHAT, Response({"error": {"code": "context_length_exceeded"}}, 400)),
    (CHAT, Response({"error": {"message": "Unknown parameter: safety_identifier"}}, 400)),
    (GEMINI, candidate("OTHER")),
    ("/v1/responses", response("in_progress")),
    ("/v1/responses", response("cancelled")),
]


@pytest.mark.parametrize(("path", "reply"), DECISIONS + FAILURES)
def test_only_a_failure_is_asked_again_and_either_replays(scripted, path, reply):
    scripted.respond = lambda path, body: reply

    def run(**options):
        with evalcache.session(**options):
            got = requests.post(scripted.root + path, json=BODY)
        return got.status_code, got.text

    assert run() == run() == run(replay=True)
    assert scripted.take_count() == (2 if (path, reply) in FAILURES else 1)


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except Exception as error:
        return type(error).__name__


def chat(server, prompt, model="m", retries=0, **options):
    client = openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=retries)
    turns = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model=model, messages=turns, **options)
    return reply.choices[0].message.content


@pytest.mark.parametrize("snapshot", ["m", "m-2026-01-01"])
def test_a_refusal_benchmark_keeps_its_score_and_replays(scripted, snapshot):
    rng = random.Random(0)
    kinds = [
        AZURE,
        completion(None, "content_filter", snapshot),
        completion("Sure", model=snapshot),
    ]
    # The filter rejects the very first call, whose reply names no model.
    replies = itertools.chain([AZURE], iter(lambda: rng.choice(kinds), None))
    scripted.respond = lambda path, body: next(replies) if "Q" in str(body) else kinds[2]

    def benchmark():
        return [outcome(chat, scripted, f"Q{n}") for n in range(30)]

    scores = []
    for _ in range(3):
        with evalcache.session(tag="last") as session:
            scores.append(benchmark())
    assert scores[0] == scores[1] == scores[2]
    assert set(scores[0]) == {"BadRequestError", None, "Sure"}
    assert (counts(session.report), session.report["failed"]) == ((30, 0), 0)
    with replay_of("last"):
        assert benchmark() == scores[0]


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize("fault", [401, 500, "cut"])
def test_a_run_that_went_on_without_an_answer_replays(server, client, is_stream, fault):
    def script():
        return [outcome(ask, client, server.root, is_stream) for _ in range(3)]

    server.faults = [None, fault]
    with evalcache.session(tag="run"):
        cold = script()
    server.take_count()
    with replay_of("run"):
        assert script() == cold
    assert server.take_count() == 0


def with_urllib(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode())
    return urllib.request.urlopen(request).read()


@pytest.mark.parametrize("failure", [Response(None), Response({}, 503)])
@pytest.mark.parametrize(
    "post",
    [
        with_urllib,
        lambda url, body: requests.post(url, json=body).raise_for_status(),
        lambda url, body: httpx.post(url, json=body).raise_for_status().text,
    ],
)
def test_a_replay_raises_what_the_client_raised(scripted, post, failure):
    scripted.respond = lambda path, body: failure if body["n"] == 1 else completion("a")

    def script():
        url = scripted.root + CHAT
        return [outcome(post, url, BODY | {"n": number}) for number in (1, None)]

    with evalcache.session(tag="run") as session:
        cold = script()
    assert (cold[0] != cold[1], session.report["failed"]) == (True, 1)
    with replay_of("run") as replay:
        assert script() == cold
    assert (counts(replay.report), replay.report["failed"]) == ((1, 0), 1)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs ExceptionGroup")
def test_an_exception_that_cannot_be_rebuilt_keeps_its_text():
    error = builtins.ExceptionGroup("several", [ValueError()])
    assert repr(Raised.of(error).rebuilt()) == repr(error)


def test_a_pack_s_failure_comes_in_its_place_even_if_the_store_has_the_answer(scripted):
    replies = iter([Response({}, 500), *(completion(str(n)) for n in range(9))])
    scripted.respond = lambda path, body: next(replies)

    def script():
        return [outcome(chat, scripted, "q") for _ in range(3)]

    with evalcache.session(tag="run"):
        assert script() == ["InternalServerError", "0", "1"]
    with evalcache.session():
        assert script() == ["0", "1", "2"]
    command("pack", "run", "run.zip")
    with evalcache.session(sources="run.zip", replay=True) as replay:
        assert script() == ["InternalServerError", "0", "1"]
    assert replay.report["packs"][0]["matches"]


def test_a_failed_sample_that_nobody_asked_again_leaves_a_gap_that_replays(scripted):
    first_has_come, second_is_answered = threading.Event(), threading.Event()

    def respond(path, body):
        if first_has_come.is_set():
            return completion("a")
        first_has_come.set()
        second_is_answered.wait(60)
        return Response({}, 500)

    scripted.respond = respond
    with evalcache.session(tag="run"), ThreadPoolExecutor() as pool:
        first = pool.submit(outcome, chat, scripted, "q")
        first_has_come.wait(60)
        second = chat(scripted, "q")
        second_is_answered.set()
        assert (first.result(), second) == ("InternalServerError", "a")
    with replay_of("run"):
        assert [outcome(chat, scripted, "q") for _ in range(2)] == ["InternalServerError", "a"]


@pytest.mark.parametrize(("faults", "failed"), [(2, 0), (3, 1)])
def test_an_sdk_s_retries_are_no_failures(scripted, capsys, faults, failed):
    replies = iter([Response({}, 429)] * faults + [completion("a")] * 2)
    scripted.respond = lambda path, body: next(replies)

    def script():
        return [outcome(chat, scripted, prompt, "m", 2) for prompt in "ab"]

    with evalcache.session(tag="run") as session:
        cold = script()
    assert (session.report["failed"], session.report["retried"]) == (failed, 2)
    assert ("WARNING" in capsys.readouterr().err) == bool(failed)
    with replay_of("run"):
        assert script() == cold


@pytest.mark.parametrize("post", [requests.post, httpx.Client(follow_redirects=True).post])
def test_a_redirected_call_is_no_failure_and_replays(scripted, post):
    moved = Response({}, 307, (("location", "/v2/chat/completions"),))
    scripted.respond = lambda path, body: moved if path == CHAT else completion("a")
    with evalcache.session(tag="run") as session:
        cold = post(scripted.root + CHAT, json=BODY).json()
    assert (session.report["stored"], session.report["failed"]) == (1, 0)
    with replay_of("run"):
        assert post(scripted.root + CHAT, json=BODY).json() == cold
    assert scripted.take_count() == 2


def test_a_call_that_the_script_gave_up_times_out_in_a_replay_too(scripted):
    scripted.respond = lambda path, body: time.sleep(body["seed"]) or completion("a")

    async def wait(seconds):
        async with httpx.AsyncClient() as client:
            call = client.post(scripted.root + CHAT, json=BODY | {"seed": seconds})
            return (await asyncio.wait_for(call, 1.5 if seconds else 60)).status_code

    def script():
        return [outcome(asyncio.run, wait(seconds)) for seconds in (0, 4)]

    with evalcache.session(tag="run"):
        assert script() == [200, "TimeoutError"]
    with replay_of("run"):
        assert script() == [200, "TimeoutError"]


def test_pack_refuses_a_run_that_would_not_replay(scripted):
    with evalcache.session(tag="uncached"):
        chat(scripted, "q")
        requests.post(f"{scripted.root}/my/predict", json=BODY)
    with evalcache.session(tag="unanswered"):
        chat(scripted, "q")
        with contextlib.suppress(ZeroDivisionError):
            model, asked = evalcache.Model("m"), [evalcache.Request("q")]
            evalcache.Store().get_or_compute(model, asked, lambda missing: 1 / 0)
    for tag, reason in (("uncached", "/my/predict were not"), ("unanswered", "1 request got no")):
        status, output = command("pack", tag, "run.zip")
        assert (status, "cannot be replayed" in output, reason in output) == (2, True, True)


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_conversations_that_the_server_has_forgotten_get_through_on_the_next_run(scripted, path):
    kept, ids = set(), (f"id_{n}" for n in itertools.count())

    def respond(path, body):
        earlier = body.get("previous_response_id") or body["thread"].get("previous_message_id")
        if earlier and earlier not in kept:
            return Response({"error": {"message": f"{earlier} was not found"}}, 400)
        kept.add(name := next(ids))
        return message("end_turn") | {"id": name}

    def script(turns):
        for conversation in range(3):
            link = {"thread": {}}
            for turn in range(turns):
                text = f"{conversation} {turn}"
                body = {"model": "m", "input": text, "messages": [{"content": text}], **link}
                reply = requests.post(scripted.root + path, json=body)
                reply.raise_for_status()
                link = {"thread": {"previous_message_id": reply.json()["id"]}}
                if "responses" in path:
                    link = {"previous_response_id": reply.json()["id"]}

    scripted.respond = respond
    with evalcache.session(tag="old"):
        script(2)
    kept.clear()
    with pytest.raises(requests.HTTPError), evalcache.session() as session:
        script(3)
    assert "has forgotten" in session.report["warnings"][0]
    for expected in ((0, 9), (9, 0)):
        with evalcache.session(tag="new") as session:
            script(3)
        assert counts(session.report) == expected
    for tag, turns in (("old", 2), ("new", 3)):
        with replay_of(tag):
            script(turns)
