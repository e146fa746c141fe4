"""Under a guard, what evalcache does not know is refused or counted, whoever sends it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import pytest
import requests
from urllib3.util import Retry

import evalcache
from tests.support.commands import counts
from tests.support.commands import evalcache as cli
from tests.support.stores import recomputed

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not on PATH")

GUARDS = ["--replay", "--dry-run", "--max-misses=0", "--max-dollars=9"]
RAW = "s.sendall(b'POST /made/up HTTP/1.0\\r\\nContent-Length: 2\\r\\n\\r\\n{}'); s.recv(9)"
WITH_REQUESTS = "import requests; requests.post(URL, json={'prompt': 'q'})"
# Each sends one call to the made-up route at URL, on the server at PORT.
CLIENTS = {
    "requests": WITH_REQUESTS,
    "httpx, with PUT": "import httpx; httpx.put(URL, content=iter([b'q']))",
    "a GET with a body": "import httpx; httpx.request('GET', URL, json={})",
    "urllib": "import urllib.request as u; u.urlopen(URL, b'{}')",
    "http.client": (
        "import http.client as h; c = h.HTTPConnection('127.0.0.1', PORT)\n"
        "c.request('POST', '/made/up', '{}'); c.getresponse()"
    ),
    "http.client, a GET with a body": (
        "import http.client as h; c = h.HTTPConnection('127.0.0.1', PORT)\n"
        "c.request('GET', '/made/up', '{}'); c.getresponse()"
    ),
    "a socket": f"import socket; s = socket.create_connection(('localhost', PORT)); {RAW}",
    "asyncio's streams": (
        "import asyncio\nasync def ask():\n"
        "    reader, s = await asyncio.open_connection('127.0.0.1', PORT)\n"
        f"    {RAW.replace('sendall', 'write').replace('s.recv', 'await reader.read')}\n"
        "asyncio.run(ask())"
    ),
    "curl": "import subprocess; subprocess.run(['curl', '-s', '-d', '{}', URL])",
    "curl, after the script has set no_proxy": (
        "import os; os.environ.update(no_proxy='*', NO_PROXY='*')\nos.system(f'curl -s -d q {URL}')"
    ),
    "curl, with its own env": (
        "import subprocess; subprocess.run(['curl', '-s', '-d', '{}', URL], env={'no_proxy': '*'})"
    ),
    "Python, with its own env": (
        f"import subprocess, sys; code = f'URL = {{URL!r}}; ' + {WITH_REQUESTS!r}\n"
        "subprocess.run([sys.executable, '-c', code], env={})"
    ),
    "Python, with its own PYTHONPATH and no hooks": (
        "import os, sys; code = f'import urllib.request as u; u.urlopen({URL!r}, bytes(1))'\n"
        "os.system(f'PYTHONPATH=. {sys.executable} -S -c \"{code}\"')"
    ),
}


@pytest.fixture(autouse=True)
def any_method(server):
    handler = server.RequestHandlerClass
    server.RequestHandlerClass = type("Handler", (handler,), {"do_PUT": handler.do_POST})


def run(server, code, *flags):
    """Run a script that has one stored answer, and that swallows any error of its other call."""
    setting = f"URL, PORT = {server.root + '/made/up'!r}, {server.server_port}\n"
    stored = "from tests.support.stores import recomputed; recomputed(None, [0])\n"
    script = f"{setting}{stored}try: exec({code!r})\nexcept Exception: pass\nprint('score')"
    recomputed("store", [0])
    done = cli("run", "--report", "report.json", *flags, "--", sys.executable, "-c", script)
    return done, json.loads(Path("report.json").read_text())


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("guard", GUARDS)
def test_nothing_is_sent_under_a_guard(server, client, guard):
    done, report = run(server, CLIENTS[client], guard)
    assert server.calls == []
    assert f":{server.server_port}" in done.stderr.partition("--allow ")[2]
    if guard == "--dry-run":
        # A Python child ends at its own call, and leaves its parent to go on.
        assert (done.returncode, "score" in done.stdout) == (
            0,
            client == "Python, with its own env",
        )
    else:
        assert (done.returncode, report["receipt"]) == (2, None)


@pytest.mark.parametrize("client", CLIENTS)
def test_allow_lets_it_through_and_the_summary_says_so(server, client):
    done, report = run(server, CLIENTS[client], "--replay", "--allow", server.root[7:])
    assert (done.returncode, len(server.calls), bool(report["receipt"])) == (0, 1, True)
    assert (
        [each["calls"] for each in report["allowed"]],
        "let through: 1 call" in done.stderr,
    ) == ([1], True)


@pytest.mark.parametrize("client", ["requests", "http.client", "curl"])
def test_a_budget_counts_each_unknown_request_and_a_refusal_names_the_path(server, client):
    done, _ = run(server, f"for _ in range(9): exec({CLIENTS[client]!r})", "--max-misses=3")
    assert (done.returncode, len(server.calls)) == (2, 3)
    assert f"127.0.0.1:{server.server_port}/made/up" in done.stderr


def test_each_retry_of_urllib3_counts(server):
    server.faults, body = [500] * 9, {"model": "m", "messages": [{}]}
    retry = Retry(5, allowed_methods=None, status_forcelist=[500])
    with pytest.raises(evalcache.EvalcacheError, match="allows 2"), evalcache.session(max_misses=2):
        client = requests.Session()
        client.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        client.post(f"{server.url}/chat/completions", json=body)
    assert len(server.calls) == 2


@pytest.mark.parametrize(
    ("written", "is_allowed"),
    [
        ('"LocalHost"', True),
        ('["other.test, 127.0.0.1:PORT"]', True),
        ('["http://127.0.0.1:PORT/any/path"]', True),
        ('["127.0.0.1:1"]', False),
    ],
)
def test_the_config_allows_a_host_however_it_is_typed(server, written, is_allowed):
    Path("evalcache.toml").write_text(f"allow = {written.replace('PORT', str(server.server_port))}")
    assert run(server, WITH_REQUESTS, "--replay")[0].returncode == (0 if is_allowed else 2)


def test_allow_opens_neither_a_cached_route_nor_an_outer_guard(server):
    with (
        pytest.raises(evalcache.ReplayMissError),
        evalcache.session(replay=True, allow=["localhost"]),
    ):
        httpx.post(f"{server.url}/chat/completions", json={"model": "m", "messages": [{}]})
    with (
        pytest.raises(evalcache.ReplayMissError),
        evalcache.session(replay=True),
        evalcache.session(allow=["localhost"]),
    ):
        httpx.post(f"{server.root}/made/up")
    assert server.calls == []


@pytest.mark.parametrize("word", ["*.test", "http://user:secret@", "host:port"])
def test_what_is_no_host_is_refused_and_not_repeated(word):
    done = cli("run", "--allow", word, "--", "echo", "ran")
    assert (done.returncode, done.stdout, "secret" in done.stderr) == (2, "", False)


def test_no_http_does_not_open_a_guard(server):
    code = "import httpx; httpx.post(URL[:-8] + '/v1/chat/completions', json={'messages': [{}]})"
    assert (run(server, code, "--replay", "--no-http")[0].returncode, server.calls) == (2, [])


def test_downloads_and_a_job_s_own_sockets_work_in_a_replay(server):
    code = (
        "import http.client, httpx, requests, subprocess, urllib.request\n"
        "from multiprocessing.connection import Client, Listener\n"
        "requests.get(URL), httpx.get(URL), subprocess.run(['curl', '-sf', URL], check=True)\n"
        "urllib.request.urlopen(urllib.request.Request(URL, headers={'User-Agent': 'a'}))\n"
        "requests.post(URL[:-8] + '/api/datasets/lab/set/paths-info/main', data={'paths': 'a'})\n"
        "c = http.client.HTTPConnection('127.0.0.1', PORT)\n"
        "c.request('GET', '/'); c.getresponse()\n"
        "import urllib3; c = urllib3.connection.HTTPConnection('127.0.0.1', PORT)\n"
        "c.request('GET', '/'); c.getresponse(), subprocess.run(['curl', '-s', '--http2', URL])\n"
        "Client((listener := Listener(('127.0.0.1', 0))).address); print('connected')"
    )
    done, report = run(server, code, "--replay")
    assert (done.returncode, "connected" in done.stdout, len(server.calls)) == (0, True, 8)
    assert (bool(report["receipt"]), report["uncached"]) == (True, [])


def test_a_module_is_not_trusted_for_its_name(server):
    connect = f"import socket; s = socket.create_connection(('localhost', {server.server_port}))"
    Path("ray.py").write_text(f"{connect}; {RAW}")
    assert (run(server, "import ray", "--replay")[0].returncode, server.calls) == (2, [])


def test_a_script_that_waits_for_a_server_is_not_misled(server, capsys):
    with socket.socket() as closed, evalcache.session(max_misses=9):
        closed.bind(("127.0.0.1", 0))
        curl = ["curl", "-s", f"http://127.0.0.1:{closed.getsockname()[1]}/health"]
        assert subprocess.run(curl).returncode != 0
    with pytest.raises(evalcache.EvalcacheError), evalcache.session(max_misses=9):
        for _ in range(2):
            with socket.socket() as connection:
                assert connection.connect_ex(server.server_address)
        said = capsys.readouterr().err
    assert said.count("--allow") == 1


def test_a_tunnel_is_refused_even_with_budget_left_unless_it_is_allowed(server):
    code = "import subprocess; subprocess.run(['curl', '-s', '--proxytunnel', '-d', '{}', URL])"
    assert (run(server, code, "--max-misses=9")[0].returncode, server.calls) == (2, [])
    done, _ = run(server, code, "--max-misses=0", "--allow=localhost")
    assert (done.returncode, len(server.calls)) == (0, 1)


def test_native_code_on_a_known_route_is_told_of_the_proxy_option(server):
    code = (
        "import subprocess; subprocess.run(['curl', '-s', '-d', '{}', URL[:-8] + '/v1/messages'])"
    )
    for guard in ("--replay", "--max-misses=9"):
        assert "--proxy ANTHROPIC_BASE_URL" in run(server, code, guard)[0].stderr


def test_curl_is_served_through_the_proxy_option_in_a_replay(server):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "q"}]})
    command = ["sh", "-c", f"curl -sf -d '{body}' $URL/chat/completions"]
    flags = ["--proxy", f"URL={server.url}"]
    cold, again = (cli("run", *flags, *more, "--", *command) for more in ([], ["--replay"]))
    assert (again.returncode, again.stdout, len(server.calls)) == (0, cold.stdout, 1)


def test_the_guard_s_proxy_goes_through_the_user_s_own_and_python_keeps_that(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.root)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    script = "import os, subprocess; print(os.environ['http_proxy'], 'no_proxy' in os.environ)\n"
    script += "subprocess.run(['curl', '-s', '-o', os.devnull, 'http://files.invalid/a'])"
    done = cli("run", "--replay", "--", sys.executable, "-c", script)
    assert (done.stdout, server.calls[0].path) == (
        f"{server.root} False\n",
        "http://files.invalid/a",
    )


def test_a_session_guards_native_code_and_then_leaves_no_proxy_behind(server):
    curl = ["curl", "-s", "-o", os.devnull, "-d", "{}", f"{server.root}/made/up"]
    with pytest.raises(evalcache.ReplayMissError, match="/made/up"), evalcache.session(replay=True):
        subprocess.run(curl)
    subprocess.run(curl)
    assert len(server.calls) == 1


def test_a_cached_model_s_own_socket_is_not_refused_under_a_budget():
    def compute(asked):
        with socket.create_connection(listener.getsockname()) as connection:
            return [connection.recv(1).decode()]

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        evalcache.session(max_misses=1) as session,
    ):
        threading.Thread(target=lambda: listener.accept()[0].send(b"a")).start()
        store, asked = evalcache.Store(), [evalcache.Request("q")]
        assert store.get_or_compute(evalcache.Model("m"), asked, compute) == ["a"]
    assert counts(session.report) == (0, 1)


def test_a_budget_that_the_python_api_has_run_into_leaves_no_receipt():
    with evalcache.session(max_misses=1) as session:
        recomputed(None, [0])
        with pytest.raises(evalcache.EvalcacheError):
            recomputed(None, [1])
    assert session.report["receipt"] is None


def test_an_ordinary_run_lists_what_it_did_not_cache_without_secrets(server, capsys):
    host = server.root[7:]
    with evalcache.session() as session:
        for _ in range(2):
            requests.post(f"http://me:hunter2@{host}/v3/ask?key=hunter2", json={"prompt": "q"})
        httpx.post(f"{server.root}/hooks/T0A1B2/xoxb-12345678-Zq9hunter2/send", json={"text": "hi"})
        httpx.post(f"{server.root}/hooks/opensesame/qwhzkdpvbnm/send", json={"text": "hi"})
        httpx.get(f"{server.root}/file")
    assert session.report["uncached"] == [
        {"host": host, "path": "/v3/ask", "calls": 2},
        {"host": host, "path": "/hooks/*/*/send", "calls": 2},
    ]
    shown = capsys.readouterr().err
    assert (f"not cached: 2 calls to {host}/v3/ask" in shown, "/hooks" in shown) == (True, False)


@pytest.mark.slow
def test_a_store_in_s3_is_not_held_to_the_guard(s3_store):
    with evalcache.session(store=s3_store, max_misses=2) as session:
        recomputed(None, range(2))
    assert (session.report["stored"], session.report["uncached"]) == (2, [])
