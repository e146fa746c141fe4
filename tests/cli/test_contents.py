import csv
import json
import math
import shutil
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import evalcache
from evalcache import Model, Request, Store, sample_id
from evalcache.identity.config import build_identity
from tests.support.stores import MODEL, answer, as_json, command, fill, requests, segments

HOSTILE = "[bold red]x[/] \x1b]0;title\x07 \x9b2J \u202e \ud800"


def keyed_by(more_facts):
    """Give each `Model` further keyed facts, such as a harness or a server would add."""

    def build(*arguments, facts, **options):
        return build_identity(*arguments, facts=facts | more_facts, **options)

    return mock.patch("evalcache._api.build_identity", build)


@pytest.fixture
def filled(any_store):
    asked = [Request(f"q{n}", task="quiz|5", split=split) for n, split in enumerate("aab")]
    Store().put(Model("first", config={"seed": 3}), asked, answer(asked))
    Store().put(Model("second"), asked[:1] + requests([0]), ["x", "y"])


def test_ls_counts_models_tasks_and_splits(filled):
    models = {model["name"]: model for model in as_json("ls")["models"]}
    assert [(t["name"], t["splits"]) for t in models["first"]["tasks"]] == [
        ("quiz|5", {"a": 2, "b": 1})
    ]
    assert (models["second"]["rows"], models["second"]["verified"]) == (2, False)
    assert "a 2, b 1" in command("ls")[1]
    for filters, rows in [
        (["--model", "first"], 3),
        (["--model", models["second"]["id"][:6]], 2),
        (["--task", "quiz"], 4),
        (["--task", "quiz|5", "--model", "second"], 1),
    ]:
        assert sum(model["rows"] for model in as_json("ls", *filters)["models"]) == rows


def test_show_finds_an_entry_by_the_start_of_its_key(filled):
    key = Store().to_dataframe(model="first").set_index("query").loc["q2", "key"]
    entry = as_json("show", key[:9].upper())
    assert (entry["key"], entry["response"]) == (key, "answer to q2")
    assert (entry["sample_id"], entry["model_fields"]["config.seed"]) == (sample_id("b", "q2"), 3)
    assert "answer to q2" in command("show", key)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ls", "--store", "typo"], "There is no store at"),
        (["verify", "--store", "typo"], "There is no store at"),
        (["ls", "--model", "nobody"], "Nothing is stored for model 'nobody'"),
        (["rm", "--task", ""], "Nothing is stored for task ''"),
        (["show", "ffffffff"], "No keys start with"),
        (["show", "xyz"], "hex digits"),
        (["export", "out.xlsx"], ".jsonl, .csv, .parquet"),
        (["explain"], "No run with misses"),
        (["explain", __file__], "not a whole report"),
        (["rm"], "Give either --all"),
        (["rm", "--all", "--task", "t"], "Give either --all"),
        (["rm", "--older-than", "6M"], "takes a number and"),
    ],
)
def test_a_mistake_is_a_sentence_and_removes_nothing(arguments, message):
    fill("store", [0])
    status, output = command(*arguments)
    assert (status, len(segments("store"))) == (2, 1)
    assert message in output


def test_a_prefix_of_two_keys_is_refused():
    fill("store", range(1500))
    starts = Store().to_dataframe()["key"].str[:4]
    assert command("rm", "--key", starts[starts.duplicated()].iloc[0])[0] == 2


@pytest.mark.parametrize("suffix", ["jsonl", "CSV", "parquet"])
def test_export_writes_each_entry_once(filled, suffix):
    assert as_json("export", f"out/all.{suffix}")["rows"] == 5
    path = f"out/all.{suffix}"
    read = {"CSV": pd.read_csv, "parquet": pd.read_parquet}.get(suffix)
    frame = read(path) if read else pd.read_json(path, lines=True)
    expected = Store().to_dataframe()
    assert list(frame.columns) == list(expected.columns)
    assert (
        frame[["key", "query", "text"]].values.tolist()
        == expected[["key", "query", "text"]].values.tolist()
    )


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_workers_export_what_one_process_does(monkeypatch, suffix):
    for task in ("a", "b\ud800", ""):
        fill("store", range(40), task)
    as_json("export", f"one.{suffix}")
    for name, value in {"_ROWS_IN_PROCESS": 0, "_BATCH_BYTES": 8000, "cores": lambda: 2}.items():
        monkeypatch.setattr(f"evalcache.store.export.{name}", value)
    assert as_json("export", f"many.{suffix}")["rows"] == 120
    read = (
        (lambda path: pd.read_parquet(path).to_dict()) if suffix == "parquet" else Path.read_bytes
    )
    assert read(Path(f"many.{suffix}")) == read(Path(f"one.{suffix}"))


