"""Records, receipts, tags, other people's stores, and the project's file."""

import json
import os
import sys
import time
from pathlib import Path

import pytest

import evalcache
from evalcache import Request, Store
from evalcache.hooks.sessions import entered
from evalcache.store import runs
from evalcache.store.files import LocalFiles
from tests.support.commands import counts, run_ok, tree
from tests.support.commands import evalcache as cli
from tests.support.stores import (
    MODEL,
    another_job,
    answer,
    as_json,
    command,
    fill,
    recomputed,
    requests,
)

ASK = "from tests.support.stores import recomputed; recomputed(None, range(3))"


def run(numbers, compute=answer, **options):
    with evalcache.session(**options) as session:
        Store().get_or_compute(MODEL, requests(numbers), compute)
    return session.report


def test_a_receipt_does_not_depend_on_order_or_on_what_was_stored():
    cold, partly = run([1, 2]), run([3, 2, 1])
    assert partly["receipt"] == run([1, 2, 3], store="fresh")["receipt"] != cold["receipt"]


def test_a_receipt_names_the_answer_that_another_job_stored_first():
    def compute(asked):
        with entered(another_job()):
            Store("store").put(MODEL, asked, ["theirs"])
        return ["ours"]

    assert run([0], compute)["receipt"] == run([0])["receipt"]


def test_every_run_is_recorded_and_found_by_id_tag_or_receipt(any_store):
    cold, warm = run([0, 1]), run([0], tag="paper")
    run([0], replay=True)
    listed = as_json("runs")["runs"]
    assert [(each["run"], each["tag"]) for each in listed] == [
        (warm["run"], "paper"),
        (cold["run"], None),
    ]
    assert listed[0]["versions"]["evalcache"] == evalcache.__version__
    for name in (warm["run"][:5], "paper", warm["receipt"], warm["receipt"][:12].upper()):
        assert as_json("export", "out.jsonl", "--run", name)["rows"] == 1
        assert as_json("explain", name)["run"] == warm["run"]
    assert as_json("explain")["run"] == cold["run"]
    assert "No run has the id, tag or receipt" in command("export", "a.csv", "--run", "typo")[1]
    assert "(paper)" in command("runs")[1]


def test_the_command_is_recorded_without_its_secrets():
    run_ok(sys.executable, "-c", ASK, "--api-key", "s3cr3t", flags=["--tag", "first"])
    assert as_json("runs")["runs"][0]["command"][-2:] == ["--api-key", "***"]
    assert not any(b"s3cr3t" in content for content in tree("store").values())


def test_a_read_only_store_serves_and_says_that_the_tag_was_not_kept(monkeypatch):
    def refuse(*arguments):
        raise PermissionError

    fill("store", [0])
    monkeypatch.setattr(LocalFiles, "put", refuse)
    assert (run([0])["hits"], run([0])["receipt"]) == (1, None)
    assert "no tag paper" in run([0], tag="paper")["warnings"][0]


def test_rm_and_compact_keep_a_tagged_run_until_its_tag_is_dropped(any_store, monkeypatch):
    monkeypatch.setattr(runs, "RUNS_KEPT", 1)
    for numbers, tag in (([0, 1], "paper"), ([1, 2], None), ([3], None)):
        run(numbers, tag=tag)
    assert "Kept 1 tagged run" in command("compact")[1]
    assert [each["tag"] for each in as_json("runs")["runs"]] == [None, "paper"]
    assert [as_json("rm", "--all", "--dry-run")[name] for name in ("rows", "kept")] == [2, 2]
    assert "Kept 2 rows that tagged runs used. Tags: paper." in command("rm", "--all")[1]
    assert as_json("export", "out.csv", "--run", "paper")["rows"] == 2
    assert command("runs", "--untag", "paper")[0] == 0
    assert (as_json("rm", "--all")["rows"], as_json("runs")["runs"]) == (2, [])


def test_other_stores_are_read_in_order_after_one_s_own_and_never_written(any_store):
    for store, numbers in ((any_store, [0]), ("first", [0, 1]), ("second", [1, 2])):
        Store(store).put(MODEL, requests(numbers), [store[-6:]] * len(numbers))
    before = tree("first"), tree("second")
    with evalcache.session(sources=["first", "second"]) as session:
        answers = Store().get_or_compute(MODEL, requests(range(4)), lambda _: ["new"])
    assert answers == [any_store[-6:], "first", "second", "new"]
    assert (tree("first"), tree("second")) == before
    assert as_json("export", "out.csv", "--run", session.report["run"])["rows"] == 4


