import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.commands import EVALCACHE, counts, environment, evalcache, execute, run_ok

ASK = "from tests.support.stores import recomputed; recomputed(None, range(3))"


def python(code, *flags, **options):
    return evalcache("run", *flags, "--", sys.executable, "-c", code, **options)


def start(code, **options):
    command = [EVALCACHE, "run", "--", sys.executable, "-uc", code]
    # A shell that starts the tests in the background makes them ignore SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, **options)
    return process, process.stdout.readline()


def test_stdin_stdout_arguments_and_status_pass_through():
    done = evalcache("run", "--", "sh", "-c", 'cat; echo "$1"; exit 7', "sh", "--off", input="in ")
    assert (done.stdout, done.returncode) == ("in --off\n", 7)


def test_it_says_when_no_request_reached_it():
    assert "no request reached the cache" in evalcache("run", "true").stderr
    assert not Path("store").exists()


def test_the_report_adds_up_all_processes_of_a_shell_script():
    report = run_ok("sh", "-c", f"python -c '{ASK}' && cd / && python -c '{ASK}'")
    assert (*counts(report), report["stored"]) == (3, 3, 3)


def test_the_summary_is_on_stderr_and_names_stay_text():
    code = (
        "from evalcache import *; Store().get_or_compute(Model('\\x1b[2J'), [Request('q')], list)"
    )
    done = python(code.replace("list", "lambda asked: [1]"))
    assert done.stdout == ""
    assert "1 request: 0 hits, 1 miss, 1 stored, 0 failed" in done.stderr
    assert "model \\x1b[2J (identity unverified)" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    code = f"import signal, time; signal.signal({number}, lambda *_: exit(42))"
    process, _ = start(code + "; print(); time.sleep(20)", start_new_session=True)
    process.send_signal(number)
    assert process.wait(30) == 42


def test_ctrl_c_arrives_once():
    code = (
        "import signal, sys, time; seen = []; signal.signal(2, lambda *_: seen.append(1))\n"
        "print(); signal.pause(); time.sleep(0.5); sys.exit(len(seen))"
    )
    keyboard, terminal = pty.openpty()
    name = os.ttyname(terminal)
    process, _ = start(
        code, start_new_session=True, preexec_fn=lambda: os.close(os.open(name, os.O_RDWR))
    )
    time.sleep(0.2)
    os.write(keyboard, b"\x03")
    assert process.wait(30) == 1


def test_death_by_signal_passes_through_after_the_report():
    done = python(f"{ASK}; import os; os.kill(os.getpid(), 9)", "--report", "report.json")
    assert done.returncode == -9
    assert json.loads(Path("report.json").read_text())["stored"] == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs a parent-death signal")
def test_kill_9_takes_the_command_along():
    process, _ = start("import time; print(); time.sleep(60); print('survived')")
    process.kill()
    assert process.communicate(timeout=30)[0] == b""


def test_an_existing_sitecustomize_still_runs():
    Path("theirs").mkdir()
    Path("theirs/sitecustomize.py").write_text("print('theirs ran'); MARK = 5")
    code = "import sitecustomize; print(sitecustomize.MARK)"
    done = python(code, env={"PYTHONPATH": str(Path("theirs").absolute())})
    assert done.stdout.splitlines() == ["theirs ran", "theirs ran", "5"]


def test_a_python_that_uses_no_harness_loads_almost_nothing():
    code = "import sys; print(*sys.modules)"
    plain = set(execute(sys.executable, "-c", code).stdout.split())
    added = set(python(code).stdout.split()) - plain
    assert added == {"evalcache", "evalcache.hooks", "evalcache.hooks.start"}


BEFORE_THE_COMMAND = (
    "import os, subprocess; from evalcache.cli.app import app\n"
    "subprocess.Popen = lambda *args, **options: os._exit(0); app(['run', 'true'])"
)


@pytest.mark.parametrize(
    "words", [(EVALCACHE, "--help"), (sys.executable, "-c", BEFORE_THE_COMMAND)]
)
def test_help_and_the_start_of_a_command_wait_for_nothing_heavy(words):
    imported = execute(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}, check=True).stderr
    assert "typer" in imported
    assert not [name for name in ("torch", "pandas", "pyarrow", "lighteval") if name in imported]


@pytest.fixture
def unknown_lighteval():
    Path("lighteval").mkdir()
    Path("lighteval/__init__.py").touch()
    Path("lighteval/pipeline.py").write_text("print('inference')")


@pytest.mark.parametrize("prefix", ["", "PYTHONPATH=."])
def test_a_harness_whose_seams_moved_is_stopped_before_inference(unknown_lighteval, prefix):
    done = evalcache("run", "--", "sh", "-c", f"{prefix} python -c 'import lighteval.pipeline'")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Cannot attach to this lighteval" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_replay_miss_is_a_sentence():
    done = python(ASK, "--replay")
    assert done.returncode == 2
    assert "run without --replay" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "no-such-program"], "Cannot run no-such-program"),
        (["--replay", "--off", "--", "echo", "ran"], "Give one of them"),
        (["--report", "file/report.json", "--", "echo", "ran"], "Cannot write the report"),
        (["--store", "file", "--", "echo", "ran"], "Cannot use the store"),
        (["--checkpoint-every", "-1", "--", "echo", "ran"], "--checkpoint-every takes"),
    ],
)
def test_a_bad_option_stops_it_at_once(arguments, message):
    Path("file").touch()
    done = evalcache("run", *arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
