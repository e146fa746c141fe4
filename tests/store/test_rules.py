import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalcache as api
from evalcache import AmbiguousEntryError, DuplicateSampleError, Model, Request, Store
from tests.support.commands import evalcache, tree
from tests.support.stores import MODEL, fill, recomputed, requests, segments


def test_one_key_twice_in_a_write_stores_nothing():
    with pytest.raises(DuplicateSampleError, match="'question 1'"):
        Store().put(MODEL, requests([0], "other") + requests([1, 1]), ["a", "b", "b"])
    assert not segments("store")


def test_the_first_writer_wins_and_the_second_adopts_its_response():
    def compute_while_another_writes(asked):
        Store().put(MODEL, requests([1]), ["theirs"])
        return ["ours"] * len(asked)

    with api.session() as session:
        results = Store().get_or_compute(MODEL, requests(range(2)), compute_while_another_writes)
    assert results == Store().get(MODEL, requests(range(2))) == ["ours", "theirs"]
    assert session.report["stored"] == 2


def test_stores_with_equal_answers_can_be_copied_together():
    fill("store", range(3))
    fill("other", range(2, 5))
    shutil.copytree("other", "store", dirs_exist_ok=True)
    assert recomputed("store", range(5)) == 0


def test_differing_answers_are_an_error_whose_command_clears_it():
    fill("my store", range(3))
    Store("other").put(MODEL, requests([1]), ["different"])
    shutil.copytree("other", "my store", dirs_exist_ok=True)
    with pytest.raises(AmbiguousEntryError, match="'question 1'") as raised:
        Store("my store").get_or_compute(MODEL, requests(range(5)), pytest.fail)
    assert all(segment.name in str(raised.value) for segment in segments("my store"))

    found = evalcache("verify", "--store", "my store", "--json")
    assert found.returncode == 1
    assert [finding["kind"] for finding in json.loads(found.stdout)["findings"]] == [
        "ambiguous_key"
    ]
    command = shlex.split(str(raised.value).partition("run: ")[2])
    assert evalcache(*command[1:]).returncode == 0
    assert recomputed("my store", range(3)) == 1
    assert evalcache("verify", "--store", "my store").returncode == 0


def test_a_newer_format_is_refused():
    Path("store/format-2").mkdir(parents=True)
    with pytest.raises(api.EvalcacheError, match=r"has format 2.*Upgrade"):
        Store()


def test_a_store_that_cannot_be_written_is_found_before_inference():
    Path("store/format-1").mkdir(parents=True)
    Path("store/format-1/responses").symlink_to("nowhere")
    with pytest.raises(api.EvalcacheError, match=r"cannot be written.*evalcache run --store"):
        Store().get_or_compute(MODEL, requests([0]), pytest.fail)


def test_any_name_gives_short_portable_paths():
    hostile = "../CON|a::b[0]/*?\0\ud800" * 40
    request = Request("q", task=hostile, split=hostile)
    Store().put(Model(hostile), [request], ["a"])
    assert Store().get(Model(hostile), [request]) == ["a"]
    for path in tree("."):
        assert re.fullmatch(r"store/[a-z0-9./-]{1,120}", path.as_posix())


def test_a_segment_is_ordinary_parquet():
    fill("store", range(3))
    assert pd.read_parquet(segments("store")[0])["payload"][1].endswith(b"answer to question 1")


@settings(max_examples=40)
@given(
    st.lists(st.dictionaries(st.integers(0, 300), st.text(max_size=3), max_size=150), max_size=5)
)
def test_a_store_acts_like_a_dict_whose_first_writer_wins(tmp_path_factory, batches):
    store, expected = Store(tmp_path_factory.mktemp("store")), {}
    for batch in batches:
        expected = batch | expected
        assert store.put(MODEL, requests(batch), batch.values()) == [expected[n] for n in batch]
    assert store.get(MODEL, requests(range(301))) == [expected.get(n) for n in range(301)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: Path("store/format-2").mkdir(),
        lambda: Path("store/format-1/responses").symlink_to("nowhere"),
        lambda: Path("store/format-1/responses").touch(),
    ],
)
@pytest.mark.slow
def test_the_command_that_a_store_s_error_names_gets_the_run_through(spoil):
    Path("store/format-1").mkdir(parents=True)
    spoil()
    usual = [sys.executable, "-c", "from tests.support.stores import *; recomputed(None, [0])"]
    stopped = evalcache("run", "--", *usual)
    assert (stopped.returncode, "Traceback" in stopped.stderr) == (2, False)
    [error] = [line for line in stopped.stderr.splitlines() if "ERROR" in line]
    words = error.rpartition(": evalcache ")[2].split()
    assert words[-1] == "COMMAND"
    assert evalcache(*words[:-1], *usual).returncode == 0
