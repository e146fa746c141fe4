"""evalcache is installed once, and works in the user's environments, which do not have it."""

import json
import shutil
import socket
import ssl
import subprocess
import sys
import sysconfig
import threading
import venv
from pathlib import Path

import pytest

from evalcache.owner.http import proxy
from tests.identity.test_disclosures import vllm
from tests.owner.test_processes import HERE
from tests.support import openai_server
from tests.support.commands import OFFLINE, ROOT, counts, evalcache, run_ok
from tests.support.stores import another_job, as_json
from tests.support.stores import command as store_command

OLD_PYTHON = ROOT / ".tools" / "python" / "bin" / "python3.9"
needs_old_python = pytest.mark.skipif(not OLD_PYTHON.exists(), reason=".ci/run installs Python 3.9")
NO_PATH = {"PYTHONPATH": ""}
BODY = {"model": "m", "messages": [{"role": "user", "content": "q"}]}


def environment_without(*names):
    """Make a Python that has this one's packages, but neither evalcache nor those named."""
    venv.create("bare")
    [packages] = Path("bare").glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        is_left_out = "evalcache" in path.name or path.name.partition("-")[0] in names
        if not is_left_out and not (packages / path.name).exists():
            (packages / path.name).symlink_to(path)
    return "bare/bin/python"


def run(*command, flags=(), env=NO_PATH):
    done = evalcache("run", "--report", "report.json", *flags, "--", *command, env=env)
    return done, json.loads(Path("report.json").read_text())


@needs_old_python
def test_a_script_in_python_3_9_runs_cold_warm_and_replayed(server):
    command = [OLD_PYTHON, Path(__file__).with_name("bare_client.py"), server.url]
    cold, report = run(*command)
    assert (len(set(json.loads(cold.stdout))), report["stored"], server.take_count()) == (8, 8, 8)
    assert as_json("runs")["runs"][0]["versions"]["python"].startswith("3.9.")
    assert store_command("pack", report["run"], "run.zip")[0] == 0
    for flags in ([], ["--store", "empty", "--from", "run.zip", "--replay"]):
        again, report = run(*command, flags=flags)
        assert (again.stdout, counts(report), server.calls) == (cold.stdout, (8, 0), [])
    refused, _ = run(*command, flags=["--replay", "--store", "empty"])
    assert (refused.returncode, "ClientResponseError" in refused.stderr) == (2, True)
    assert server.calls == []


@needs_old_python
def test_such_a_script_sends_nothing_under_a_guard_if_it_cannot_reach_its_owner(server):
    elsewhere = 'EVALCACHE_RUN=$(echo $EVALCACHE_RUN | sed \'s/"host": "/&other/\') exec "$@"'
    client = [OLD_PYTHON, Path(__file__).with_name("bare_client.py"), server.url]
    command = ["sh", "-c", elsewhere, "sh", *client]
    assert "it refuses all but downloads" in run(*command, flags=["--max-misses=99"])[0].stderr
    assert server.calls == []
    assert run(*command)[0].stderr.count("Its calls are sent, and not cached") == 1
    assert server.take_count() == 8


@needs_old_python
def test_a_harness_in_a_python_that_is_too_old_is_stopped_before_inference():
    Path("lm_eval").mkdir()
    Path("lm_eval/evaluator.py").write_text("print('inference')")
    done, _ = run(OLD_PYTHON, "-c", "import lm_eval.evaluator")
    assert (done.returncode, done.stdout, "Python 3.10 or later" in done.stderr) == (2, "", True)


def test_a_harness_that_cannot_have_our_libraries_is_stopped_with_the_install_command():
    Path("lm_eval").mkdir()
    Path("lm_eval/evaluator.py").write_text("print('inference')")
    Path("blake3.py").write_text("raise ImportError('built for another Python')")
    done, _ = run(environment_without(), "-c", "import lm_eval.evaluator")
    assert (done.returncode, done.stdout) == (2, "")
    assert "bare/bin/python -m pip install blake3 msgspec" in done.stderr


