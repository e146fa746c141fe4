"""Servers that cannot run here, by their documented replies, and those on other machines."""

import time
from pathlib import Path

import pytest
import requests

import evalcache
from evalcache.identity.probe import agree
from evalcache.identity.servers import Server
from tests.contract.job import CLIENTS, Job
from tests.contract.job import run as run_with
from tests.support.commands import counts
from tests.support.openai_server import serving

BODY = {"model": "m", "messages": [{"role": "user", "content": "q"}]}


def vllm(root="org/model", started=1.0, **more):
    listed = {"id": "m", "owned_by": "vllm", "root": root, "max_model_len": 256, **more}
    base = {"id": "base", "owned_by": "vllm", "root": "org/base", "max_model_len": 256}
    return {
        "/v1/models": {"data": [base, listed]},
        "/metrics": f"process_start_time_seconds {started}\n",
    }


def sglang(path="org/model", **settings):
    listed = {"data": [{"id": "m", "owned_by": "sglang"}]}
    return {
        "/v1/models": listed,
        "/get_model_info": {"model_path": path},
        "/get_server_info": settings,
    }


def tgi(sha="a" * 40, **more):
    return {"/info": {"model_id": "org/model", "model_sha": sha, "max_total_tokens": 256, **more}}


def run(server, pages=None, **options):
    server.pages = server.pages if pages is None else pages
    with evalcache.session(**options) as session:
        requests.post(f"{server.url}/chat/completions", json=BODY)
    return session.report


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (vllm(), vllm("org/other")),
        (vllm(), vllm(max_model_len=512)),
        (vllm(), vllm(parent="base")),
        (sglang(), sglang("org/other")),
        (sglang(), sglang(quantization="fp8")),
        (tgi(), tgi("b" * 40)),
        (tgi(), tgi(max_total_tokens=512)),
        ({}, vllm()),
    ],
)
def test_what_a_server_discloses_is_keyed(api_server, first, second):
    assert [counts(run(api_server, pages)) for pages in (first, second, first)] == [
        (0, 1),
        (0, 1),
        (1, 0),
    ]


@pytest.mark.parametrize("pages", ["hub name", "old files", "new files", "digest"])
def test_only_a_verified_model_hits_on_another_port(api_server, pages, scratch):
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").write_bytes(b"weights")
    is_verified, started = (
        pages in ("old files", "digest"),
        time.time() + (9 if pages == "old files" else -9),
    )
    pages = {"hub name": vllm(), "digest": tgi()}.get(pages) or vllm(
        str(scratch / "checkpoint"), started
    )
    assert run(api_server, pages)["models"][0]["verified"] == is_verified
    with serving() as other:
        assert run(other, pages)["hits"] == is_verified


def test_a_probe_tells_what_no_field_shows_and_allows_for_noise(api_server):
    reports = []
    for odds in (-1.0, -1.03, -1.5, -0.98):
        api_server.odds = {"a": odds, "b": -2.0}
        reports.append(run(api_server, vllm()))
    assert [report["hits"] for report in reports] == [0, 1, 0, 1]
    assert reports[2]["reasons"] == {"the server answers its probe differently": 1}
    api_server.requests.clear()
    with evalcache.session(dry_run=True) as session:
        requests.post(f"{api_server.url}/chat/completions", json=BODY)
    assert (counts(session.report), api_server.requests) == ((1, 0), [])


def test_a_token_at_the_edge_of_the_top_may_come_and_go():
    assert agree([{"a": -1, "b": -3}], [{"a": -1, "c": -3.02}])
    assert not agree([{"a": -1, "b": -2}], [{"a": -1, "c": -3}])


def test_a_known_server_that_is_not_ready_gets_no_old_answers(api_server):
    run(api_server, vllm())
    report = run(api_server, {"/v1/models": 503})
    assert (counts(report), report["stored"]) == ((0, 1), 0)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_swap_in_the_middle_of_a_call_stores_nothing_under_the_old_identity(client, api_server):
    def answer(body):
        if body.get("max_tokens") != 1:
            api_server.pages = vllm("org/other")
        return "new"

    api_server.pages, api_server.answer = vllm(), answer
    report = run_with(client, Job(api_server.url, ("one",))).report
    assert (report["stored"], "changed during the run" in report["warnings"][0]) == (0, True)


@pytest.mark.parametrize("client", CLIENTS)
def test_repeats_that_are_all_copies_are_pointed_out(client, api_server):
    job = Job(api_server.url, temperature=1.0, repeats=2)
    for _ in ("cold", "warm"):
        assert ["all copies" in each for each in run_with(client, job).report["warnings"]] == [True]
    api_server.number_answers()
    assert run_with(client, job.but(repeats=3)).report["warnings"] == []


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("https://api.openai.com/v1", None),
        ("http://api.example.com/v1", None),
        ("https://x.openai.azure.com:443/openai", None),
        ("http://me:pw@10.0.0.7/llm/v1/chat/completions", "http://10.0.0.7/llm"),
        ("http://node-17/v1/", "http://node-17"),
        ("https://gpu.example.com:8000/v1", "https://gpu.example.com:8000"),
    ],
)
def test_a_hosted_api_is_not_asked(url, root):
    assert getattr(Server.at(url, "m", None), "root", None) == root


@pytest.mark.parametrize(
    ("model", "variable"),
    [
        ("huggingface/m", "HF_API_BASE"),
        ("bedrock/m", "AWS_REGION_NAME"),
        ("watsonx/m", "WATSONX_URL"),
    ],
)
def test_litellm_s_other_routing_variables_are_keyed(model, variable, monkeypatch):
    from evalcache.adapters.routes import litellm_route

    monkeypatch.setattr(
        "litellm.get_llm_provider", lambda name, **_: ("m", name.split("/")[0], None, None)
    )
    before = litellm_route(model, None)
    monkeypatch.setenv(variable, "elsewhere")
    assert litellm_route(model, None) != before
