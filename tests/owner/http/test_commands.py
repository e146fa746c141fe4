"""Whole scripts under `evalcache run`, in Python and through the proxy."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import requests

import evalcache as api
from evalcache.owner.http import proxy
from tests.owner.http import clients
from tests.support.commands import counts, evalcache, tree
from tests.support.stores import another_job

HERE = Path(__file__).parent
BODY = {"model": "m", "messages": clients.ASKED}
POST = (
    "import os, requests\n"
    f"reply = requests.post(os.environ['OPENAI_BASE_URL'] + '/chat/completions', json={BODY})\n"
)
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not on PATH")


@pytest.fixture(autouse=True)
def address(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", clients.KEY)


def run(*command, flags=(), status=0, **options):
    done = evalcache("run", "--report", "report.json", *flags, "--", *command, **options)
    assert done.returncode == status, done.stderr[-3000:]
    return done.stdout, json.loads(Path("report.json").read_text())


@pytest.mark.parametrize("way", ["threads", "fork", "spawn"])
def test_repeats_and_a_judge_give_forty_answers_and_the_same_again(server, way):
    cold, report = run(sys.executable, HERE / "script.py", way)
    assert len({answer for _, answer, _ in json.loads(cold)}) == 40
    assert (report["stored"], server.take_count()) == (80, 80)
    warm, report = run(sys.executable, HERE / "script.py", way, flags=["--replay"])
    assert (warm, counts(report), server.calls) == (cold, (80, 0), [])


def test_a_replay_exits_2_though_the_script_swallows_the_error(server):
    _, report = run(sys.executable, "-c", POST, flags=["--replay"], status=2)
    assert (server.calls, "run without --replay" in report["errors"][0]) == ([], True)


@pytest.mark.parametrize("flags", [[], ["--no-http", "--proxy", "OPENAI_BASE_URL"]])
def test_a_dry_run_ends_a_pool_of_threads_before_it_can_score(server, flags):
    pool = "from multiprocessing.pool import ThreadPool\n"
    script = f"{pool}ThreadPool(3).map(lambda _: exec({POST!r}, {{}}), 'abc'); print('score')"
    shown, report = run(sys.executable, "-c", script, flags=["--dry-run", *flags])
    assert (shown, report["lower_bound"], report["misses"] > 0) == ("", True, True)
    assert (server.calls, report["errors"]) == ([], [])


def test_a_killed_script_keeps_the_answer_that_it_had(server):
    assert run(sys.executable, "-c", POST + "os.kill(os.getpid(), 9)", status=-9)[1]["stored"] == 1


def test_a_killed_script_s_answer_is_stored_though_evalcache_was_uninstalled_meanwhile(server):
    shutil.copytree(Path(api.__file__).parent, "installed/evalcache")
    script = POST + (
        "import psutil, shutil\n"
        "while psutil.Process().parent().status() != 'sleeping': pass\n"
        "shutil.rmtree('installed'); os.kill(os.getpid(), 9)"
    )
    variables = {"PYTHONPATH": str(Path("installed").absolute())}
    assert run(sys.executable, "-c", script, status=-9, env=variables)[1]["stored"] == 1


def test_the_summary_says_if_the_command_failed_first():
    assert "failed first" in run("false", status=1)[1]["warnings"][0]


@needs_node
def test_a_node_client_gets_distinct_repeats_and_the_same_again(server):
    """evalite#309"""
    flags = ["--proxy", "OPENAI_BASE_URL"]
    cold, _ = run("node", HERE / "client.mjs", flags=flags)
    assert (len(set(json.loads(cold))), server.take_count()) == (6, 6)
    warm, report = run("node", HERE / "client.mjs", flags=flags)
    assert (warm, counts(report), server.calls) == (cold, (6, 0), [])
    assert not any(b"-secret" in content for content in tree("store").values())
    with api.session(replay=True):  # Python has the same keys.
        assert "".join(clients.openai_chat(server.root, False))[:9] in cold
    run("node", HERE / "client.mjs", flags=[*flags, "--replay", "--model-version", "2"], status=2)
    assert server.calls == []


@pytest.mark.parametrize("first", [[], ["--no-http"]])
def test_python_behind_the_proxy_counts_once_and_shares_its_keys(server, first):
    flags = ["--proxy", f"OPENAI_BASE_URL={server.url}/", *first]
    assert counts(run(sys.executable, "-c", POST, flags=flags, env={"OPENAI_BASE_URL": ""})[1]) == (
        0,
        1,
    )
    assert counts(run(sys.executable, "-c", POST)[1]) == (1, 0)
    assert not [name for name in server.calls[0].headers if "evalcache" in name]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("UNSET_URL", "UNSET_URL is not set"),
        ("http://user:secret@127.0.0.1", "takes a variable"),
        ("A=ftp://user:secret@127.0.0.1", "http or https"),
    ],
)
def test_a_bad_proxy_option_stops_it_at_once(option, message):
    done = evalcache("run", "--proxy", option, "--", "echo", "ran")
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True)
    assert "secret" not in done.stderr


@pytest.fixture
def through_proxy(server, scratch):
    """Yields the proxy's URL for the server's root, and its run."""
    opened = proxy.open_proxy([f"ROOT={server.root}"])
    with proxy.serving(opened, run := another_job()):
        yield opened.variables["ROOT"], run
    run.flush()


@pytest.mark.parametrize("client", clients.CLIENTS[:-3])
@pytest.mark.parametrize("stream", [False, True])
def test_what_the_proxy_stores_hits_in_python(server, scratch, client, stream):
    opened = proxy.open_proxy([f"ROOT={server.root}"])
    run = another_job()
    with proxy.serving(opened, run):
        first = "".join(clients.ask(client, opened.variables["ROOT"], stream))
    run.flush()
    with api.session(replay=True):
        assert "".join(clients.ask(client, server.root, stream)) == first


def test_the_proxy_forwards_only_under_its_path_and_passes_other_traffic(server, through_proxy):
    url, _ = through_proxy
    host = url.rpartition("/")[0]
    session = requests.Session()
    for wrong in (
        f"{host}/v1/models",
        f"{host}/{'0' * 32}/v1",
        f"{url}/../x",
        f"{url}/%2e%2e/x",
        f"{url}@x",
    ):
        request = requests.Request("GET", host).prepare()
        request.url = wrong
        assert session.send(request).status_code == 404
    assert server.calls == []
    numbers = [requests.get(f"{url}/v1/models?a=%2F").json()["number"] for _ in range(2)]
    assert (numbers, server.calls[0].path) == ([0, 1], "/v1/models?a=%2F")
    requests.post(f"{url}/v1/files", data=b"\xff" * 3_000_000)
    assert server.calls[-1].body == b"\xff" * 3_000_000


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_breaks_off_does_so_behind_the_proxy_too(server, through_proxy, stream):
    url, run = through_proxy
    server.faults = ["cut"]
    with pytest.raises(requests.RequestException):
        requests.post(f"{url}/v1/chat/completions", json=BODY | {"stream": stream})
    requests.post(f"{url}/v1/chat/completions", json=BODY | {"stream": stream})
    run.flush()
    assert list(api.Store().to_dataframe().draw) == [0]
