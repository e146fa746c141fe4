"""What a server's process shows: whether it is still the same one, and its command line."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

import httpx
import pytest

import evalcache
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.identity.test_disclosures import BODY, run, vllm
from tests.support import openai_server
from tests.support.commands import counts
from tests.support.forwarders import listening, python_proxy, reverse_proxy, tunnel
from tests.support.openai_server import serving


@pytest.mark.parametrize("client", CLIENTS)
def test_a_silent_server_hits_until_it_is_restarted(client, capfd):
    with serving() as first:
        job = Job(first.url)
        assert [run_with(client, job).counts for _ in "12"] == [(0, 3), (3, 0)]
    with serving(first.server_port) as second:
        second.answer = lambda body: "new"
        assert run_with(client, job, reuse_across=["server"]).counts == (3, 0)
        restarted = run_with(client, job)
    assert {answer for _, answer in restarted.answers} == {"new"}
    assert restarted.report["reasons"] == {"the server is another process": 3}
    assert capfd.readouterr().err.count("add: --reuse-across server") == 1


def test_a_restart_within_a_run_loses_no_answer_and_serves_no_old_one():
    with serving() as first:
        run(first)
        with evalcache.session() as session:
            httpx.post(f"{first.url}/chat/completions", json=BODY | {"seed": 1})
            first.shutdown()
            first.server_close()
            with serving(first.server_port):
                httpx.post(f"{first.url}/chat/completions", json=BODY)
    assert (counts(session.report), session.report["stored"]) == ((0, 2), 2)


@pytest.mark.parametrize("forwarder", [tunnel, reverse_proxy, python_proxy])
def test_a_forwarder_is_not_the_server_but_its_metrics_come_through(api_server, forwarder):
    with forwarder(api_server.server_port) as root:
        api_server.url = f"{root}/v1"
        assert [run(api_server)["hits"] for _ in "12"] == [0, 0]
        starts = [{"/metrics": f"process_start_time_seconds {at}\n"} for at in (1.5, 1.5, 2.5)]
        assert [run(api_server, pages)["hits"] for pages in starts] == [0, 1, 0]


def sweep(client, server, checkpoints, **options):
    """One run that loads each checkpoint in turn and evaluates it. Returns who answered."""
    driver, answers = importlib.import_module(f"tests.adapters.contract.with_{client}"), []
    with evalcache.session(allow=["localhost"], **options):
        for checkpoint in checkpoints:
            httpx.post(server.url.replace("v1", "load"), json={"name": checkpoint})
            answers += [answer for _, answer in driver.run(Job(server.url, ("one",)))]
    return "".join(answers)


@pytest.fixture
def loading(api_server):
    loaded = {}
    api_server.on_post, api_server.answer = loaded.update, lambda body: loaded["name"]
    api_server.odds = lambda body: {"a": -ord(loaded["name"]) / 10}
    return api_server


@pytest.mark.parametrize("client", CLIENTS)
def test_what_the_run_posts_to_a_server_with_no_probe_is_keyed(client, loading):
    assert [sweep(client, loading, each) for each in ("A", "B", "AB")] == ["A", "B", "AB"]
    loading.take_prompts()
    assert sweep(client, loading, "AB") == sweep(client, loading, "AB", replay=True) == "AB"
    assert loading.requests == []


@pytest.mark.parametrize("client", CLIENTS)
def test_a_run_that_met_two_models_at_one_address_is_not_replayed_as_one(client, loading):
    loading.pages = vllm()
    assert sweep(client, loading, "AB") == "AB"
    with pytest.raises(evalcache.ReplayMissError, match="more than one model"):
        sweep(client, loading, "AB", replay=True)
    assert sweep(client, loading, "A") == sweep(client, loading, "A", replay=True) == "A"


def test_a_checkpoint_folder_that_a_request_names_is_followed(api_server):
    Path("checkpoint").mkdir()
    weights, hits = Path("checkpoint/model.safetensors"), []
    for content, listed in (("a", []), (None, [{"id": "checkpoint"}]), ("b", [])):
        if content:
            weights.write_text(content)
        pages = {"/v1/models": {"data": listed}}
        hits.append(run(api_server, pages, BODY | {"model": "checkpoint"})["hits"])
    assert hits == [0, 1, 0]


SUPERVISOR = """
import os, runpy, sys, threading
with runpy.run_path(sys.argv[1])["Server"]() as server:
    print(server.server_port, flush=True)
    while worker := os.fork():
        os.waitpid(worker, 0)
    server.on_post = lambda body: os._exit(0)
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0))).start()
    server.serve_forever()
