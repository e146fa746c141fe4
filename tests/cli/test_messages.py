"""What a new user reads: help, errors and progress."""

import itertools
import re
import sys
import types

import pytest
import typer

import evalcache
from evalcache import terminal
from evalcache.cli.app import app
from tests.support.commands import evalcache as installed
from tests.support.stores import command, recomputed

COMMANDS = typer.main.get_command(app).commands
ASK = "from tests.support.stores import recomputed; recomputed(None, range(3))"


def test_help_puts_every_command_under_a_job_and_names_the_main_limit():
    status, text = command("--help")
    assert (status, "Other commands" in text, "unverified" in text) == (0, False, True)
    assert sorted(re.findall(r"^  ([a-z]+)  +[A-Z]", text, re.M)) == sorted(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_s_help_explains_each_option_once(name):
    options = [each for each in COMMANDS[name].params if each.param_type_name == "option"]
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", command(name, "--help")[1], re.M)
    assert sorted(listed) == sorted(["--help", *(option.opts[0] for option in options)])
    assert [option.name for option in options if not option.help] == []


@pytest.mark.parametrize(
    "script",
    [
        f"{sys.executable} -c '{ASK}'",
        f"{sys.executable} -c '{ASK}' & {sys.executable} -c '{ASK}' && exit 1; wait; exit 2",
    ],
    ids=["one process", "two processes"],
)
def test_an_error_is_told_once(script):
    done = installed("run", "--replay", "--", "sh", "-c", script)
    assert (done.returncode, done.stderr.count("run without --replay")) == (2, 1)


def test_an_error_that_a_session_raises_is_not_printed_too(capsys):
    with pytest.raises(evalcache.ReplayMissError), evalcache.session(replay=True):
        recomputed(None, range(3))
    assert "run without --replay" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", ["verify", "export all.jsonl", "merge store --store other", "pack paper paper.zip"]
)
@pytest.mark.parametrize("seconds_for_a_step", [0, 60])
def test_only_long_work_shows_progress(words, seconds_for_a_step, monkeypatch):
    with evalcache.session(tag="paper"):
        recomputed(None, range(3))
    clock = types.SimpleNamespace(monotonic=itertools.count(0, seconds_for_a_step).__next__)
    monkeypatch.setattr(terminal, "time", clock)
    status, output = command(*words.split())
    assert (status, "evalcache: 3 of 3 rows" in output) == (0, bool(seconds_for_a_step))


def test_a_killed_command_is_said_to_resume():
    done = installed("run", "--", "sh", "-c", "kill -9 $$")
    assert (done.returncode, "Run it again, and it resumes" in done.stderr) == (-9, True)


@pytest.mark.parametrize(
    ("words", "missing"),
    [
        (["run"], "argument 'COMMAND'"),
        (["show"], "argument 'KEY'"),
        (["pack", "paper"], "argument 'FILE.zip'"),
        (["leaks"], "option '--train'"),
    ],
)
def test_a_missing_value_is_named(words, missing):
    status, text = command(*words)
    assert (status, text.splitlines()[-1]) == (2, f"Error: Missing {missing}.")


def test_help_explains_an_argument_and_shows_a_default_plainly():
    text = command("run", "--help")[1]
    assert "COMMAND: Your usual command" in text
    assert " [default: 0]" in text
