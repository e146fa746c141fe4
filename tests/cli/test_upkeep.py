import random
import shutil
import time
from pathlib import Path

import pytest

import evalcache
from evalcache import Model, Store
from evalcache.store import catalog, layout, removal, upkeep
from tests.support.commands import tree
from tests.support.processes import check_race, start
from tests.support.stores import (
    MODEL,
    answer,
    as_json,
    command,
    fill,
    recomputed,
    requests,
    segments,
)


def test_rm_takes_only_what_matches_every_filter(any_store):
    fill(None, range(5))
    fill(None, range(5), task="other")
    Store().put(Model("second"), requests(range(5)), answer(requests(range(5))))
    keys = Store().to_dataframe(model="m", task="t")["key"]
    assert as_json("rm", "--key", keys[1][:12], "--key", keys[3])["rows"] == 2
    assert recomputed(None, range(5)) == 2
    assert as_json("rm", "--model", "m", "--task", "other")["rows"] == 5
    assert len(Store().to_dataframe()) == 10
    assert as_json("rm", "--all")["rows"] == 10
    assert as_json("ls")["models"] == []


def test_rm_goes_by_each_row_s_own_age_even_after_compaction(monkeypatch):
    then = time.time() - 3 * 86_400
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: then)
        fill("store", range(3))
    fill("store", range(3, 5))
    command("compact")
    before = tree("store")
    assert [as_json("rm", "--older-than", age, "--dry-run")["rows"] for age in ("1w", "2d")] == [
        0,
        3,
    ]
    assert as_json("rm", "--all", "--dry-run")["rows"] == 5
    assert tree("store") == before
    assert as_json("rm", "--older-than", "2d")["rows"] == 3
    assert (recomputed("store", range(3, 5)), recomputed("store", range(3))) == (0, 3)


def test_compact_merges_segments_and_keeps_every_entry_as_it_was(any_store):
    for number in range(6):
        fill(None, [number])
    files = layout.open_store(any_store)
    files.put(f"{next(layout.partition_folders(files))}/.left-by-a-kill.tmp", b"x")
    before = Store().to_dataframe().sort_values("key", ignore_index=True)
    assert as_json("compact") == {
        "segments_before": 6,
        "segments_after": 1,
        "temporary_files": 1,
        "damaged": 0,
    }
    assert Store().to_dataframe().sort_values("key", ignore_index=True).equals(before)
    assert as_json("verify")["findings"] == []


def test_compact_hides_neither_damage_nor_ambiguity():
    fill("store", [9])
    segments("store")[0].write_bytes(b"junk")
    fill("store", range(2))
    Store("other").put(MODEL, requests([0]), ["different"])
    shutil.copytree("other", "store", dirs_exist_ok=True)
    assert as_json("compact", status=1)["damaged"] == 1
    with pytest.raises(evalcache.AmbiguousEntryError):
        recomputed("store", [0])
    kinds = [finding["kind"] for finding in as_json("verify", "--fix")["findings"]]
    assert sorted(kinds) == ["ambiguous_key", "unreadable_segment"]
    assert recomputed("store", range(2)) == 1


def tidy_until_killed(pipe, store, doomed):
    files = layout.open_store(store)
    pipe.send("started")
    for _ in range(2000):
        partitions = catalog.survey(files)
        for key in doomed[-2:]:
            removal.remove(files, partitions[0], removal.Filter({key}), (), dry_run=False)
        del doomed[-2:]
        upkeep.compact(files, partitions)


@pytest.mark.slow
def test_upkeep_is_safe_beside_readers_and_writers(scratch):
    store = str(scratch / "store")
    fill(store, range(1000, 1200))
    doomed = list(map(bytes.fromhex, Store().to_dataframe()["key"][:100]))
    process, pipe = start(tidy_until_killed, store, doomed)
    try:
        pipe.recv()
        for number in range(2000, 2060):
            fill(store, [number])
            assert recomputed(store, [*range(1100, 1200), *range(2000, number + 1)]) == 0
        check_race(store, [range(40)] * 3)
        assert process.exitcode in (None, 0)
    finally:
        process.kill()
        process.join()


def test_a_kill_during_upkeep_loses_nothing(scratch):
    store, rng = str(scratch / "store"), random.Random(0)
    fill(store, range(1000, 1040))
    doomed = list(map(bytes.fromhex, Store().to_dataframe()["key"][:20]))
    for round_ in range(20):
        for number in range(5 * round_, 5 * round_ + 5):
            fill(store, [number])
        process, pipe = start(tidy_until_killed, store, doomed[: round_ + 1])
        pipe.recv()
        time.sleep(rng.uniform(0, 0.04))
        process.kill()
        process.join()
        assert recomputed(store, [*range(1020, 1040), *range(5 * round_ + 5)]) == 0
    assert (command("compact")[0], command("verify")[0]) == (0, 0)
    assert not list(Path("store").rglob("*.tmp"))


def test_merge_brings_in_what_is_new_and_keeps_what_is_ours(any_store):
    fill(None, range(3))
    Store("theirs").put(MODEL, requests([1]), ["different"])
    fill("theirs", range(2, 5))
    fill("theirs", [0], task="other")
    before = tree("theirs")
    assert as_json("merge", "theirs") == {
        "added": 3,
        "already_stored": 2,
        "different": 1,
        "damaged": 0,
    }
    assert (recomputed(None, range(5)), as_json("verify")["rows"]) == (0, 6)
    assert (as_json("merge", "theirs")["added"], tree("theirs")) == (0, before)
    assert command("merge", "mistyped")[0] == 2
