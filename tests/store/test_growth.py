"""Files stay few and memory bounded, however the rows come."""

import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalcache
from evalcache import Request, Store, keys
from evalcache.store import segment
from tests.benchmarks.measuring import measure_process
from tests.support.commands import EVALCACHE
from tests.support.stores import MODEL, as_json, fill, recomputed, requests, segments


@pytest.mark.parametrize("one_store", [True, False])
@pytest.mark.slow
def test_single_calls_leave_few_files(one_store):
    store = Store()
    for number in range(300):
        (store if one_store else Store()).put(MODEL, requests([number]), [number])
    assert len(segments("store")) <= 32
    assert Store().get(MODEL, requests(range(300))) == list(range(300))
    assert (as_json("verify")["rows"], as_json("verify")["findings"]) == (300, [])


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 60)), min_size=40, max_size=120))
def test_views_that_merge_act_like_one_dict(tmp_path_factory, steps):
    folder, expected = tmp_path_factory.mktemp("store"), {}
    views = [Store(folder) for _ in range(3)]
    for step, (view, number) in enumerate(steps):
        assert views[view].get(MODEL, requests([number])) == [expected.get(number)]
        assert views[view].put(MODEL, requests([number]), [step]) == [
            expected.setdefault(number, step)
        ]


def test_a_writer_does_not_merge_a_damaged_segment():
    fill("store", [0])
    [damaged] = segments("store")
    damaged.write_bytes(damaged.read_bytes()[:4] + bytes(40) + damaged.read_bytes()[44:])
    for number in range(1, 40):
        fill("store", [number])
    assert damaged in segments("store")
    assert (len(segments("store")) < 20, recomputed("store", range(40))) == (True, 1)


@pytest.mark.slow
def test_long_prompts_do_not_make_upkeep_take_much_memory():
    for start in range(0, 6000, 100):
        asked = [Request(f"{n} " + "word " * 20_000) for n in range(start, start + 100)]
        Store().put(MODEL, asked, range(100))
    for name in ("compact", "verify"):
        assert measure_process(EVALCACHE, name)[1] < 500
    assert as_json("verify")["rows"] == 6000


def test_a_large_response_shares_its_segment_with_few_others(monkeypatch):
    monkeypatch.setattr(segment, "SEGMENT_BYTES", 100_000)
    answers = [random.Random(n).randbytes(60_000) for n in range(5)]
    Store().put(MODEL, requests(range(5)), answers)
    assert as_json("compact")["segments_after"] == 5
    assert Store().get(MODEL, requests(range(5))) == answers


def test_a_value_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(keys, "LARGEST_VALUE", 1000)
    large = "x" * 2000
    with pytest.raises(evalcache.EvalcacheError, match="request is larger than 256 MiB"):
        Store().get_or_compute(MODEL, [Request(large)], pytest.fail)
    with pytest.raises(evalcache.EvalcacheError, match="response is larger than 256 MiB"):
        Store().put(MODEL, requests([0]), [large])
    with evalcache.session() as session:
        assert Store().get_or_compute(MODEL, requests([0, 1]), lambda _: [large, 1]) == [large, 1]
    assert (session.report["stored"], "256 MiB" in session.report["warnings"][0]) == (1, True)


@pytest.mark.parametrize("words", [["compact"], ["rm", "--all"]])
def test_notes_of_failures_are_one_file_that_upkeep_clears(words):
    for number in range(3):
        Store().get_or_compute(MODEL, requests([number]), lambda _: [None])
    assert len(list(Path("store").rglob("*.failed"))) == 1
    as_json(*words)
    assert not list(Path("store").rglob("*.failed"))


def test_a_split_or_task_of_none_is_no_damage():
    asked = [Request("a", split=None), Request("b", split="test"), Request("c", task=None)]
    with evalcache.session():
        Store().get_or_compute(MODEL, asked, lambda chunk: ["x"] * len(chunk))
    assert as_json("verify")["findings"] == []
    assert as_json("ls")["models"][0]["rows"] == as_json("export", "all.csv")["rows"] == 3
