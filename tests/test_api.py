import dataclasses
import itertools
import json
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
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


@pytest.mark.parametrize("edit", [list.reverse, list.pop, lambda it: it.sort(key=repr)])
@pytest.mark.parametrize("lazily", [False, True])
def test_a_compute_that_reorders_its_list_is_refused(edit, lazily):
    def compute(asked):
        edit(asked)
        yield from answer(asked)

    with pytest.raises(evalcache.EvalcacheError, match="changed the list"):
        Store().get_or_compute(
            MODEL, requests([2, 1, 3]), compute if lazily else lambda it: list(compute(it))
        )
    assert not segments("store")


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (MODEL, {"temperature": 1}),
        (MODEL, {"options": {"do_sample": True}}),
        (Model("m", config={"generation_kwargs": {"temperature": 0.7}}), {}),
    ],
)
def test_asking_for_a_sample_again_by_its_draw_warns(model, params):
    counter = itertools.count()

    def ask(draws):
        with evalcache.session() as session:
            asked, compute = [Request("q", params=params)], lambda _: [next(counter)]
            answers = [Store().get_or_compute(model, asked, compute, draw=n)[0] for n in draws]
        return answers, ["draw=" in warning for warning in session.report["warnings"]]

    assert ask([0] * 4) == ([0] * 4, [True])
    assert ask(range(4)) == ask(range(4)) == ([0, 1, 2, 3], [])


def test_repeats_count_on_from_the_given_draw_and_a_greedy_request_may_be_asked_again():
    with evalcache.session() as session:
        Store().get_or_compute(MODEL, requests([0, 0]), lambda _: ["a", "b"], draw=2)
        assert Store().get_or_compute(MODEL, requests([0]), None, draw=3) == ["b"]
    assert session.report["warnings"] == []


def test_get_and_put_are_counted():
    with evalcache.session() as session:
        fill(None, range(2))
        Store().get(MODEL, requests(range(3)))
    assert (*counts(session.report), session.report["stored"]) == (2, 1, 2)


def test_sessions_that_overlap_in_threads_keep_their_stores_and_leave_no_trace():
    before, steps = dict(os.environ), threading.Barrier(2, timeout=60)

    def second():
        steps.wait()
        with evalcache.session(store="second", replay=True):
            steps.wait()
            steps.wait()

    with ThreadPoolExecutor() as pool:
        done = pool.submit(second)
        with evalcache.session(store="first"):
            steps.wait()
            steps.wait()
            assert recomputed(None, [0]) == 1
        steps.wait()
        done.result()
    assert dict(os.environ) == before
    assert (recomputed("first", [0]), recomputed(None, [0])) == (0, 1)


def test_very_many_identical_requests_have_checkpoints():
    sizes = []
    Store().get_or_compute(MODEL, requests([0] * 5000), lambda a: sizes.append(len(a)) or answer(a))
    assert (max(sizes), sum(sizes)) == (256, 5000)


@pytest.mark.parametrize(("repeats", "every"), [(600, None), (100, 16)])
def test_a_model_that_seeds_each_call_gets_all_its_repeats_in_one(repeats, every):
    def seeded(asked):
        rng = random.Random(0)
        return [rng.random() for _ in asked]

    with evalcache.session(checkpoint_every=every):
        answers = Store().get_or_compute(MODEL, requests([0] * repeats + [1]), seeded)
    assert len(set(answers[:-1])) == repeats
    assert Store().get_or_compute(MODEL, requests([0] * repeats + [1]), None) == answers


def test_sessions_of_two_worker_threads_do_not_mix_their_models():
    both = threading.Barrier(2, timeout=60)

    def evaluate(version):
        def ask(number):
            return Store().get_or_compute(MODEL, requests([number]), lambda _: [version])[0]

        with evalcache.session(model_version=version), ThreadPoolExecutor(1) as helper:
            both.wait()
            answers = [ask(0), helper.submit(ask, 1).result()]
            both.wait()
        return answers

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(evaluate, "AB")) == [["A", "A"], ["B", "B"]]
    with evalcache.session(model_version="B"):
        assert Store().get(MODEL, requests([0, 1])) == ["B", None]
