"""A run's processes and threads all go through its one owner, or say what they do instead."""

import contextlib
import json
import multiprocessing.pool
import os
import queue
import resource
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

import evalcache
from evalcache import Model, Request, Store
from evalcache.hooks.sessions import current
from evalcache.store.files import LocalFiles
from tests.support.commands import EVALCACHE, counts, environment, execute, run_ok
from tests.support.commands import evalcache as cli
from tests.support.stores import as_json, segments
from tests.support.stores import command as store_command

HERE = "from tests.owner.test_processes import *\n"


def ask(url, text="q", temperature=1):
    body = {"model": "m", "messages": [{"role": "user", "content": text}]}
    reply = requests.post(f"{url}/chat/completions", json=body | {"temperature": temperature})
    return reply.json()["choices"][0]["message"]["content"] if reply.ok else reply.status_code


def answer_as(text):
    return Store().get_or_compute(Model("m"), [Request("q")], lambda _: [text])[0]


def sweep(way):
    """One pool for the sessions of two checkpoints, a replay, and the time between them."""
    context, results = multiprocessing.get_context(way), []
    with ProcessPoolExecutor(1, context) as pool:
        for version, replay in (("step1", False), ("step2", False), ("step1", True)):
            with evalcache.session(model_version=version, replay=replay) as session:
                answer = pool.submit(answer_as, "paid" if replay else version).result()
            results.append([answer, *counts(session.report)])
        with evalcache.session(model_version="step3", replay=True):
            results.append(type(pool.submit(answer_as, "paid").exception()).__name__)
        results.append(pool.submit(answer_as, "unversioned").result())
    print(json.dumps(results))


@pytest.mark.parametrize("prefix", [[], [EVALCACHE, "run", "--"]], ids=["alone", "in a run"])
@pytest.mark.parametrize("way", ["fork", "spawn"])
def test_a_pool_follows_its_parent_from_session_to_session(way, prefix):
    done = execute(*prefix, sys.executable, "-c", f"{HERE}sweep({way!r})")
    assert done.returncode == 0, done.stderr
    steps = [["step1", 0, 1], ["step2", 0, 1], ["step1", 1, 0]]
    assert json.loads(done.stdout) == [*steps, "ReplayMissError", "unversioned"]


def test_another_process_that_outlives_its_session_is_not_taken_for_the_next_model():
    script = f"{HERE}for line in sys.stdin: print(answer_as(line.strip()), flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}

    def tell(text):
        child.stdin.write(f"{text}\n")
        return child.stdout.readline().strip()

    with evalcache.session(model_version="step1"):
        paths = f"{os.environ['PYTHONPATH']}{os.pathsep}{environment()['PYTHONPATH']}"
        child = subprocess.Popen(
            [sys.executable, "-c", script], env=environment(PYTHONPATH=paths), **pipes
        )
        assert tell("first") == "first"
    with child:
        with evalcache.session(model_version="step2") as session:
            assert (tell("second"), answer_as("own")) == ("second", "own")
        assert "another model version" in session.report["warnings"][0]
        with evalcache.session(model_version="step1"):
            assert tell("third") == "first"


def answer_in_a_pool_and_wait(url):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(ask, [(url, f"q{number}") for number in range(24)])
    print("answered", flush=True)
    time.sleep(120)


