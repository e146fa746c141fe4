"""A served model's identity follows its weights. vllm#30931"""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import requests

import evalcache
from evalcache import Store
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.support import real_servers
from tests.support.commands import counts
from tests.support.forwarders import tunnel
from tests.support.real_servers import llama_server, ollama, save_gguf
from tests.support.s3_server import free_ports
from tests.support.stores import as_json, command

either = pytest.mark.parametrize("serve", [llama_server, ollama])


@pytest.fixture
def first():
    return save_gguf(Path("first.gguf"))


@pytest.fixture
def second():
    return save_gguf(Path("second.gguf"), nudge=1e-4)


def ask(root, question="abc", stream=False):
    with openai.OpenAI(base_url=f"{root}/v1", api_key="dummy", max_retries=0, timeout=60) as client:
        messages = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(
            model="m", messages=messages, max_tokens=8, stream=stream
        )
        return [chunk.model_dump() for chunk in reply] if stream else reply.model_dump()


def run(root, **options):
    with evalcache.session(**options) as session:
        ask(root)
    return session.report


@either
@pytest.mark.parametrize("stream", [False, True])
def test_sampled_repeats_differ_and_hit_on_a_new_port(serve, first, stream):
    runs = []
    for name in ("here.gguf", "there.gguf"):
        with serve(Path(shutil.copy(first, name))) as root, evalcache.session() as session:
            runs.append([ask(root, stream=stream) for _ in range(3)])
    assert (runs[0], counts(session.report)) == (runs[1], (3, 0))
    assert len(set(Store().to_dataframe().text)) > 1
    [model] = session.report["models"]
    assert (model["verified"], "and a probe" in model["identified"]) == (True, True)


@either
@pytest.mark.parametrize("how", ["swap", "overwrite"])
def test_other_weights_behind_the_same_name_and_port_miss(serve, first, second, how):
    [port] = free_ports(1)
    with serve(first, port) as root:
        run(root)
    with serve(second if how == "swap" else Path(shutil.copy(second, first)), port) as root:
        assert run(root)["reasons"] == {"weights changed": 1}
        assert counts(run(root)) == (1, 0)
    assert "server.weights" in command("explain")[1]


def test_a_file_that_is_overwritten_under_the_server_is_neither_model(first, second):
    [port] = free_ports(1)
    for weights in (second, first):
        with llama_server(weights, port) as root:
            run(root)
    with llama_server(first, port) as root:
        first.write_bytes(second.read_bytes())
        report = run(root)
    assert (counts(report), report["models"][0]["verified"]) == ((0, 1), False)


def test_a_model_that_ollama_is_given_anew_while_it_runs_misses(first, second):
    with ollama(first) as root:
        run(root)
        real_servers.create_in_ollama(root, second)
        assert counts(run(root)) == (0, 1)


def test_a_setting_of_the_server_counts(first):
    for temperature in ("0.5", "0.75"):
        with llama_server(first, None, "--temp", temperature) as root:
            report = run(root)
    assert report["reasons"] == {"temperature: 0.5 -> 0.75": 1}


def test_a_flag_that_the_server_does_not_disclose_counts(first):
    reports = []
    for limit in ("4", "24", "4"):
        with llama_server(first, None, "-n", limit) as root:
            reports.append(run(root))
    assert [report["hits"] for report in reports] == [0, 0, 1]


def test_ollama_s_context_length_counts_even_behind_a_tunnel(first, monkeypatch):
    [port], hits = free_ports(1), []
    for length in ("128", "256", "128"):
        monkeypatch.setenv("OLLAMA_CONTEXT_LENGTH", length)
        with ollama(first, port), tunnel(port) as root:
            hits.append(run(root)["hits"])
    assert hits == [0, 0, 1]


def test_a_router_s_model_follows_its_own_file(first, second):
    Path("models").mkdir()
    hits = []
    for weights in (first, first, second):
        shutil.copy(weights, "models/m.gguf")
        [port] = free_ports(1)
        where = ["--host", "127.0.0.1", "--port", str(port), "-t", "1", "--no-warmup"]
        command = ["llama-server", "--models-dir", "models", *where]
        with real_servers.started(command, port, "/health", LLAMA_CACHE="empty") as root:
            hits.append(run(root)["hits"])
    assert hits == [0, 1, 0]


def test_a_server_is_asked_with_the_key_in_whichever_header_the_run_uses(first):
    body = {"model": "m", "messages": [{"role": "user", "content": "abc"}], "max_tokens": 4}
    for key in ("first", "second"):
        with llama_server(first, None, "--api-key", key) as root, evalcache.session() as session:
            requests.post(f"{root}/v1/messages", json=body, headers={"x-api-key": key})
    assert counts(session.report) == (1, 0)


def test_a_swap_during_a_run_files_each_answer_under_its_own_weights(first, second, monkeypatch):
    monkeypatch.setattr("evalcache.owner.http.requests.LOOK_SECONDS", 1000)
    [port] = free_ports(1)
    with evalcache.session() as session:
        for weights in (first, second):
            with llama_server(weights, port) as root:
                ask(root, weights.stem)
                assert session.report["stored"]
    assert [model["stored"] for model in session.report["models"]] == [1, 1]


def test_reuse_across_server_takes_only_what_was_served_at_that_address(first, second):
    here, there = free_ports(2)
    with llama_server(first, here) as root:
        run(root)
    with llama_server(second, here) as root:
        assert run(root, reuse_across=["server"])["borrowed"][0]["across"] == ["server"]
    with llama_server(second, there) as root:
        assert counts(run(root, reuse_across=["server"])) == (0, 1)


def test_a_replay_and_a_pack_need_no_server(first):
    with llama_server(first) as root:
        cold = run(root, tag="paper")
    assert command("pack", "paper", "paper.zip")[0] == 0
    for options in ({}, {"store": "empty", "sources": ["paper.zip"]}):
        report = run(root, replay=True, **options)
        assert (report["receipt"], "last seen" in report["models"][0]["identified"]) == (
            cold["receipt"],
            True,
        )
    assert as_json("merge", "store", "--store", "merged")["added"] == 1
    assert counts(run(root, replay=True, store="merged")) == (1, 0)


@pytest.mark.parametrize("client", CLIENTS)
def test_every_harness_follows_the_weights(client, first, second):
    outcomes = []
    for weights in (first, first, second):
        with llama_server(weights) as root:
            outcomes.append(run_with(client, Job(f"{root}/v1", ("abc", "def"))))
    assert [outcome.counts for outcome in outcomes] == [(0, 2), (2, 0), (0, 2)]
    assert outcomes[0].answers == outcomes[1].answers


def test_llama_cpp_s_prompt_cache_does_not_look_like_other_weights(first):
    def ask(text):
        body = {"model": "m", "messages": [{"role": "user", "content": text}], "temperature": 0}
        requests.post(f"{root}/v1/chat/completions", json=body | {"max_tokens": 4})

    reports = []
    with llama_server(first) as root:
        for _ in range(2):
            with evalcache.session() as session, ThreadPoolExecutor(2) as pool:
                list(pool.map(ask, ("abc", "def")))
            reports.append(session.report)
    assert [(report["hits"], report["warnings"]) for report in reports] == [(0, []), (2, [])]
