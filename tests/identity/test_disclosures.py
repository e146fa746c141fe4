"""Servers that cannot run here, by their documented replies, and those on other machines."""

import asyncio
import json
import random
import time
import urllib.request
from pathlib import Path

import aiohttp
import httpx
import pytest
import requests

import evalcache
from evalcache.hooks.fetch import Connection
from evalcache.identity.probe import agree
from evalcache.identity.servers import Server
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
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


def sglang(path="org/model", adapters=None, prefix="", **settings):
    listed = [{"id": name, "root": root, "parent": "m"} for name, root in (adapters or {}).items()]
    return {
        "/v1/models": {"data": [{"id": "m", "owned_by": "sglang"}, *listed]},
        f"/{prefix}model_info": {"model_path": path},
        f"/{prefix}server_info": {"port": 1, **settings},
    }


def llama_router(path="a.gguf"):
    listed = {"data": [{"id": "m", "owned_by": "llamacpp"}]}
    own = {"default_generation_settings": {"params": {}}, "model_path": path}
    return {
        "/v1/models": listed,
        "/props": {"default_generation_settings": {"params": None}, "model_path": "none"},
        "/props?model=m": own,
    }


def unknown(**listed):
    return {"/v1/models": lambda: {"data": [{"id": "m", "created": time.time(), **listed}]}}


def tgi(sha="a" * 40, **more):
    return {"/info": {"model_id": "org/model", "model_sha": sha, "max_total_tokens": 256, **more}}


def run(server, pages=None, body=BODY, **options):
    server.pages = server.pages if pages is None else pages
    with evalcache.session(**options) as session:
        requests.post(f"{server.url}/chat/completions", json=body)
    return session.report


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (vllm(), vllm("org/other")),
        (vllm(), vllm(max_model_len=512)),
        (vllm(), vllm(parent="base")),
        (sglang(), sglang("org/other")),
        (sglang(), sglang(quantization="fp8")),
        (sglang(), sglang(never_heard_of=1)),
        (sglang(prefix="get_"), sglang("org/other", prefix="get_")),
        (llama_router(), llama_router("b.gguf")),
        (unknown(root="a"), unknown(root="b")),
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


@pytest.mark.parametrize(
    ("make", "age", "is_verified"),
    [(sglang, -9, True), (sglang, 9, False), (vllm, -9, False), (lambda path: tgi(), -9, False)],
    ids=["weights and settings", "newer files", "no command line", "a digest alone"],
)
def test_only_known_weights_and_settings_hit_on_another_port(api_server, make, age, is_verified):
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").write_bytes(b"weights")
    pages = make(str(Path("checkpoint").absolute()))
    pages["/metrics"] = f"process_start_time_seconds {time.time() - age}\n"
    assert run(api_server, pages)["models"][0]["verified"] == is_verified
    with serving() as other:
        assert run(other, pages)["hits"] == is_verified


@pytest.mark.parametrize("pages", [vllm(), unknown()])
def test_a_quiet_server_s_probe_shows_the_smallest_change(api_server, pages):
    reports = []
    for odds in (-1.0, -1.0, -1.003, -1.0):
        api_server.odds = {"a": odds, "b": -2.0}
        reports.append(run(api_server, pages))
    assert [report["hits"] for report in reports] == [0, 1, 0, 1]
    assert reports[2]["reasons"] == {"the server answers its probe differently": 1}
    api_server.requests.clear()
    assert (counts(run(api_server, dry_run=True)), api_server.requests) == ((1, 0), [])


@pytest.mark.parametrize("noise", [0.004, 0.2])
def test_a_noisy_server_s_probe_allows_for_its_own_noise_and_no_more(api_server, noise):
    draws = random.Random(0)

    def hits(shift):
        api_server.odds = lambda body: {
            token: shift - number + draws.uniform(-noise, noise)
            for number, token in enumerate("abcdefghij", 5)
        }
        return run(api_server, vllm())["hits"]

    assert [hits(0) for _ in range(10)] == [0] + [1] * 9
    assert hits(4 * noise) == 0


def test_a_token_at_the_edge_of_the_top_may_come_and_go():
    noisy = [[{"a": -1, "b": -3}], [{"a": -1.05, "b": -3}]]
    assert agree(noisy, [[{"a": -1, "c": -3.02}]])
    assert not agree(noisy, [[{"a": -1, "c": -2}]])


