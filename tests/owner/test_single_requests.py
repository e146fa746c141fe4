"""Requests that come one at a time, against the store's rules."""

import shutil

import pytest

from evalcache import AmbiguousEntryError, Request
from evalcache.adapters.client.single import SingleLookup
from evalcache.keys import ModelIdentity, make_entry
from evalcache.store.files import LocalFiles
from tests.support.stores import another_job, command, segments

MODEL = ModelIdentity("m", {"name": "m"}, {}, verified=False)


def ask(run, query):
    entry = make_entry(MODEL.id, Request(query, task="t"))
    return SingleLookup(run, MODEL, entry, numbering="none")


def fill(run, queries, text="answer"):
    for query in queries:
        ask(run, query).answer(f"{text} {query}")
    run.flush()


def test_an_answer_is_served_before_and_after_its_commit(any_store):
    run = another_job(any_store)
    ask(run, "q").answer("a")
    assert ask(run, "q").stored == "a"
    run.flush()
    assert ask(run, "q").stored == ask(another_job(any_store), "q").stored == "a"


def test_a_warm_run_opens_each_segment_twice_however_many_rows(monkeypatch):
    for start in range(0, 300, 100):
        fill(another_job("store"), range(start, start + 100))
    files, real = [], LocalFiles.open
    monkeypatch.setattr(LocalFiles, "open", lambda *args: files.append(args) or real(*args))
    run = another_job("store")
    assert all(ask(run, n).stored == f"answer {n}" for n in range(300))
    assert len(files) == 2 * len(segments("store"))


def test_it_reads_on_after_a_compaction(any_store):
    for query in "ab":
        fill(another_job(any_store), query)
    reader = another_job(any_store)
    assert ask(reader, "other").stored is None
    assert command("compact")[0] == 0
    assert ask(reader, "b").stored == "answer b"


def test_two_stores_copied_together_are_refused():
    fill(another_job("store"), ["q"])
    fill(another_job("other"), ["q"], "another")
    shutil.copytree("other", "store", dirs_exist_ok=True)
    with pytest.raises(AmbiguousEntryError):
        ask(another_job("store"), "q")


def test_the_first_of_two_jobs_wins_the_key_and_the_other_s_answer_is_kept_too():
    slow = another_job()
    request = ask(slow, "q")
    fill(another_job(), ["q"])
    request.answer("late")
    slow.flush()
    assert (ask(another_job(), "q").stored, ask(slow, "q").stored) == ("answer q", "late")
