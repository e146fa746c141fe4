import dataclasses
import itertools
import json
import os
import sys
from pathlib import Path

import pytest

import evalcache
from evalcache import Model, Request, Store, sample_id
from tests.support.commands import counts, execute, tree
from tests.support.stores import MODEL, answer, fill, recomputed, requests, segments


def test_every_public_name_exists():
    assert all(callable(getattr(evalcache, name)) for name in evalcache.__all__)


def test_a_sample_id_follows_split_query_and_choices():
    ids = [
        sample_id("test", "q", ["a", "b"]),
        sample_id("validation", "q", ["a", "b"]),
        sample_id("test", "q ", ["a", "b"]),
        sample_id("test", "q", ["b", "a"]),
        sample_id("test", "q", ["ab"]),
        sample_id("tes", "tq", ["a", "b"]),
    ]
    assert len(set(ids)) == len(ids)
    assert sample_id("test", "q", ("a", "b")) == ids[0]


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Request)])
def test_each_field_of_a_request_is_keyed(field):
    request = Request("q", choices=["a"], task="t", split="s", params={"a": 1, "b": 2})
    Store().put(MODEL, [request], ["stored"])
    changed = {"choices": ["b"], "params": {"a": 1, "b": 3}}.get(field, "other")
    reordered = dataclasses.replace(request, params={"b": 2, "a": 1})
    asked = [reordered, dataclasses.replace(request, **{field: changed})]
    assert Store().get(MODEL, asked) == ["stored", None]


def test_repeats_are_independent_draws_and_more_cost_only_the_difference():
    counter = itertools.count()

    def draws(number):
        asked = requests([0] * number)
        return Store().get_or_compute(MODEL, asked, lambda chunk: [next(counter) for _ in chunk])

    assert draws(5) == draws(5) == [0, 1, 2, 3, 4]
    assert draws(8) == list(range(8))
    assert Store().get(MODEL, requests([0]), draw=6) == [6]


def test_a_warm_call_never_reaches_the_backend():
    fill("store", range(3))
    assert Store().get_or_compute(MODEL, requests([2, 0]), None) == answer(requests([2, 0]))


def test_only_a_failed_request_is_sent_again():
    with evalcache.session() as session:
        results = Store().get_or_compute(
            MODEL, requests(range(3)), lambda asked: [None, *answer(asked[1:])]
        )
    assert results[0] is None
    assert (session.report["stored"], session.report["failed"]) == (2, 1)
    assert recomputed("store", range(3)) == 1


@pytest.mark.parametrize("reply", [["one"], ["a", "b", "c"], "ab", {"a": 1, "b": 2}, None])
def test_a_reply_that_does_not_line_up_stores_nothing(reply):
    with pytest.raises(evalcache.EvalcacheError, match="response"):
        Store().get_or_compute(MODEL, requests(range(2)), lambda asked: reply)
    assert not segments("store")


def test_an_unstorable_response_is_returned_with_a_warning():
    odd = object()
    with evalcache.session() as session:
        assert Store().get_or_compute(MODEL, requests(range(2)), lambda _: [odd, 1]) == [odd, 1]
    assert session.report["stored"] == 1
    assert "response holds a object" in session.report["warnings"][0]


def test_replay_refuses_a_miss_and_writes_nothing():
    fill("store", range(2))
    before = tree("store")
    with evalcache.session(replay=True):
        assert recomputed(None, range(2)) == 0
        with pytest.raises(evalcache.ReplayMissError, match=r"1 of 3 .*'question 2'"):
            recomputed(None, range(3))
        with pytest.raises(evalcache.EvalcacheError, match="writes nothing"):
            fill(None, [9])
    assert tree("store") == before


def test_off_neither_reads_nor_writes():
    Store().put(MODEL, requests([0]), ["stale"])
    before = tree("store")
    with evalcache.session(off=True):
        assert recomputed(None, range(2)) == 2
    assert tree("store") == before


def test_a_session_covers_child_processes_and_then_leaves_no_trace():
    before = dict(os.environ)
    script = "from tests.support.stores import recomputed; recomputed(None, range(3))"
    with evalcache.session(store="elsewhere", report="out/report.json"):
        recomputed(None, range(2))
        assert execute(sys.executable, "-c", script).returncode == 0
    assert counts(json.loads(Path("out/report.json").read_text())) == (2, 3)
    assert dict(os.environ) == before
    assert not Path("store").exists()


def test_an_inner_session_keeps_the_outer_one_s_store_and_replay():
    fill("outer", [0])
    with evalcache.session(store="outer", replay=True) as outer, evalcache.session() as inner:
        assert recomputed(None, [0]) == 0
        with pytest.raises(evalcache.ReplayMissError):
            recomputed(None, [1])
    assert counts(outer.report) == counts(inner.report) == (1, 1)


def test_the_report_counts_by_model_and_task():
    with evalcache.session() as session:
        for name in "aab":
            Store().get_or_compute(Model(name), requests([0], "x") + requests([0, 1], "y"), answer)
    report = session.report
    assert [report[k] for k in ("requests", "hits", "misses", "stored", "failed")] == [
        9,
        3,
        6,
        6,
        0,
    ]
    assert [
        (model["name"], model["verified"], [(t["name"], *counts(t)) for t in model["tasks"]])
        for model in report["models"]
    ] == [("a", False, [("x", 1, 1), ("y", 2, 2)]), ("b", False, [("x", 0, 1), ("y", 0, 2)])]
