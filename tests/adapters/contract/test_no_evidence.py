"""Without evidence, answers are stored and replayed, and reused only on the user's word."""

import importlib
from pathlib import Path

import pytest
import requests
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import web_search

import evalcache
from evalcache import ReplayMissError
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.support import inspect_runs, lm_eval_runs
from tests.support.commands import counts
from tests.support.forwarders import tunnel
from tests.support.stores import command

# Only the mock model is told of it, and that fetches nothing.
URL = "http://pictures.test/cat.png"


@pytest.fixture(params=CLIENTS)
def client(request):
    return request.param


@pytest.fixture
def run(client):
    return lambda job, **options: run_with(client, job, **options)


@pytest.fixture
def job(api_server):
    api_server.number_answers()
    with tunnel(api_server.server_port) as root:
        yield Job(f"{root}/v1")


def test_a_server_behind_a_tunnel_misses_and_one_line_offers_its_answers(run, job, capfd):
    first, second = run(job), run(job)
    assert (first.counts, second.counts, second.report["stored"]) == ((0, 3), (0, 3), 3)
    assert second.report["reasons"] == {"no evidence that the server is the same": 3}
    [line] = [line for line in capfd.readouterr().err.splitlines() if "--reuse-across" in line]
    assert "has 3 answers" in line and line.endswith("--reuse-across server")
    assert run(job, reuse_across=["server"]).answers == second.answers


def test_a_replay_gives_the_latest_run_or_its_pack_s(run, job, api_server):
    first, second = run(job, tag="first"), run(job)
    run(job.but(questions=("other",)))
    assert command("pack", "first", "first.zip")[0] == 0
    api_server.take_prompts()
    replayed = run(job, replay=True)
    assert (replayed.answers, replayed.report["receipt"]) == (
        second.answers,
        second.report["receipt"],
    )
    for store in ("store", "empty"):
        assert run(job, replay=True, store=store, sources=["first.zip"]).answers == first.answers
    assert api_server.requests == []


def test_the_pack_of_a_run_that_was_resumed_on_the_user_s_word_replays(run, job):
    run(job.but(questions=("one", "two")))
    resumed = run(job, reuse_across=["server"], tag="resumed")
    assert command("pack", "resumed", "resumed.zip")[0] == 0
    assert run(job, replay=True, store="empty", sources=["resumed.zip"]).answers == resumed.answers


def test_a_replay_does_not_mix_two_runs(run, job):
    run(job.but(questions=("one", "two")))
    run(job.but(questions=("three",)))
    with pytest.raises(ReplayMissError):
        run(job, replay=True)


def test_one_run_s_first_evaluation_does_not_answer_its_second(client, job):
    driver = importlib.import_module(f"tests.adapters.contract.with_{client}")
    outcomes = []
    for options in ({}, {"replay": True}):
        with evalcache.session(**options):
            outcomes.append([sorted(driver.run(job)) for _ in "12"])
    assert set(outcomes[0][0]).isdisjoint(outcomes[0][1])
    assert outcomes[0] == outcomes[1]


def test_a_model_version_is_the_user_s_word_for_a_server(run, job):
    assert [run(job, model_version=word).counts[0] for word in "112"] == [0, 3, 0]


@pytest.mark.parametrize("client", ["lighteval", "http"])
def test_an_image_behind_a_url_is_reused_only_across_links(run, api_server, capfd):
    api_server.number_answers()
    job = Job(api_server.url, image=URL)
    _, second = run(job), run(job)
    assert second.report["reasons"] == {"what it links to may have changed": 3}
    assert "--reuse-across links" in capfd.readouterr().err
    assert run(job, replay=True).answers == second.answers
    assert run(job, reuse_across=["links"]).answers == second.answers
    assert run(job, reuse_across=["server"]).counts == (0, 3)


