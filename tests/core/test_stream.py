"""Requests that come one at a time, against the store's rules."""

import shutil

import pytest

from evalcache import AmbiguousEntryError, Request
from evalcache.engine.draws import Asker, Draws
from evalcache.engine.settings import Settings
from evalcache.engine.stream import Stream, commit_streams
from evalcache.keys import ModelIdentity, make_entry
from evalcache.store.files import LocalFiles
from tests.support.stores import command, segments

MODEL = ModelIdentity("m", {"name": "m"}, {}, verified=False)


def ask(stream, query, draws=None, asker=0):
    first = make_entry(MODEL.id, Request(query, task="t"))
    return stream.ask(
        first, Asker(asker, "", 0, ""), draws or Draws(), bool, is_deterministic=False
    )


def opened(store="store"):
    return Stream(Settings(store), MODEL, "t")


def fill(stream, queries, text="answer"):
    for query in queries:
        stream.answer(ask(stream, query), {"text": f"{text} {query}"})
    stream.commit()


def test_an_answer_is_served_before_and_after_its_commit(any_store):
    stream = opened(any_store)
    stream.answer(ask(stream, "q"), {"text": "a"})
    assert ask(stream, "q").stored == {"text": "a"}
    stream.commit()
    assert ask(stream, "q").stored == ask(opened(any_store), "q").stored == {"text": "a"}


def test_a_warm_run_opens_each_segment_twice_however_many_rows(monkeypatch):
    for start in range(0, 300, 100):
        fill(opened(), range(start, start + 100))
    files, real = [], LocalFiles.open
    monkeypatch.setattr(LocalFiles, "open", lambda *args: files.append(args) or real(*args))
    stream = opened()
    assert all(ask(stream, n).stored == {"text": f"answer {n}"} for n in range(300))
    assert len(files) == 2 * len(segments("store"))


def test_it_reads_on_after_a_compaction_and_past_a_gap():
    stream, draws = opened(), Draws()
    tickets = [ask(stream, "twin", draws, asker) for asker in "abc"]
    for ticket in tickets[1:]:
        stream.answer(ticket, {"text": ticket.asker.sample})
        stream.commit()
    reader = opened()
    assert ask(reader, "other").stored is None
    assert command("compact")[0] == 0
    assert len(segments("store")) == 1
    assert ask(reader, "twin", asker="c").stored == {"text": "c"}


def test_an_answer_that_comes_after_a_commit_of_all_is_in_the_next():
    stream = Stream.of(Settings("store"), MODEL, "t")
    ticket = ask(stream, "q")
    commit_streams()
    stream.answer(ticket, {"text": "late"})
    commit_streams()
    assert ask(opened(), "q").stored == {"text": "late"}


def test_two_stores_copied_together_are_refused():
    fill(opened(), ["q"])
    fill(opened("other"), ["q"], "another")
    shutil.copytree("other", "store", dirs_exist_ok=True)
    with pytest.raises(AmbiguousEntryError):
        ask(opened(), "q")


def test_the_first_of_two_jobs_wins_and_the_other_is_told(capsys):
    slow = opened()
    ticket = ask(slow, "q")
    fill(opened(), ["q"])
    slow.answer(ticket, {"text": "late"})
    slow.commit()
    assert "Another job" in capsys.readouterr().err
    assert ask(opened(), "q").stored == {"text": "answer q"}
