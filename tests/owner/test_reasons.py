import dataclasses
import itertools
import shlex
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest

import evalcache
from evalcache import Model, Request, Store
from evalcache.owner.reasons import Explainer
from evalcache.store.rows import Row
from evalcache.store.segment import Segment, build_segment
from tests.support.commands import tree
from tests.support.stores import MODEL, answer, command, fill, requests, segments


def reasons(asked, model=MODEL, compute=answer):
    with evalcache.session() as session:
        Store().get_or_compute(model, asked, compute)
    assert sum(session.report["reasons"].values()) == session.report["misses"]
    return session.report["reasons"]


def test_new_questions_of_a_template_are_no_edits_of_those_still_asked(scripted):
    def run(numbers):
        with evalcache.session() as session:
            for n in numbers:
                text = f"Say which is larger, {n % 20} or {n % 20 + 100}{', twice' * (n >= 20)}."
                httpx.post(
                    f"{scripted.url}/chat/completions", json={"messages": [{"content": text}]}
                )
        return session.report["reasons"]

    run(range(20))
    assert run(reversed(range(40))) == {"new question": 20}


def test_new_questions_are_not_taken_for_edits():
    old = [Request(f"Answer this question briefly: {n}") for n in ("cats", "dogs")]
    assert reasons(old) == {"new question": 2}
    # It stands where an old row stood, but that one has only moved.
    assert reasons([Request("Answer this question briefly: owls"), *old]) == {"new question": 1}
    assert reasons([Request("Something else entirely")]) == {"new question": 1}


@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_shared_template_and_row_number_do_not_make_an_edit(one_by_one):
    def ask(template, *topics):
        asked = [Request(template.format(topic)) for topic in topics]
        with evalcache.session() as session:
            for part in [[each] for each in asked] if one_by_one else [asked]:
                Store().get_or_compute(MODEL, part, answer)
        return session.report["reasons"]

    template = "You are a careful assistant. Answer this question in one line: {}"
    assert ask(template, "why cats purr", "how dogs bark") == {"new question": 2}
    assert ask(template, "when owls hunt", "where eels breed") == {"new question": 2}
    assert ask("Be brief. {}", "why cats purr", "how dogs bark") == {"prompt changed": 2}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"query": "What is  the capital?"}, "prompt changed"),
        ({"choices": ["b"]}, "choices changed"),
        ({"task": "u"}, "task: 't' -> 'u'"),
        ({"split": "dev"}, "split: '' -> 'dev'"),
        ({"method": "score"}, "method: 'generate' -> 'score'"),
        ({"params": {"top_p": 0.5}}, "top_p: None -> 0.5"),
    ],
)
def test_a_changed_request_field_is_named(any_store, change, reason):
    request = Request("What is the capital?", task="t")
    reasons([request])
    assert reasons([dataclasses.replace(request, **change)]) == {reason: 1}


def test_the_nearest_model_gives_the_reason(any_store):
    def model(temperature, name="m", **more):
        return Model(name, config={"temperature": temperature, **more})

    reasons(requests(range(2)), model(1, seed=1, top_k=2))
    reasons(requests(range(2)), model(0))
    assert reasons(requests(range(3)), model(0.7)) == {
        "temperature: 0 -> 0.7": 2,
        "new question": 1,
    }
    assert reasons(requests([0]), model(5, "other", a=1, b=2)) == {"new model": 1}


def test_changed_weights():
    for content, reason in ((b"old", "new question"), (b"new", "weights changed")):
        Path("weights.bin").write_bytes(content)
        assert reasons(requests([0]), Model("m", weights="weights.bin")) == {reason: 1}


def test_more_draws():
    assert reasons(requests([0, 0])) == {"new question": 2}
    assert reasons(requests([0] * 5)) == {"more draws": 3}


def test_failed_last_time(any_store):
    reasons(requests([0]), compute=lambda asked: [None])
    assert reasons(requests([0, 1])) == {"failed last time": 1, "new question": 1}


def test_damaged():
    fill("store", range(3))
    [path] = segments("store")
    rows = [Row(**row) for row in pq.read_table(path).to_pylist()]
    rows[0] = rows[0]._replace(payload=b"\xc0")
    path.write_bytes(build_segment(rows, Segment(path).footer.about)[0])
    assert reasons(requests(range(4))) == {"damaged": 1, "new question": 1}


def test_a_warm_run_looks_for_no_reasons_and_writes_only_its_record(monkeypatch):
    reasons(requests(range(3)))
    before = tree("store/format-1/responses")
    monkeypatch.setattr(Explainer, "_explain", pytest.fail)
    assert reasons(requests(range(3))) == {}
    assert tree("store/format-1/responses") == before


def recheck(model, asked, compute, count):
    with evalcache.session(recheck=count) as session:
        results = Store().get_or_compute(model, asked, compute)
    return results, session.report


def test_a_recheck_costs_n_calls_and_serves_the_stored_responses():
    Store().put(MODEL, requests(range(9)), [-1.0] * 9)
    calls = []
    results, report = recheck(
        MODEL, requests(range(9)), lambda a: calls.extend(a) or [-1.001] * len(a), 4
    )
    assert (results, len(calls), report["rechecked"], report["hits"]) == ([-1.0] * 9, 4, 4, 9)


@pytest.mark.parametrize(("old", "new"), [("Paris", "Paris "), ([-1.0], [-1.02]), ([1], [1, 2])])
def test_a_failed_recheck_stores_nothing_and_its_command_clears_it(old, new):
    Store().put(MODEL, requests([0]), [old])
    before = segments("store")
    with pytest.raises(evalcache.EvalcacheError, match=r"1 of 1 .*'question 0'") as raised:
        recheck(MODEL, requests([1, 0]), lambda asked: [new] * len(asked), 5)
    assert segments("store") == before
    assert command(*shlex.split(str(raised.value).rpartition(": evalcache")[2]))[0] == 0
    assert recheck(MODEL, requests([0]), lambda asked: [new], 5)[0] == [new]


def test_sampled_responses_are_not_rechecked():
    model, counter = Model("m", config={"temperature": 1}), itertools.count()
    for _ in range(2):
        results, report = recheck(model, requests([0]), lambda asked: [next(counter)], 5)
        assert (results, report["rechecked"]) == ([0], 0)