def test_the_python_api_is_lent_to_a_bare_environment_and_opens_no_store_there():
    venv.create("bare")
    script = (
        "import sys; from evalcache import Model, Request, Store, session\n"
        "with session(model_version='1'):\n"
        "    Store().get_or_compute(Model('m'), [Request('q')], lambda asked: ['a'])\n"
        "assert not [name for name in sys.modules if name.startswith('evalcache.store')]"
    )
    runs = [run("bare/bin/python", "-c", script) for _ in ("cold", "warm")]
    assert [(done.returncode, *counts(report)) for done, report in runs] == [(0, 0, 1), (0, 1, 0)]


@pytest.mark.slow
def test_an_adapter_is_lent_to_a_harness_s_environment_and_opens_no_store_there(api_server):
    python = environment_without("blake3", "msgspec", "cachetools")
    Path("script.py").write_text(
        "import sys, inspect_ai; from inspect_ai.dataset import Sample\n"
        "from inspect_ai.model import get_model\n"
        f"model = get_model('openai-api/local/m', base_url={api_server.url!r}, api_key='dummy')\n"
        "inspect_ai.eval(inspect_ai.Task([Sample('q')]), model=model, display='none')\n"
        "assert not [name for name in sys.modules if name.startswith('evalcache.store')]"
    )
    runs = [run(python, "script.py", env={"PYTHONPATH": str(OFFLINE)}) for _ in ("cold", "warm")]
    assert [(done.returncode, *counts(report)) for done, report in runs] == [(0, 0, 1), (0, 1, 0)]


@pytest.mark.parametrize("where", ["on PYTHONPATH", "installed"])
def test_another_copy_of_evalcache_in_the_environment_gives_way(server, where):
    python, variables = environment_without(), {"PYTHONPATH": str(Path("copy").absolute())}
    shutil.copytree(ROOT / "evalcache", "copy/evalcache")
    if where == "installed":
        [packages], variables = Path("bare").glob("lib/*/site-packages"), NO_PATH
        (packages / "old.pth").write_text(
            f"{Path('copy').absolute()}\nimport evalcache.hooks.start"
        )
        Path("copy/evalcache/__init__.py").write_text("__version__ = '0.0'")
    script = f"import requests; requests.post('{server.url}/chat/completions', json={BODY})"
    runs = [run(python, "-c", script, env=variables) for _ in ("cold", "warm")]
    assert [(done.returncode, *counts(report)) for done, report in runs] == [(0, 0, 1), (0, 1, 0)]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not on PATH")
def test_the_owner_asks_a_server_what_it_serves_with_the_client_s_own_certificates():
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", "key.pem", "-out", "cert.pem"]
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files]
    subprocess.run(make, check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="cert.pem")
    tls.load_cert_chain("cert.pem", "key.pem")
    tls.verify_mode = ssl.CERT_REQUIRED
    with openai_server.Server() as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        script = (
            "import httpx, ssl; tls = ssl.create_default_context(cafile='cert.pem')\n"
            "tls.load_cert_chain('cert.pem', 'key.pem')\n"
            f"httpx.post('https{server.url[4:]}/chat/completions', json={BODY}, verify=tls)"
        )
        seen = []
        for pages in (vllm(), vllm(), vllm("org/other")):
            server.pages = pages
            seen.append(counts(run_ok(sys.executable, "-c", script)))
        server.shutdown()
    assert seen == [(0, 1), (1, 0), (0, 1)]


def test_a_new_process_of_a_run_probes_the_server_again(api_server):
    api_server.pages, api_server.odds = vllm(), {"a": -1.0}
    api_server.on_post = lambda body: api_server.odds.update(a=-2.0)
    Path("ask.py").write_text(f"{HERE}ask({api_server.url!r}, 'q', 0)")
    push = f"import http.client as h; c = h.HTTPConnection('127.0.0.1', {api_server.server_port})"
    Path("push.py").write_text(f"{push}; c.request('POST', '/load', '{{}}'); c.getresponse()")
    report = run_ok("sh", "-c", "python ask.py && python push.py && python ask.py")
    assert len(report["models"]) == 2


def test_the_proxy_tells_a_client_that_waits_to_go_on(server):
    opened, body = proxy.open_proxy([f"URL={server.url}"]), json.dumps(BODY).encode()
    path = "/" + opened.variables["URL"].rpartition("/")[2]
    head = f"POST {path}/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n"
    with (
        proxy.serving(opened, another_job()),
        socket.create_connection(opened.listener.getsockname(), timeout=30) as client,
    ):
        client.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert client.recv(100).startswith(b"HTTP/1.1 200")