def test_only_the_linked_requests_of_an_lm_eval_run_miss(api_server):
    plain = lm_eval_runs.task(["q"], name="plain")
    searching = {"until": ["\n"], "web_search_options": {}}
    linked = lm_eval_runs.task(["q"], name="linked", generation_kwargs=searching)
    model = lm_eval_runs.chat_api(api_server.url)
    options = [{}, {}, {"replay": True}]
    outcomes = [lm_eval_runs.evaluate(model, plain, linked, **each) for each in options]
    assert [outcome.counts for outcome in outcomes] == [(0, 2), (1, 1), (2, 0)]


@pytest.mark.parametrize(("searcher", "hits"), [("openai", 0), ("tavily", 1)])
def test_a_search_counts_as_a_link_in_inspect_if_the_provider_runs_it(
    api_server, searcher, hits, monkeypatch
):
    monkeypatch.setenv("TAVILY_API_KEY", "dummy")
    task = inspect_runs.task(["q"], solver=[use_tools(web_search(searcher)), generate()])
    for _ in "12":
        outcome = inspect_runs.evaluate(inspect_runs.chat_api(api_server.url), task)
    assert outcome.counts == (hits, 1 - hits)


def post(server, path="/v1/responses", body=None, **options):
    with evalcache.session(**options) as session:
        requests.post(server.root + path, json={"model": "m", "input": "q"} | (body or {}))
    return session.report


def image(url):
    return {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]}


@pytest.mark.parametrize(
    "body",
    [
        image(URL),
        image("file:///not/on/this/machine.png"),
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
        {"tools": [{"type": "file_search", "vector_store_ids": ["v"]}]},
        {"input": [{"content": ["Describe it.", {"image_url": {"url": URL}}]}]},
        {"tools": [{"type": "web_search"}]},
        {"tools": [{"type": "never_heard_of", "name": "t"}]},
        {"tools": [{"googleSearch": {}}]},
        {"prompt": {"id": "p"}},
        {"web_search_options": {}},
        {"enable_search": True},
        {"model": "m:online"},
    ],
)
def test_a_request_that_only_points_at_its_content_misses(server, body):
    options = [{}, {}, {"replay": True}, {"reuse_across": ["links"]}]
    assert [post(server, body=body, **each)["hits"] for each in options] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "body",
    [
        {"input": URL},
        {"input": [{"role": "user", "content": [{"type": "input_text", "text": URL}]}]},
        {"input": [{"type": "tool_use", "input": {"url": URL, "container": "box"}}]},
        image("data:image/png;base64,AAAA"),
        {"tools": [{"type": "function", "parameters": {"$id": URL, "container": {"type": "x"}}}]},
        {"tools": [{"type": "bash_20250124", "name": "bash"}, {"functionDeclarations": []}]},
        {"tools": [{"function_declarations": [{"parameters_json_schema": {"container": URL}}]}]},
        {"tools": [{"name": "t", "input_examples": [{"url": URL}]}], "use_beam_search": True},
        {"previous_response_id": "r", "metadata": {"conversation_id": "c"}},
    ],
)
def test_a_request_that_holds_all_its_content_hits(server, body):
    assert [post(server, body=body)["hits"] for _ in "12"] == [0, 1]


@pytest.mark.parametrize("address", [Path.as_uri, str])
def test_a_file_url_or_a_path_is_keyed_by_the_file_s_bytes(server, address):
    file, hits = Path("a cat.png").absolute(), []
    for content in "aab":
        file.write_text(content)
        hits.append(post(server, body=image(address(file)))["hits"])
    assert hits == [0, 1, 0]


@pytest.mark.parametrize(
    "body",
    [
        {"input": "q", "conversation": "c"},
        {"model": "m", "input": "q", "tools": [{"type": "code_interpreter", "container": "c"}]},
        {"input": "q", "tools": [{"type": "shell", "environment": {"container_id": "c"}}]},
    ],
)
def test_a_conversation_or_container_passes_through_wherever_it_is_named(server, body):
    for _ in "12":
        with evalcache.session(reuse_across=["links"]) as session:
            requests.post(f"{server.url}/responses", json=body)
    assert (counts(session.report), server.take_count()) == ((0, 0), 2)
