"""What of an HTTP call is keyed, and what passes through."""

import json
from pathlib import Path

import pytest
import requests

import evalcache
from evalcache import Store
from evalcache.hooks import exchange
from evalcache.owner.http import replies, routes
from tests.support.commands import counts
from tests.support.stores import as_json, command

BODY = {"model": "m", "messages": [{"role": "user", "content": "What is the capital?"}]}


@pytest.fixture
def post(server):
    def post(path="/v1/chat/completions", body=BODY, headers=None, root=server.root, **options):
        with evalcache.session(**options) as session:
            requests.post(root + path, json=body, headers=headers)
        return session.report

    return post


def history(**arguments):
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": arguments}]}
    return {"body": BODY | {"messages": [call, *BODY["messages"]]}}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"body": BODY | {"never_heard_of": 1}}),
        ({}, {"body": BODY | {"model": "other"}}),
        ({}, {"body": BODY | {"messages": [BODY["messages"][0] | {"name": "a"}]}}),
        ({}, {"headers": {"anthropic-beta": "long-context"}}),
        ({}, {"headers": {"Host": "another.test"}}),
        ({}, {"path": "/v2/chat/completions"}),
        ({"headers": {"x-route": "a"}}, {"headers": {"x-route": "b"}}),
        tuple({"path": f"/v1/chat/completions?api-version={n}"} for n in (1, 2)),
        tuple({"path": f"/deployments/{name}/chat/completions"} for name in "ab"),
        tuple({"body": BODY | {"logit_bias": [{"token": word}]}} for word in ("yes", "no")),
        tuple({"body": BODY | {"schema": dict.fromkeys(order, 1)}} for order in ("ab", "ba")),
        (history(api_key="a"), history(api_key="b")),
        ({"body": BODY | {"header x": [1]}}, {"body": BODY | {"header  x": [1]}}),
    ],
)
def test_what_can_change_an_answer_misses(post, first, second):
    assert [counts(post(**each)) for each in (first, second, first)] == [(0, 1), (0, 1), (1, 0)]


@pytest.mark.parametrize(
    "varied",
    [
        lambda it: {"headers": {"Authorization": it, "x-goog-api-key": it, "Cookie": it}},
        lambda it: {"headers": {"User-Agent": it, "X-Stainless-Retry-Count": it, "b3": it}},
        lambda it: {"headers": {"traceparent": it, "X-Client-Request-Id": it, "api-key": it}},
        lambda it: {"path": f"/v1/chat/completions?key={it}"},
        lambda it: {"body": BODY | {"api_key": it, "tools": [{"authorization": it}]}},
        lambda it: {"body": {"top_p": 1 if "1" in it else 1.0} | BODY},
        lambda it: {"body": dict(sorted(BODY.items(), reverse="1" in it))},
    ],
)
def test_credentials_tracing_and_versions_hit(post, varied):
    assert [counts(post(**varied(f"secret-{n}"))) for n in (1, 2)] == [(0, 1), (1, 0)]
    assert "secret-" not in repr(Store().to_dataframe().to_dict())


def test_a_password_in_the_url_and_an_unknown_header_are_not_stored(post, server):
    for word in ("secret-1", "secret-2"):
        root = server.root.replace("//", f"//user:{word}@")
        report = post(root=root, headers={"x-unusual": "secret-3"}, report="report.json")
    assert counts(report) == (1, 0)
    key = Store().to_dataframe().key[0]
    assert "secret-" not in command("show", key)[1] + Path("report.json").read_text()


def test_a_temperature_that_comes_back_hits(post, server):
    """instructor#2585"""
    reports = [post(body=BODY | {"temperature": value}) for value in (0, 0.7, 0)]
    assert (server.take_count(), reports[1]["reasons"]) == (2, {"temperature: 0 -> 0.7": 1})


def test_explain_shows_the_changed_line(post):
    for rule in ("Be brief.", "Be thorough."):
        system = {"role": "system", "content": f"You are a judge.\n{rule}\nGive a grade."}
        post(body=BODY | {"messages": [system, *BODY["messages"]]})
    shown = command("explain")[1]
    assert "1 miss: messages changed" in shown
    assert ["brief" in line for line in shown.splitlines() if line.startswith("    -")] == [True]
    assert as_json("ls")["models"][0]["tasks"][0]["name"] == "chat"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/files", BODY),
        ("/channels/1/messages", {"content": "hello"}),
        ("/survey/responses", {"input": "yes"}),
        ("/editor/completions", {"prompt": "pri"}),
        ("/api/generate", {"model": "m", "keep_alive": 0}),
        ("/v1/chat/completions", ["no", "object"]),
        ("/ci/runs", {"branch": "main"}),
    ],
)
def test_other_traffic_passes_untouched_but_not_in_a_replay(post, server, path, body):
    with pytest.raises(evalcache.ReplayMissError, match="--allow"):
        post(path, body, replay=True)
    assert server.calls == []
    report = post(path, body)
    assert (report["requests"], server.calls[0].body) == (0, body)
    assert "gzip" in server.calls[0].headers["Accept-Encoding"]
    assert ["no request reached the cache" in each for each in report["warnings"]] == [True]


