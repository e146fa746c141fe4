"""A store stays within its disk: conversations, last use, and a cap."""

import json
import random
import shutil
import time
from pathlib import Path

import pytest

import evalcache
from evalcache import Request, Store
from evalcache.store import runs
from tests.support.stores import (
    MODEL,
    all_stored_bytes,
    as_json,
    command,
    fill,
    recomputed,
    replay_of,
    requests,
    segments,
)


def conversation(seed, turns):
    rng = random.Random(seed)
    messages = [{"role": "user", "content": rng.randbytes(1500).hex()} for _ in range(turns)]
    return [Request(f"{seed} {n}", params={"messages": messages[: n + 1]}) for n in range(turns)]


def ask(asked, store=None):
    for request in asked:
        Store(store).get_or_compute(MODEL, [request], lambda missing: ["a"])


def stored_params(store=None):
    rows = Store(store).to_dataframe()
    return dict(zip(rows["query"], rows.params, strict=True))


def test_conversations_are_stored_once_and_read_whole_whatever_is_done_to_them():
    asked = [
        turn for turns in zip(*(conversation(n, 40) for n in "ab"), strict=True) for turn in turns
    ]
    whole = {request.query: request.params for request in asked}
    with evalcache.session(tag="run"):
        ask(asked)
    assert len(all_stored_bytes("store")) < 2 * 2 * 40 * 3000
    assert (stored_params(), command("verify")[0]) == (whole, 0)

    with evalcache.session(tag="end"):
        ask(asked[-2:])
    with replay_of("end"):
        ask(asked[-2:])
    command("merge", "end.zip", "--store", "other")
    assert stored_params("other") == {request.query: request.params for request in asked[-2:]}

    command("runs", "--untag", "run")
    keys = list(Store().to_dataframe().key)[:-2]
    for chosen in (random.Random(0).sample(keys, 30), None):
        filters = [word for key in chosen for word in ("--key", key)] if chosen else ["--all"]
        assert command("rm", *filters)[0] == command("compact")[0] == command("verify")[0] == 0
        left = stored_params()
        assert left == {query: whole[query] for query in left}
    assert len(left) == 2


def an_hour_ago(monkeypatch, work):
    then = time.time() - 3600
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: then)
        work()


@pytest.mark.parametrize("in_a_run", [True, False])
@pytest.mark.parametrize("compacts", [True, False])
def test_unused_for_keeps_what_has_just_hit(any_store, monkeypatch, in_a_run, compacts):
    an_hour_ago(monkeypatch, lambda: fill(any_store, range(10)))
    if in_a_run:
        with evalcache.session():
            Store().get(MODEL, requests(range(3)))
    else:
        store = Store()
        for number in range(3):
            store.get(MODEL, requests([number]))
        del store
    fill(any_store, [10])
    if compacts:
        monkeypatch.setattr(runs, "RUNS_KEPT", 0)
        assert (command("compact")[0], as_json("runs")["runs"]) == (0, [])
    assert as_json("rm", "--unused-for", "30m", "--dry-run")["rows"] == 7
    assert as_json("rm", "--unused-for", "30m")["rows"] == 7
    assert recomputed(any_store, [0, 1, 2, 10]) == 0


def add(task, **options):
    """Run a task whose answers take 200 kB."""
    rng = random.Random(task)
    with evalcache.session(**options) as session:
        asked = requests(range(20), task)
        Store().get_or_compute(
            MODEL, asked, lambda missing: [rng.randbytes(10_000) for _ in missing]
        )
    return session.report


def rows_by_task():
    return {task["name"]: task["rows"] for task in as_json("ls")["models"][0]["tasks"]}


def size_on_disk():
    return sum(path.stat().st_size for path in Path("store").rglob("*") if path.is_file())


def test_max_size_removes_the_least_recently_used_and_keeps_tagged_answers():
    add("tagged", tag="paper")
    for task in ("old but used", "old", "new", "old but used"):
        add(task)
    assert command("rm", "--max-size", "0.55 mb")[0] == 0
    rows = rows_by_task()
    assert (450_000 < size_on_disk() <= 550_000, 0 < rows.pop("new") < 20) == (True, True)
    assert rows == {"old but used": 20, "tagged": 20}
    assert "Tags: paper" in command("rm", "--max-size", "1KiB")[1]
    assert rows_by_task() == {"tagged": 20}


def test_max_size_weighs_each_row():
    rng = random.Random(0)
    with evalcache.session():
        answers = [rng.randbytes(200_000 if number < 2 else 100) for number in range(100)]
        Store().put(MODEL, requests(range(100)), answers)
    with evalcache.session():
        Store().get(MODEL, requests(range(2, 100)))
    assert as_json("rm", "--max-size", "300kB")["rows"] == 1


def test_the_config_s_cap_holds_at_the_end_of_each_run(capsys):
    Path("evalcache.toml").write_text('max-size = "500kB"')
    for task in "abcd":
        add(task)
        assert size_on_disk() <= 500_000
    assert ("a" in rows_by_task(), add("d")["hits"]) == (False, 20)
    assert "least recently used answers" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["20", "-1GB", "GB", "1,5GB"])
def test_a_size_that_is_unclear_removes_nothing(size):
    fill("store", range(3))
    assert (command("rm", f"--max-size={size}")[0], recomputed("store", range(3))) == (2, 0)


def test_after_a_killed_compact_another_leaves_no_row_twice():
    for start in range(0, 6000, 2000):
        fill("store", range(start, start + 2000))
    shutil.copytree("store", "before")
    command("compact")
    # A kill after the merged segment was published leaves the old ones beside it.
    for path in segments("before")[1:]:
        shutil.copy(path, segments("store")[0].parent)
    assert command("compact")[0] == 0
    assert rows_by_task() == {"t": 6000}


def test_a_record_keeps_only_excerpts_of_long_requests():
    image = random.Random(0).randbytes(500_000).hex()
    for word in ("first", "second"):
        with evalcache.session(report="report.json"):
            params = {"messages": [{"image": image[:400_000] + word + image[400_000:]}]}
            ask([Request(image, params=params)])
    [difference] = json.loads(Path("report.json").read_text())["explanations"][0]["differences"]
    assert ("first" in str(difference["stored"]), "second" in str(difference["asked"])) == (1, 1)
    assert len(all_stored_bytes("store/format-1/runs")) < 20_000
