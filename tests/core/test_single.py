"""Requests that come one at a time, against the store's rules."""

import shutil

import pytest

from evalcache import AmbiguousEntryError, Request
from evalcache.engine.cache import Cache
from evalcache.engine.single import Single
from evalcache.keys import ModelIdentity, make_entry
from evalcache.run.state import Run
from evalcache.store.files import LocalFiles
from tests.support.stores import command, segments

MODEL = ModelIdentity("m", {"name": "m"}, {}, verified=False)


def ask(run, query):
    entry = make_entry(MODEL.id, Request(query, task="t"))
    return Single(Cache.of(run), MODEL, entry, is_deterministic=False)


def fill(run, queries, text="answer"):
    for query in queries:
        ask(run, query).answer(f"{text} {query}")
    run.flush()


def test_an_answer_is_served_before_and_after_its_commit(any_store):
    run = Run(any_store)
    ask(run, "q").answer("a")
    assert ask(run, "q").stored == "a"
    run.flush()
    assert ask(run, "q").stored == ask(Run(any_store), "q").stored == "a"


def test_a_warm_run_opens_each_segment_twice_however_many_rows(monkeypatch):
    for start in range(0, 300, 100):
        fill(Run("store"), range(start, start + 100))
    files, real = [], LocalFiles.open
    monkeypatch.setattr(LocalFiles, "open", lambda *args: files.append(args) or real(*args))
    run = Run("store")
    assert all(ask(run, n).stored == f"answer {n}" for n in range(300))
    assert len(files) == 2 * len(segments("store"))


def test_it_reads_on_after_a_compaction(any_store):
    for query in "ab":
        fill(Run(any_store), query)
    reader = Run(any_store)
    assert ask(reader, "other").stored is None
    assert command("compact")[0] == 0
    assert ask(reader, "b").stored == "answer b"


def test_two_stores_copied_together_are_refused():
    fill(Run("store"), ["q"])
    fill(Run("other"), ["q"], "another")
    shutil.copytree("other", "store", dirs_exist_ok=True)
    with pytest.raises(AmbiguousEntryError):
        ask(Run("store"), "q")


def test_the_first_of_two_jobs_wins_and_the_other_is_told(capsys):
    slow = Run("store")
    request = ask(slow, "q")
    fill(Run("store"), ["q"])
    request.answer("late")
    slow.flush()
    assert "Another job" in capsys.readouterr().err
    assert ask(Run("store"), "q").stored == "answer q"