def test_a_replay_may_count_tokens(post, server):
    report = post("/v1/messages/count_tokens", replay=True)
    assert (report["requests"], server.calls[0].body) == (0, BODY)


@pytest.mark.parametrize(
    ("path", "body", "notice"),
    [
        ("/v1/responses", {"model": "m", "input": "q", "conversation": "c"}, "changes state"),
        ("/v1/responses", {"model": "m", "input": "q", "background": True}, "changes state"),
        ("/v1/batches", {"input_file_id": "f"}, "changes state"),
        ("/v1/messages/batches", {"requests": [BODY]}, "changes state"),
        ("/v1/chat/completions", BODY | {"padding": "x" * 2000}, "larger than 64 MiB"),
    ],
)
def test_a_model_call_that_cannot_be_cached_passes_with_a_notice_but_not_in_a_replay(
    post, server, monkeypatch, path, body, notice
):
    monkeypatch.setattr(exchange, "LARGEST_BODY", 1000)
    assert [notice in post(path, body)["warnings"][0] for _ in range(2)] == [True] * 2
    with pytest.raises(evalcache.ReplayMissError, match=notice):
        post(path, body, replay=True)
    with pytest.raises(evalcache.EvalcacheError, match="--max-misses allows 0"):
        post(path, body, max_misses=0)
    assert server.take_count() == 2


def test_no_secret_is_stored_from_a_query_or_an_object(post):
    body = BODY | {"credentials": {"type": "service_account", "pem": "secret-1"}}
    assert post("/v1/chat/completions?code=secret-2", body)["stored"] == 1
    assert "secret-" not in command("show", Store().to_dataframe().key[0])[1]


def test_a_header_that_is_signed_is_sent_as_it_is(post, server):
    signed = "AWS4-HMAC-SHA256 SignedHeaders=accept-encoding;host, Signature=0"
    assert post(headers={"Authorization": signed, "Accept-Encoding": "gzip"})["stored"] == 1
    assert server.calls[0].headers["Accept-Encoding"] == "gzip"


def test_credentials_may_be_given_as_bytes(post, server):
    assert [counts(post(headers={"Authorization": b"Basic \xe9"})) for _ in "12"] == [
        (0, 1),
        (1, 0),
    ]
    assert server.calls[0].headers["Authorization"] == "Basic \xe9"


def test_every_choice_and_its_odds_are_part_of_the_answer():
    def read(text="b", logprob=-1.0):
        odds = {"content": [{"token": "a", "logprob": logprob}]}
        choices = [
            {"message": {"content": each}, "logprobs": odds, "finish_reason": "stop"}
            for each in ("a", text)
        ]
        return replies.answer_in(routes.CHAT, BODY, json.dumps({"choices": choices}), is_cut=False)

    assert read(text="c") != read() != read(logprob=-2.0)


def test_a_reply_past_the_limit_is_passed_on_whole(server, monkeypatch):
    monkeypatch.setattr(exchange, "LARGEST_BODY", 150)
    with evalcache.session() as session:
        assert requests.post(f"{server.url}/chat/completions", json=BODY).json()["choices"]
    assert (session.report["stored"], "64 MiB" in session.report["warnings"][0]) == (0, True)


def test_a_body_that_can_be_read_only_once_is_sent_as_it_is(server):
    with evalcache.session() as session:
        requests.post(f"{server.url}/chat/completions", data=iter([json.dumps(BODY).encode()]))
    assert (server.calls[0].body, "streamed" in session.report["warnings"][0]) == (BODY, True)


@pytest.mark.parametrize(("options", "counted"), [({"http": False}, 0), ({"off": True}, 1)])
def test_it_can_be_turned_off(post, server, options, counted):
    post()
    assert (post(**options)["misses"], server.take_count()) == (counted, 2)
    requests.post(f"{server.url}/chat/completions", json=BODY)
    assert server.take_count() == 1


def test_a_store_that_cannot_be_written_stops_the_call_before_it_is_sent(post, server):
    Path("store/format-1").mkdir(parents=True)
    Path("store/format-1/responses").symlink_to("nowhere")
    with pytest.raises(evalcache.EvalcacheError, match="cannot be written"):
        post()
    assert server.calls == []