def test_the_answers_of_finished_workers_survive_a_kill_of_everything(api_server):
    script = f"{HERE}answer_in_a_pool_and_wait({api_server.url!r})"
    command = [EVALCACHE, "run", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        deadline = time.monotonic() + 60
        while len(Store().to_dataframe()) < 24 and time.monotonic() < deadline:
            time.sleep(0.1)
        run.kill()
    assert as_json("verify")["rows"] == 24


def ask_with_no_room_for_files(url):
    """Such a process can no more write a file than one whose temporary folder is full."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    for number in range(40):
        ask(url, f"q{number}")


def test_a_process_that_can_write_no_file_is_counted_packed_and_refused(api_server):
    command = [sys.executable, "-Bc", f"{HERE}ask_with_no_room_for_files({api_server.url!r})"]
    assert cli("run", "--replay", "--", *command).returncode == 2
    report = run_ok(*command)
    assert (report["requests"], len(api_server.requests)) == (40, 40)
    assert "40 " in store_command("pack", report["run"], "run.zip")[1]


def test_a_run_that_cannot_be_recorded_has_no_receipt_and_says_why(monkeypatch, capsys):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(LocalFiles, "put", full)
    with evalcache.session() as session:
        answer_as("a")
    assert (session.report["receipt"], session.report["stored"]) == (None, 1)
    assert "has no receipt, because" in (shown := capsys.readouterr().err)
    assert ("No space left" in shown, "  receipt" in shown) == (True, False)


def test_only_the_user_can_open_the_socket_and_nothing_is_left_of_it(tmp_path_factory):
    script = f"{HERE}print(at := current().address, os.stat(os.path.dirname(at)).st_mode)"
    deep = tmp_path_factory.mktemp("d" * 20) / ("eep" * 40)
    deep.mkdir()
    address, mode = cli(
        "run", sys.executable, "-c", script, env={"TMPDIR": str(deep)}
    ).stdout.split()
    assert (stat.S_IMODE(int(mode)), Path(address).parent.exists()) == (0o700, False)


def ask_until_stopped(url, where):
    def loop():
        while True:
            with contextlib.suppress(Exception):
                print(ask(url), flush=True)
            time.sleep(0.05)

    if where == "a thread":
        ThreadPoolExecutor(1).submit(loop).result()
    loop()


@pytest.mark.parametrize("where", ["the main thread", "a thread"])
def test_the_grandchild_of_a_killed_owner_stops_loudly_and_pays_no_more(api_server, where):
    Path("script.py").write_text(f"{HERE}ask_until_stopped({api_server.url!r}, {where!r})")
    command = [EVALCACHE, "run", "--", "sh", "-c", f"{sys.executable} script.py; true"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), **pipes) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGKILL)
        run.wait()
        paid = len(api_server.requests)
        assert "owns this run was killed" in run.communicate(timeout=60)[1]
    assert len(api_server.requests) <= paid + 1


def on_another_machine(script, *flags):
    """The run's settings reach the script, but name a machine that is not its own."""
    edit = (
        "import json, os, sys; run = json.loads(os.environ['EVALCACHE_RUN']) | {'host': 'other'}\n"
        "os.environ['EVALCACHE_RUN'] = json.dumps(run)\n"
        "os.execv(sys.executable, [sys.executable, '-c', sys.argv[1]])"
    )
    return cli("run", *flags, "--", sys.executable, "-c", edit, HERE + script)


def test_a_process_that_cannot_reach_its_owner_copies_no_sample_and_spends_under_no_guard(
    api_server,
):
    api_server.number_answers()
    both = f"print(ask({api_server.url!r}, 'greedy', 0), ask({api_server.url!r}), sep='|')"
    first, second = (on_another_machine(both) for _ in "12")
    assert (first.stdout, second.stdout) == ("greedy #0|q #1\n", "greedy #0|q #2\n")
    assert first.stderr.count("cannot reach the owner of its run") == 1
    assert as_json("verify")["rows"] == 3
    for guard in ("--replay", "--max-misses=9"):
        assert on_another_machine(both, guard).stdout == "greedy #0|400\n"
    assert len(api_server.requests) == 3


def test_a_background_process_goes_on_by_itself_when_the_command_has_ended(api_server):
    Path("script.py").write_text(
        f"{HERE}ask({api_server.url!r}, 'early'); at = current().address; Path('asked').touch()\n"
        "while os.path.exists(at): time.sleep(0.02)\n"
        f"print(ask({api_server.url!r}, 'late'))"
    )
    words = f"{sys.executable} script.py & until [ -e asked ]; do sleep 0.1; done"
    done = cli("run", "--", "sh", "-c", words)
    assert (done.stdout, "cannot reach the owner" in done.stderr) == ("LATE\n", True)
    assert sorted(Store().to_dataframe()["query"]) == ["early", "late"]


def test_a_process_s_answers_are_in_the_store_when_it_has_ended(api_server):
    words = f"{sys.executable} -c \"{HERE}ask('{api_server.url}')\" && evalcache ls --json"
    assert json.loads(cli("run", "--", "sh", "-c", words).stdout)["models"][0]["rows"] == 1


def judge_while_a_model_computes(url, calls):
    """Return the judge's answers. Its thread is the program's, and not the model's."""
    computing, answers = threading.Event(), queue.Queue()

    def judge():
        computing.wait(60)
        answers.put([ask(url, f"grade {number}") for number in range(calls)])

    def compute(asked):
        computing.set()
        return [answers.get(timeout=60)]

    threading.Thread(target=judge).start()
    return Store().get_or_compute(Model("m"), [Request("q")], compute)[0]


def test_a_judge_s_thread_is_held_to_the_budget_while_a_model_computes(api_server):
    with pytest.raises(evalcache.EvalcacheError, match="allows 2"), evalcache.session(max_misses=2):
        judge_while_a_model_computes(api_server.url, 20)
    assert len(api_server.requests) == 1


def test_such_a_judge_s_answers_are_stored(api_server):
    with evalcache.session():
        grades = judge_while_a_model_computes(api_server.url, 3)
    with evalcache.session(replay=True):
        assert [ask(api_server.url, f"grade {number}") for number in range(3)] == grades


@pytest.mark.parametrize("helper", ["new threads", "an old pool"])
def test_a_model_s_own_threads_are_not_counted_twice(api_server, helper):
    def compute(asked):
        if helper == "an old pool":
            return list(old_pool.map(lambda request: ask(api_server.url, request.query), asked))
        with multiprocessing.pool.ThreadPool(2) as pool:
            return pool.map(lambda request: ask(api_server.url, request.query), asked)

    with ThreadPoolExecutor(1) as old_pool, evalcache.session(max_misses=3) as session:
        old_pool.submit(print).result()
        answers = Store().get_or_compute(Model("m"), list(map(Request, "abc")), compute)
    assert (answers, counts(session.report), len(segments("store"))) == (list("ABC"), (0, 3), 1)


def test_a_model_s_queue_worker_gets_no_copy_from_the_http_cache(api_server):
    api_server.number_answers()
    jobs, answers = queue.Queue(), queue.Queue()

    def work():
        for _ in iter(jobs.get, None):
            answers.put(ask(api_server.url))

    def compute(asked):
        return [jobs.put(request) or answers.get(timeout=60) for request in asked]

    threading.Thread(target=work, daemon=True).start()
    for repeats in (1, 2):
        with evalcache.session():
            samples = Store().get_or_compute(Model("m"), [Request("q")] * repeats, compute)
    jobs.put(None)
    assert len(set(samples)) == 2


def test_a_fork_does_not_take_its_parent_s_run_for_its_own():
    with evalcache.session() as session:
        if not (child := os.fork()):
            os._exit(answer_as("forked") != "forked" or current().is_owned_here)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    assert (session.report["stored"], answer_as("again")) == (1, "forked")


def test_a_worker_that_is_killed_in_a_call_leaves_its_draw_to_the_retry(api_server):
    asked, released = threading.Event(), threading.Event()
    api_server.answer = lambda body: (
        "a" if asked.is_set() else str((asked.set(), released.wait(60)))
    )
    with evalcache.session():
        worker = multiprocessing.get_context("fork").Process(target=ask, args=[api_server.url])
        worker.start()
        asked.wait(60)
        worker.kill()
        worker.join()
        assert ask(api_server.url) == "a"
    released.set()
    with evalcache.session(replay=True):
        assert ask(api_server.url) == "a"


def test_an_answer_that_comes_after_its_session_is_stored_and_counted_in_the_run(api_server):
    asked, released = threading.Event(), threading.Event()
    api_server.answer = lambda body: str((asked.set(), released.wait(60)))
    with evalcache.session() as outer, ThreadPoolExecutor(1) as pool:
        with evalcache.session():
            call = pool.submit(ask, api_server.url)
            asked.wait(60)
        released.set()
        call.result()
        assert len(segments("store")) == 1
    assert outer.report["stored"] == 1


def test_a_thread_that_outlives_the_main_thread_is_cached(api_server):
    script = f"""if True:
        import asyncio, threading, httpx, anyio._backends._asyncio
        async def ask():
            async with httpx.AsyncClient() as client:
                body = dict(model="m", messages=[dict(role="user", content="q")])
                await client.post("{api_server.url}/chat/completions", json=body)
        def later():
            threading.main_thread().join()
            asyncio.run(ask())
        threading.Thread(target=later).start()
    """
    assert [counts(run_ok(sys.executable, "-c", script)) for _ in "12"] == [(0, 1), (1, 0)]


def answer_when_told(pipe):
    pipe.send(answer_as(pipe.recv()))


def test_a_process_that_is_in_no_pool_does_not_answer_for_the_next_model():
    ours, theirs = multiprocessing.Pipe()
    with evalcache.session(model_version="step1"):
        multiprocessing.get_context("fork").Process(target=answer_when_told, args=[theirs]).start()
    with evalcache.session(model_version="step2"):
        ours.send("of step 1")
        assert (ours.recv(), answer_as("of step 2")) == ("of step 1", "of step 2")


def answer_in_a_subprocess(text):
    done = subprocess.run([sys.executable, "-c", f"{HERE}print(answer_as({text!r}))"], stdout=-1)
    return done.stdout.decode().strip()


def sweep_with_subprocesses():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        for version, replay in (("step1", False), ("step2", False), (None, True)):
            with evalcache.session(model_version=version, replay=replay):
                print(repr(pool.apply(answer_in_a_subprocess, [version or "paid"])))


def test_a_worker_s_own_child_gets_no_other_model_s_answer_and_is_held_to_a_replay():
    done = cli("run", sys.executable, "-c", f"{HERE}sweep_with_subprocesses()")
    assert done.stdout.split() == ["'step1'", "'step2'", "''"]


def ask_from_many_threads(url, worker):
    with ThreadPoolExecutor(12) as pool:
        return list(pool.map(lambda number: ask(url, f"{worker} {number}"), range(24)))


def test_more_askers_than_the_owner_has_file_descriptors_all_get_through(api_server):
    jobs = f"[({api_server.url!r}, n) for n in range(12)]"
    pool = "multiprocessing.get_context('fork').Pool(12)"
    Path("script.py").write_text(f"{HERE}{pool}.starmap(ask_from_many_threads, {jobs})")
    done = execute("sh", "-c", "ulimit -n 80; evalcache run --report report.json python script.py")
    report = json.loads(Path("report.json").read_text())
    assert (done.returncode, report["stored"], report["warnings"]) == (0, 288, [])


def test_a_stream_that_is_read_raw_from_a_deleted_folder_is_stored(server):
    body = {"model": "m", "messages": [{"role": "user", "content": "q"}], "stream": True}
    with evalcache.session() as session:
        Path("gone").mkdir()
        os.chdir("gone")
        Path.cwd().rmdir()
        assert list(requests.post(f"{server.url}/chat/completions", json=body, stream=True).raw)
    assert session.report["stored"] == 1