"""


def test_a_worker_that_its_supervisor_replaces_is_another_process(api_server):
    command = [sys.executable, "-c", SUPERVISOR, openai_server.__file__]
    with listening(*command, stdin=subprocess.PIPE) as root:
        api_server.url = f"{root}/v1"
        httpx.get(root)
        assert [run(api_server)["hits"] for _ in "12"] == [0, 1]
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{root}/reload", json={})
        httpx.get(root)
        assert [run(api_server)["hits"] for _ in "12"] == [0, 1]


def test_a_server_on_a_unix_socket_hits_while_it_lives(api_server):
    def hits():
        with evalcache.session() as session:
            client = httpx.Client(transport=httpx.HTTPTransport(uds=path))
            client.post("http://server.test/v1/chat/completions", json=BODY)
        return session.report["hits"]

    class Handler(openai_server.Handler):
        disable_nagle_algorithm = False

        def __init__(self, request, address, server):
            super().__init__(request, ("", 0), api_server)

    with tempfile.TemporaryDirectory() as folder:
        for _ in ("first start", "second start"):
            spare = socket.socket()
            with ThreadingUnixStreamServer(path := f"{folder}/socket", Handler) as server:
                server.daemon_threads = True
                threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
                assert (hits(), hits()) == (0, 1)
                with socket.socket(socket.AF_UNIX) as other_client:
                    # The server accepts this client on a lower descriptor than it listens on.
                    spare.close()
                    other_client.connect(path)
                    time.sleep(0.1)
                    assert hits() == 1
                server.shutdown()
            Path(path).unlink()


@pytest.fixture
def started_with():
    """Starts a process that speaks as vLLM does, asks it once, and returns the report."""
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").write_bytes(b"weights")

    def start(*arguments, meanwhile=lambda: None, route="chat/completions", **variables):
        environment = os.environ | variables | {"PAGES": json.dumps(vllm("checkpoint"))}
        command = [sys.executable, openai_server.__file__, "checkpoint", *arguments]
        with listening(*command, env=environment) as root:
            meanwhile()
            with evalcache.session() as session:
                httpx.post(f"{root}/v1/{route}", json=BODY | {"prompt": "q"})
        return session.report

    return start


def test_the_command_line_is_keyed_less_the_flags_that_do_not_matter(started_with):
    assert started_with("--reasoning-parser", "a")["models"][0]["verified"]
    unimportant = ["--api-key", "secret-1", "--tensor-parallel-size=2", "--disable-log-stats"]
    assert started_with("--reasoning-parser=a", *unimportant, VLLM_PORT="1")["hits"] == 1
    for report in (
        started_with("--reasoning-parser", "b"),
        started_with("--reasoning-parser", "a", "--never-heard-of", "secret-2"),
        started_with("--reasoning-parser", "a", VLLM_NEVER_HEARD_OF="secret-3"),
        started_with("--reasoning-parser", "a", LLAMA_CHAT_TEMPLATE_KWARGS="{}"),
    ):
        assert report["reasons"] == {"the server's command line changed": 1}
    assert not any(b"secret-" in file.read_bytes() for file in Path("store").rglob("*.json"))


def test_a_file_on_the_command_line_counts_by_its_content(started_with):
    template, hits = Path("template.jinja"), []
    for text in "aab":
        template.write_text(text)
        hits.append(started_with("--chat-template", template)["hits"])
    assert hits == [0, 1, 0]
    edited = started_with("--chat-template", template, meanwhile=lambda: template.write_text("a"))
    assert (edited["hits"], edited["models"][0]["verified"]) == (0, False)


@pytest.mark.parametrize(("route", "on_another_day"), [("chat/completions", 0), ("completions", 1)])
def test_the_day_is_keyed_where_a_template_prints_it(
    started_with, route, on_another_day, monkeypatch
):
    Path("checkpoint/chat_template.jinja").write_text("{{ strftime_now('%d') }}")
    hits = []
    for zone in ("EAST-14", "EAST-14", "WEST+12"):
        with monkeypatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            hits.append(started_with(route=route)["hits"])
    time.tzset()
    assert hits == [0, 1, on_another_day]
