"""The routes beyond chat, and the clients beyond httpx, requests and aiohttp."""

import json
from pathlib import Path

import httpx
import pytest
import requests

import evalcache
from evalcache import Store
from tests.support import more_routes
from tests.support.commands import ROOT, counts, tree
from tests.support.commands import evalcache as cli
from tests.support.stores import command

PYTHON = ROOT / ".tools" / "sdks" / "bin" / "python"
CALLS = {
    "boto3": 4, "cohere": 4, "dspy": 2, "mistral": 1, "openai": 3, "google": 2,
    "anthropic_on_vertex": 1, "ollama": 2, "urllib": 3, "urllib3": 2,
}  # fmt: skip
needs_sdks = pytest.mark.skipif(not PYTHON.exists(), reason=".ci/run installs these SDKs")


@pytest.fixture(autouse=True)
def all_routes(server):
    server.RequestHandlerClass, server.listed = more_routes.Handler, "first"


def run(server, sdks, *flags):
    script = [PYTHON, Path(__file__).with_name("more_sdks.py"), server.root, *sdks]
    done = cli("run", "--report", "report.json", *flags, "--", *script, env={"PYTHONPATH": ""})
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout), json.loads(Path("report.json").read_text())


@needs_sdks
@pytest.mark.slow
def test_each_sdk_runs_cold_warm_and_from_a_pack(server):
    cold, report = run(server, CALLS)
    total = sum(CALLS.values())
    assert [answer for answer in cold if answer.startswith("failed")] == []
    assert (report["stored"], server.take_count(), len(set(cold))) == (total, total, total)
    assert (report["warnings"], report["uncached"]) == ([], [])
    assert not any(b"-secret" in content for content in tree("store").values())
    assert command("pack", report["run"], "run.zip")[0] == 0
    for flags in ([], ["--store", "empty", "--from", "run.zip", "--replay"]):
        again, rerun = run(server, CALLS, *flags)
        assert (again, rerun["receipt"], server.calls) == (cold, report["receipt"], [])
    texts = Store().to_dataframe().groupby("task").text.agg(set)
    for task in ("converse", "invoke", "cohere chat", "transcriptions", "generate", "rawPredict"):
        assert all(text.startswith("Answer ") for text in texts[task]), task
    assert [
        command(*words)[0] for words in (["export", "all.csv"], ["report", "--out", "a.html"])
    ] == [0, 0]


@needs_sdks
@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cut", "abort"])
def test_a_reply_that_breaks_off_or_ends_badly_is_not_stored(server, fault):
    sdks = ["boto3", "dspy", "anthropic_on_vertex", "urllib", "urllib3"]
    sdks += ["cohere", "openai", "mistral", "ollama"] if fault == "cut" else []
    server.faults = [fault] * 99
    report = run(server, sdks)[1]
    assert (report["stored"], report["failed"]) == (0, sum(map(CALLS.get, sdks)))


def test_a_transcription_is_keyed_by_the_file_s_bytes_and_format(server):
    def transcribe(name, data, **fields):
        with evalcache.session() as session:
            files, url = {"file": (name, data)}, f"{server.url}/audio/transcriptions"
            requests.post(url, data={"model": "m", **fields}, files=files)
        return session.report["hits"]

    assert [transcribe(name, b"one") for name in ("a.wav", "b.wav", "a.mp3")] == [0, 1, 0]
    assert (transcribe("a.wav", b"one\r\n"), transcribe("a.wav", b"one", language="fr")) == (0, 0)


@pytest.mark.parametrize("written", ['["/my/predict"]', '"my/predict/"'])
@pytest.mark.parametrize("body", [{"features": [1, 2]}, [1, 2], {"prompt": "q", "model": "m"}])
def test_a_route_in_the_config_is_cached_and_its_pack_replays_without_it(server, written, body):
    def ask(sent=body, **options):
        with evalcache.session(**options) as session:
            reply = httpx.post(f"{server.root}/lab/my/predict", json=sent).json()
        return reply, session.report

    assert ask()[1]["uncached"] == [
        {"host": server.root[7:], "path": "/lab/my/predict", "calls": 1}
    ]
    Path("evalcache.toml").write_text(f"routes = {written}")
    server.faults = ["abort"]
    assert ask()[1]["stored"] == 0
    cold, report = ask()
    assert (ask()[0], counts(ask({"features": [1, 3]})[1])) == (cold, (0, 1))
    assert command("pack", report["run"], "run.zip")[0] == 0
    Path("evalcache.toml").unlink()
    assert ask(store="empty", sources=["run.zip"], replay=True)[0] == cold


@pytest.mark.parametrize("written", ["[1]", '["/"]', '["https://host/my/predict"]', '["/a b"]'])
def test_a_route_that_is_no_path_is_refused(written):
    Path("evalcache.toml").write_text(f"routes = {written}")
    done = cli("run", "echo", "ran")
    assert (done.returncode, done.stdout, "routes must be" in done.stderr) == (2, "", True)


def test_a_replay_gets_the_list_of_models_that_the_run_saw(server):
    def first_model_s_answer(**options):
        with evalcache.session(**options) as session:
            name = httpx.get(f"{server.url}/models").json()["data"][0]["id"]
            httpx.post(f"{server.url}/chat/completions", json={"model": name, "messages": [{}]})
        return name, session.report

    report = first_model_s_answer()[1]
    assert command("pack", report["run"], "run.zip")[0] == 0
    server.listed = "second"
    assert first_model_s_answer()[0] == "second"
    name, replayed = first_model_s_answer(sources=["run.zip"], replay=True)
    assert (name, counts(replayed)) == ("first", (1, 0))