def test_a_mistyped_source_and_a_second_store_are_pointed_out():
    done = cli("run", "--store", "a", "--store", "b", "--from", "typo", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Only the last --store counts" in done.stderr
    assert "There is no store at" in done.stderr


@pytest.fixture
def project(monkeypatch):
    monkeypatch.delenv("EVALCACHE_STORE")
    fill("team", [0])
    Path("deep/down").mkdir(parents=True)
    Path("deep/pyproject.toml").write_text("[tool.other]\nbroken =")
    monkeypatch.chdir("deep/down")
    return Path("../..").resolve()


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("pyproject.toml", "[tool.evalcache]\n"),
        ("evalcache.toml", ""),
        ("evalcache.toml", "\ufeff# ours\r\n[tool.evalcache]\r\n"),
    ],
)
def test_the_project_s_file_gives_paths_from_where_it_lies(project, name, start, capsys):
    (project / name).write_text(start + 'store = "own"\nfrom = ["team"]\n')
    report = run([0, 1])
    assert (counts(report), report["config"]) == ((1, 1), str(project / name))
    assert f"settings from {project / name}" in capsys.readouterr().err
    assert (as_json("ls")["store"], recomputed(None, [0, 1])) == (str(project / "own"), 0)


def test_flags_beat_the_environment_which_beats_the_file(project, monkeypatch):
    (project / "evalcache.toml").write_text('store = "file"\nfrom = "team"\nstrict = true')
    monkeypatch.setenv("EVALCACHE_STORE", "variable")
    assert counts(run([0])) == (1, 0)
    monkeypatch.setenv("EVALCACHE_FROM", "")
    assert counts(run([0], store="flag", strict=False)) == (0, 1)
    assert sorted(os.listdir()) == ["flag", "variable"]  # noqa: PTH208
    options = [as_json("runs", "--store", at)["runs"][0]["options"] for at in ("variable", "flag")]
    assert [each["strict"] for each in options] == [True, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Store = "a"', "unknown key 'Store'"),
        ('strict = "yes"', "strict must be true or false"),
        ('store = ["a"]', "store must be a path"),
        ("store = a", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(project, text, message):
    (project / "evalcache.toml").write_text(text)
    status, output = command("ls")
    assert (status, message in output, "evalcache.toml" in output) == (2, True, True)


@pytest.mark.slow
def test_max_misses_counts_across_processes():
    done = cli(
        "run",
        "--max-misses",
        "4",
        "--",
        "sh",
        "-c",
        f"python -c '{ASK}'; python -c '{ASK.replace('(3)', '(5)')}'",
    )
    assert (done.returncode, len(Store().to_dataframe())) == (2, 3)
    assert "Traceback" not in done.stderr


def test_a_dry_run_exits_0_before_the_script_can_score():
    fill("store", [0])
    done = cli(
        "run",
        "--dry-run",
        "--report",
        "r.json",
        "--",
        sys.executable,
        "-c",
        ASK + "; print('score')",
    )
    assert (done.returncode, done.stdout, "lower bound" in done.stderr) == (0, "", True)
    assert counts(json.loads(Path("r.json").read_text())) == (1, 2)


def test_hits_say_what_they_saved(capsys):
    def compute(asked):
        time.sleep(0.2)
        return [{"usage": {"prompt_tokens": 7, "completion_tokens": 3}}, "plain"]

    saved = []
    for _ in ("cold", "warm"):
        with evalcache.session() as session:
            Store().get_or_compute(MODEL, [Request("a"), Request("b")], compute)
        saved.append(session.report["saved"])
    assert not any(saved[0].values())
    assert (saved[1]["input_tokens"], saved[1]["output_tokens"], saved[1]["seconds"] >= 0.19) == (
        7,
        3,
        True,
    )
    assert "hits saved 10 tokens and" in capsys.readouterr().err


def test_explain_names_the_checkpoint_that_it_compared_with():
    for name in ("step-100.bin", "step-200.bin"):
        Path(name).write_text(name)
        with evalcache.session():
            Store().get_or_compute(evalcache.Model(name, weights=name), requests([0]), answer)
    shown = command("explain")[1]
    assert ("- those of step-100.bin" in shown, "files:" in shown) == (True, False)
