"""Odd input gets its answer or one sentence, and never stops other rows."""

import functools
import json
import signal
import subprocess
import time
import zipfile
from pathlib import Path

import pytest
import requests
from blake3 import blake3

import evalcache
from evalcache import Model, Request, Store, keys
from tests.support.commands import EVALCACHE, environment
from tests.support.scripted_server import completion
from tests.support.stores import MODEL, command, fill


def nested(levels):
    return functools.reduce(lambda inner, _: [inner], range(levels), "x")


def test_nesting_has_a_limit(scripted):
    def post(levels):
        body = {"messages": [{"content": "q"}], "schema": nested(levels)}
        with evalcache.session() as session:
            assert requests.post(f"{scripted.url}/chat/completions", json=body).ok
        return session.report

    assert [post(199)["hits"] for _ in range(2)] == [0, 1]
    assert "more than 200 levels" in post(450)["warnings"][0]
    with pytest.raises(evalcache.EvalcacheError, match="more than 200 levels"):
        Store().put(MODEL, [Request(nested(450))], ["a"])
    assert command("export", "rows.csv")[0] == 0


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.csv", "rows.parquet"])
def test_a_deep_row_of_the_last_release_does_not_stop_an_export(monkeypatch, file):
    monkeypatch.setattr(keys, "DEEPEST", 1000)
    Store().put(MODEL, [Request(nested(450)), Request("q")], ["a", "b"])
    done = subprocess.run([EVALCACHE, "export", file], env=environment(), capture_output=True)
    assert (done.returncode, b"2 rows" in done.stdout + done.stderr) == (0, True)


def test_a_lone_surrogate_in_a_model_s_name_works_in_every_command(scripted):
    name = "m\ud800"
    scripted.respond = lambda path, body: completion("a", model=name)
    for hits in (0, 2):
        with evalcache.session(tag="run", report="report.json") as session:
            Store().get_or_compute(Model(name), [Request("q")], lambda missing: ["a"])
            body = {"model": name, "messages": [{"content": "q"}]}
            assert requests.post(f"{scripted.url}/chat/completions", json=body).ok
        assert session.report["hits"] == hits
    for words in (
        *("ls", "ls --json", "runs", "explain", "usage", "verify", "diff run run", "compact"),
        *("export a.jsonl", "export a.parquet", "pack run a.zip", "merge a.zip --store b"),
        *("report a.zip --out a.html", "rm --older-than 0s", "runs --untag run", "rm --all"),
    ):
        done = subprocess.run([EVALCACHE, *words.split()], env=environment(), capture_output=True)
        assert done.returncode == 0, (words, done.stderr[-2000:])


@pytest.mark.parametrize("key", ["store", "from", "allow"])
def test_a_nul_in_the_config_is_one_sentence(monkeypatch, key):
    monkeypatch.delenv("EVALCACHE_STORE")
    Path("evalcache.toml").write_text(f'{key} = "a\\u0000b"')
    status, output = command("ls")
    assert (status, f"{key} must be" in output) == (2, True)


def test_a_pack_s_record_has_a_limit():
    record = json.dumps({"padding": [[]] * 3_000_000}).encode()
    manifest = {"evalcache_pack": 1, "files": {"record.json": blake3(record).hexdigest()}}
    with zipfile.ZipFile("padded.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("record.json", record)
        archive.writestr("manifest.json", json.dumps(manifest))
    status, output = command("runs", "padded.zip")
    assert (status, "past the limit of 8 MiB" in output) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["export out/a.jsonl", "pack run out/a.zip", "merge run.zip"])
def test_sigterm_leaves_no_temporary_file(words):
    with evalcache.session(tag="run"):
        fill("store", range(60_000))
    assert command("pack", "run", "run.zip")[0] == 0
    (out := Path("out").absolute()).mkdir()
    variables = environment(TMPDIR=str(out))
    with subprocess.Popen([EVALCACHE, *words.split()], env=variables) as process:
        while not any(out.rglob("*.*")) and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(signal.SIGTERM)
    assert (process.returncode, list(out.iterdir())) == (128 + signal.SIGTERM, [])