@pytest.mark.parametrize("client", ["requests", "httpx", "aiohttp", "urllib"])
def test_after_the_run_posts_to_another_route_the_server_is_looked_at_again(
    api_server, client, monkeypatch
):
    monkeypatch.setattr("evalcache.owner.http.requests.LOOK_SECONDS", 1000)
    api_server.odds, api_server.on_post = {"a": -1.0}, lambda body: api_server.odds.update(body)
    url, weights = api_server.url.replace("v1", "update_weights"), {"a": -1.01}

    async def with_aiohttp():
        async with aiohttp.ClientSession() as own, own.post(url, json=weights):
            pass

    push = {
        "requests": lambda: requests.post(url, json=weights),
        "httpx": lambda: httpx.post(url, json=weights),
        "aiohttp": lambda: asyncio.run(with_aiohttp()),
        "urllib": lambda: urllib.request.urlopen(url, json.dumps(weights).encode()).close(),
    }[client]
    run(api_server, vllm())
    with evalcache.session() as session:
        requests.post(f"{api_server.url}/chat/completions", json=BODY | {"seed": 1})
        push()
        requests.post(f"{api_server.url}/chat/completions", json=BODY)
    report = session.report
    assert (counts(report), report["stored"], report["warnings"]) == ((0, 2), 2, [])


def test_weights_that_another_program_pushes_during_a_run_poison_no_later_run(api_server):
    def push_and_answer(body):
        if body.get("max_tokens") != 1:
            api_server.odds = {"a": -1.01}
        return "of the pushed weights"

    api_server.odds, answer = {"a": -1.0}, api_server.answer
    api_server.answer = push_and_answer
    assert "will not be reused" in run(api_server, vllm())["warnings"][0]
    api_server.odds, api_server.answer = {"a": -1.0}, answer
    assert [run(api_server)["hits"] for _ in "12"] == [0, 1]


def test_a_model_of_one_s_own_does_not_search_because_of_its_name(api_server):
    body = BODY | {"model": "search-r1"}
    assert [run(api_server, vllm(), body)["hits"] for _ in "12"] == [0, 1]


def test_tgi_is_probed_for_no_more_tokens_than_it_gives(api_server):
    api_server.odds = lambda body: {"a": -1.0} if body["top_logprobs"] <= 5 else {}
    assert "and a probe" in run(api_server, tgi())["models"][0]["identified"]


def test_sglang_s_adapter_is_the_one_that_the_request_picks(api_server):
    odds = {"math": -1.0, "code": -2.0}
    api_server.odds = lambda body: {"a": odds[body["lora_path"]]}

    def hits(**adapters):
        return run(api_server, sglang(adapters=adapters), BODY | {"lora_path": "math"})["hits"]

    assert [hits(math="v1"), hits(math="v1", code="v1"), hits(math="v2")] == [0, 1, 0]
    odds["math"] = -1.5
    assert hits(math="v1") == 0


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_a_failed_look_is_not_a_look_that_found_nothing(api_server, status):
    run(api_server, vllm())
    reports = [run(api_server, vllm(name) | {"/v1/models": status}) for name in ("a", "b")]
    assert [(report["hits"], report["stored"]) for report in reports] == [(0, 1), (0, 1)]
    assert run(api_server, vllm())["hits"] == 1


def test_one_refusal_does_not_cost_a_run_its_hits(api_server):
    run(api_server, vllm())
    replies = iter([429])
    pages = vllm() | {"/v1/models": lambda: next(replies, vllm()["/v1/models"])}
    assert run(api_server, pages)["hits"] == 1


@pytest.mark.parametrize("post", [requests.post, httpx.post])
def test_any_host_is_asked_with_the_credentials_and_the_proxy_of_the_run_s_call(api_server, post):
    proxy = api_server.url.removesuffix("/v1")
    through = {"proxy": proxy} if post is httpx.post else {"proxies": {"http": proxy}}

    def hits(root):
        api_server.pages = {f"http://gpu.test{path}": page for path, page in vllm(root).items()}
        with evalcache.session() as session:
            url, headers = "http://gpu.test/v1/chat/completions", {"x-api-key": "secret"}
            post(url, json=BODY, headers=headers, **through)
        return session.report["hits"]

    assert [hits(root) for root in "aab"] == [0, 1, 0]
    assert {headers["x-api-key"] for headers in api_server.looks} == {"secret"}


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
    ("url", "root", "is_hosted"),
    [
        ("https://api.openai.com/v1", "https://api.openai.com", True),
        ("https://x.openai.azure.com:443/openai", "https://x.openai.azure.com:443/openai", True),
        ("https://api.openai.com.example.com/v1", "https://api.openai.com.example.com", False),
        ("http://me:pw@10.0.0.7/llm/v1/chat/completions", "http://10.0.0.7/llm", False),
        ("https://gpu.example.com/v1/", "https://gpu.example.com", False),
    ],
)
def test_only_a_known_provider_s_host_is_taken_as_hosted(url, root, is_hosted):
    server = Server.at(url, "m", Connection())
    assert (server.root, server.is_hosted) == (root, is_hosted)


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
