"""`--write-clean FOLDER` keeps each file's name and format, and removes only real copies."""

import json
from pathlib import Path

import pytest

from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.sources import list_files
from tests.leaks.test_inputs import FORMS, ITEMS, TRAIN, jsonl, write
from tests.support.commands import tree
from tests.support.corpora import leaks, sentences, write_rows
from tests.support.stores import as_json, command

OTHERS = sentences(30, seed=2)
SAYING = (
    "A harbour is safe for every ship that lies in it, but ships were never built to lie in a "
    "harbour, and no sailor ever learned the trade on a sea that was always calm."
)


def rows(path):
    return read_rows(list_files(path, []).sources[0])


@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_written_again_without_its_leaks(name):
    write(f"data/{name}", FORMS[name](TRAIN))
    leaks("data", ITEMS, "--write-clean", "out")
    assert repr(rows(f"out/{name}")) == repr(rows(f"data/{name}")[:3])
    report = leaks("out", ITEMS, status=0)
    assert (report["findings"], report["warnings"]) == ([], [])


@pytest.mark.parametrize("name", ["excel.csv", "titled.csv", "headless.csv", "unquoted.tsv"])
def test_a_table_keeps_its_title_separator_and_quotes(name):
    leaks(write(name, FORMS[name](TRAIN)), ITEMS, "--write-clean", "out")
    assert Path("out", name).read_bytes() == FORMS[name](TRAIN[:3]).encode()


def test_the_tree_is_kept_and_each_removed_row_is_listed_with_its_item():
    write_rows("data/web/a.jsonl", TRAIN)
    write_rows("data/books/a.jsonl", ITEMS[:1])
    untouched = write("data/books/b.jsonl.gz", FORMS["a.jsonl.gz"](OTHERS))
    write("data/books/README.md", "Books")
    evals = write_rows("eval.jsonl", [{"id": f"q{n}", "text": t} for n, t in enumerate(ITEMS)])
    sides = ["--train", "data/web", "data/books", "--eval", evals]
    report = as_json("leaks", *sides, "--write-clean", "out.v2/", status=1)
    assert report["clean"] == {
        "file": "out.v2/",
        "rows": 33,
        "removed": 3,
        "list": "out.v2/.removed.jsonl",
    }
    listed = map(json.loads, Path(report["clean"]["list"]).read_text().splitlines())
    assert [(r["train_file"], r["train_row"], r["kind"], r["eval_id"]) for r in listed] == [
        ("data/web/a.jsonl", 3, "exact", "q1"),
        ("data/web/a.jsonl", 4, "contained", "q4"),
        ("data/books/a.jsonl", 0, "exact", "q0"),
    ]
    assert Path("out.v2/books/b.jsonl.gz").read_bytes() == Path(untouched).read_bytes()
    assert Path("out.v2/books/README.md").read_text() == "Books"
    assert Path("out.v2/books/a.jsonl").read_text() == ""


@pytest.mark.parametrize("target", ["data", "data/clean", "full", ".", "s3://bucket/clean"])
def test_no_file_is_lost_to_a_mistaken_folder(target):
    write_rows("data/a.jsonl", TRAIN)
    write("full/a.jsonl", "mine")
    sides = ["--train", "data", "--eval", write_rows("eval.jsonl", ITEMS)]
    before = tree(".")
    assert command("leaks", *sides, "--write-clean", target)[0] == 2
    assert tree(".") == before


def test_bad_input_leaves_no_folder():
    write("data/a.jsonl", jsonl(TRAIN))
    write("data/b.jsonl", jsonl(TRAIN)[:-9])
    sides = ["--train", "data", "--eval", write_rows("eval.jsonl", ITEMS)]
    assert command("leaks", *sides, "--write-clean", "out")[0] == 2
    assert sorted(path.name for path in Path().iterdir()) == ["data", "eval.jsonl"]


@pytest.mark.parametrize("quoting", [1, 25])
@pytest.mark.parametrize(
    "item",
    [
        {"question": f'Who said "{SAYING}"?'},
        {"question": f"{SAYING}\nWhich virtue does the speaker praise here?"},
        {"question": f"Name the author of these lines.\n{SAYING}"},
        {"passage": SAYING, "question": "Which virtue does the old sailor praise in these lines?"},
        {"question": "Which saying did the old admiral have on his wall?", "answer": SAYING},
        {"question": "Which of these is about courage?", "choices": [SAYING, *OTHERS[:3]]},
    ],
)
def test_a_quotation_or_a_stub_removes_nothing(item, quoting):
    train = [f"{other} As they say: {SAYING}" for other in OTHERS[4 : 4 + quoting]]
    train += [SAYING, "A.", {"question": OTHERS[-1], "answer": "A."}, item]
    report = leaks(train, [item, "A.", *ITEMS], "--write-clean", "out")
    assert [row["train_row"] for row in rows("out/.removed.jsonl")] == [len(train) - 1]
    assert f"part of an item: {quoting + 1} rows" in report["warnings"][-1]


def test_whatever_blocks_is_removed():
    train, evals = [SAYING, *OTHERS], [{"question": ITEMS[0], "answer": SAYING}]
    leaks(train, evals, "--write-clean", "out", "--fail-on", "answer")
    assert leaks("out", evals, "--fail-on", "answer", status=0)["train"]["rows"] == 30