def test_export_counts_copies_once_and_refuses_to_choose_between_answers():
    fill("store", range(3))
    fill("copy", range(3))
    shutil.copytree("copy", "store", dirs_exist_ok=True)
    assert as_json("export", "out.jsonl")["rows"] == 3
    Store("other").put(MODEL, requests([0]), ["different"])
    shutil.copytree("other", "store", dirs_exist_ok=True)
    status, output = command("export", "out.jsonl")
    assert (status, len(Path("out.jsonl").read_text().splitlines())) == (2, 3)
    assert "verify --fix" in output


def test_export_says_when_damage_cost_rows():
    fill("store", [0])
    segments("store")[0].write_bytes(b"junk")
    fill("store", [1])
    status, output = command("export", "out.csv")
    assert status == 1
    assert "Wrote 1 row" in output


def test_odd_values_stay_exact_in_a_frame_and_valid_in_files():
    response = {"text": [HOSTILE], "logprobs": [math.nan, -math.inf], "raw": b"\0", (1,): 2**70}
    Store().put(MODEL, [Request([{"role": "user"}])], [response])
    assert repr(Store().to_dataframe()["response"][0]) == repr(response)
    for suffix in ("jsonl", "csv", "parquet"):
        assert command("export", f"out.{suffix}")[0] == 0
    row = json.loads(Path("out.jsonl").read_bytes(), parse_constant=pytest.fail)
    assert (row["text"], row["response"]["logprobs"]) == (HOSTILE, ["NaN", "-Infinity"])
    assert json.loads(pd.read_parquet("out.parquet")["response"][0]) == row["response"]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ({"odds": [[-0.5, math.nan]], "none": None}, {"odds": [[-0.5, "NaN"]], "none": None}),
        ([1, 10**400, math.inf], [1, 10**400, "Infinity"]),
        ([1, "a", (2.5, b"\0")], [1, "a", [2.5, "AA=="]]),
        ({1: 2, None: 3}, {"1": 2, "null": 3}),
        (["\ud800"], ["\ud800"]),
    ],
)
def test_each_kind_of_value_is_exported_as_itself(response, expected):
    Store().put(MODEL, [Request("q", params={"file": Path("a")})], [response])
    assert command("export", "out.jsonl")[0] == command("export", "out.parquet")[0] == 0
    row, table = json.loads(Path("out.jsonl").read_bytes()), pd.read_parquet("out.parquet")
    assert row["response"] == json.loads(table["response"][0]) == expected
    assert row["params"] == json.loads(table["params"][0]) == {"file": {"path": "a"}}


def test_no_csv_cell_is_a_formula():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1"]
    Store().put(Model("=m"), [Request(text, task="=t") for text in formulas], formulas)
    command("export", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == ["'" + text for text in formulas]
    assert not [cell for row in rows for cell in row.values() if cell.lstrip()[:1] in tuple("=+-@")]


def test_stored_text_never_drives_the_terminal():
    for ending in ("", " more"):
        with evalcache.session():
            asked = [Request(HOSTILE + ending, task=HOSTILE, split=HOSTILE)]
            Store().get_or_compute(Model(HOSTILE), asked, lambda asked: [HOSTILE])
    key = Store().to_dataframe()["key"][0]
    for arguments in (["ls"], ["show", key], ["explain"], ["rm", "--all", "--dry-run"]):
        status, output = command(*arguments)
        assert status == 0
        assert output.replace("\n", "").isprintable()
        assert "[bold" in output
        assert max(map(len, output.splitlines())) <= 80


def test_explain_shows_an_edit_with_its_white_space(any_store):
    def run(template, **options):
        with evalcache.session(**options) as session:
            asked = [Request(template.format("long context " * 40), task="t")]
            Store().get_or_compute(MODEL, asked, answer)
        return session.report["run"]

    first = run("{}\nQuestion: why?\nAnswer:")
    second = run("{}\nQuestion: why?\nAnswer: ")
    output = command("explain", second[:6])[1]
    assert "    - Answer:\n    + Answer:\u00b7\n" in output
    assert "long\u00b7context" not in output
    assert as_json("explain", first)["reasons"] == {"new question": 1}

    with pytest.raises(evalcache.ReplayMissError, match="prompt changed"):
        run("{}\tQuestion: why?\nAnswer:", replay=True, report="replay.json")
    assert "\u2192Question" in command("explain", "replay.json", "--task", "t")[1]


def test_show_says_what_each_digest_stands_for(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    like_a_digest = "#" + "c" * 16
    with keyed_by({"source": ["a" * 16, "b" * 16], "server.probe": "d" * 16}):
        request = Request(like_a_digest, params={"style": "Very terse", "seed": 0})
        Store().put(Model("m"), [request], [like_a_digest])
    key = Store().to_dataframe()["key"][0]
    assert {
        "  source: (a digest of the model's source code, in 2 parts)",
        "  server.probe: (a digest of the server's log-probabilities for a few fixed prompts)",
        "  style: (stored only as a digest)",
        "  seed: 0",
        f"  query: {like_a_digest}",
        f"  value: {like_a_digest}",
    } <= set(command("show", key)[1].splitlines())
    assert as_json("show", key)["model_fields"]["source"] == ["a" * 16, "b" * 16]
