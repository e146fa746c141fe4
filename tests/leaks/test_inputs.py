"""Any format gives the same findings, and what cannot be checked is never a pass."""

import bz2
import gzip
import html
import json
import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from evalcache.leaks.inputs import blocks
from tests.support.corpora import found, leaks, sentences, token_documents, write_rows, write_shards
from tests.support.stores import command

ITEMS = [f'{text} Is it "so", then; or not?' for text in sentences(6)]
TRAIN = [*sentences(3, seed=1), ITEMS[1].upper(), f"See: {ITEMS[4]}"]
EXPECTED = [("exact", 1, 3), ("contained", 4, 4)]


def frame(texts):
    return pd.DataFrame({"text": texts, "n": range(len(texts))})


def jsonl(texts):
    return frame(texts).to_json(orient="records", lines=True).encode()


def table(texts, **options):
    return frame(texts).to_csv(index=False, **options)


def arrow(texts, new):
    rows, sink = pa.Table.from_pandas(frame(texts)), pa.BufferOutputStream()
    with new(sink, rows.schema) as writer:
        writer.write_table(rows, 2)
    return sink.getvalue().to_pybytes()


def chat(text):
    return [
        {"role": "user", "content": text.replace(" ", "\n", 1)},
        {"role": "ai", "content": "'k"},
    ]


FORMS = {
    "a.jsonl": jsonl,
    "windows.JSONL": lambda t: b"\xef\xbb\xbf" + jsonl(t).replace(b"\n", b"\r\n\r\n"),
    "nan.jsonl": lambda t: jsonl(t).replace(b'"n":0', b'"n":NaN,"odd":"\\ud800"'),
    "a.jsonl.gz": lambda t: gzip.compress(jsonl(t[:2])) + gzip.compress(jsonl(t[2:])),
    "a.jsonl.zst": lambda t: pa.compress(jsonl(t), "zstd", asbytes=True),
    "list.json": lambda t: frame(t).to_json(orient="records", indent=2),
    "list.jsonl": lambda t: frame(t).to_json(orient="records"),
    "lines.json": jsonl,
    "strings.json": json.dumps,
    "wrapped.json": lambda t: json.dumps({"version": 1, "data": [{"Text": x} for x in t]}),
    "a.csv": table,
    "one-column.csv": lambda t: frame(t)[["text"]].to_csv(index=False),
    "excel.csv": lambda t: "\ufeffsep=;\r\n" + table(t, sep=";", lineterminator="\r\n"),
    "titled.csv": lambda t: "My data, 2026\n\n,\n" + table(t, header=[" Text ", "N"]) + ",\n",
    "unknown-name.csv": lambda t: "Export\n" + table(t, header=["utterance", "n"]),
    "labels.csv": lambda t: pd.DataFrame({"utterance": t, "act": "question"}).to_csv(index=False),
    "typed.csv": lambda t: "n, text\n" + "".join(f'1, "{x.replace(chr(34), "")}"\n' for x in t),
    "numpy.csv": lambda t: pd.DataFrame({"messages": [np.array(chat(x)) for x in t]}).to_csv(),
    "batch.jsonl": lambda t: "\n".join(json.dumps({"body": {"messages": chat(x)}}) for x in t),
    "prompted.json": lambda t: json.dumps({"prompt": "Go", "examples": [{"input": x} for x in t]}),
    "mixed.jsonl": lambda t: "\n".join(
        json.dumps({"prompt" if n else "question": x}) for n, x in enumerate(t)
    ),
    "pasted.csv": lambda t: f"```csv\n{table(t)}```\n",
    "headless.csv": lambda t: table(t, header=False),
    "titled-headless.csv": lambda t: "Export\n" + table(t, header=False, sep=";"),
    "a.tsv": lambda t: table(t, sep="\t"),
    "unquoted.tsv": lambda t: "text\tn\n" + "".join(f'"{x}\t1\n' for x in t),
    "a.parquet": lambda t: frame(t).to_parquet(),
    "stream.arrow": lambda t: arrow(t, pa.ipc.new_stream),
    "a.feather": lambda t: arrow(t, pa.ipc.new_file),
    "a.csv.xz": lambda t: lzma.compress(table(t).encode()),
    "a.json.bz2": lambda t: bz2.compress(json.dumps(t).encode()),
    "a.html": lambda t: "\n".join(f"<p>{html.escape(x)}</p>" for x in t),
    "a.txt": "\n\n".join,
    "chat.csv": lambda t: pd.DataFrame(
        {"messages": [[{"role": "user", "content": x}] for x in t]}
    ).to_csv(),
}


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize("name", FORMS)
def test_a_form_gives_the_same_findings_on_either_side(name):
    train, evals = write(f"train-{name}", FORMS[name](TRAIN)), write(name, FORMS[name](ITEMS))
    assert found(leaks(train, ITEMS)) == found(leaks(TRAIN, evals)) == EXPECTED


def test_a_folder_is_read_in_depth_and_says_what_it_left_out():
    write("data/a.csv", table(TRAIN[:4]))
    write("data/more/licensed.jsonl", jsonl(TRAIN[4:]))
    for name in ("README.md", ".hidden.jsonl", "picture.png"):
        write(f"data/{name}", ITEMS[0])
    report = leaks("data", ITEMS)
    assert [(f["train_file"], f["train_row"]) for f in report["findings"]] == [
        ("data/a.csv", 3),
        ("data/more/licensed.jsonl", 0),
    ]
    assert "picture.png" in report["warnings"][0] and ".hidden.jsonl" in report["warnings"][1]
    assert leaks("data/**/*.jsonl", ITEMS)["train"]["rows"] == 1


def test_fields_are_chosen_for_each_side_and_reported():
    train = [{"story": text, "context": "Once", "note": ITEMS[0][:30]} for text in TRAIN]
    evals = [{"question": text, "meta": {"title": text[:30]}} for text in ITEMS]
    report = leaks(train, evals)
    assert (report["train"]["fields"], report["evals"][0]["fields"]) == (
        ["context", "note", "story"],
        ["question"],
    )
    assert found(report) == EXPECTED
    chosen = leaks(train, evals, "--train-field", "note", "--eval-field", "meta.title")
    assert found(chosen) == [("exact", 0, 0)]


def test_an_item_is_found_across_the_lines_of_a_text_file_wherever_blocks_end(monkeypatch):
    lines = [*TRAIN[:3], *ITEMS[2].replace(" ", "\n", 12).splitlines(), *TRAIN[:3]]
    path = write("book.txt", "\n".join(lines))
    for size in (1 << 20, 450, 500):
        monkeypatch.setattr(blocks, "BLOCK_BYTES", size)
        assert found(leaks(path, ITEMS, "--write-clean", "clean.txt")) == [("contained", 2, 3)]
        assert Path("clean.txt").read_text().splitlines() == TRAIN[:3] * 2


def test_prose_is_read_in_any_field_however_late_it_comes():
    train = [*sentences(300, seed=1), {"text": "Hi", "original": ITEMS[0], "act": "Yes"}]
    assert found(leaks(train, [*ITEMS, "Yes"])) == [("exact", 0, 300)]


BAD = {
    "empty.jsonl": ("", "no rows"),
    "header.csv": ("text,n\n", "no rows"),
    "blank.jsonl": ('{"text": " "}', "text"),
    "numbers.jsonl": ('{"input_ids": [1, 2]}', "Its fields are: input_ids"),
    "no-text.csv": ("text,answer,tag\n,7,math\n,Paris,geo", "--field"),
    "cut.jsonl": (jsonl(TRAIN)[:-9], "Line 5 "),
    "cut.jsonl.gz": (gzip.compress(jsonl(TRAIN))[:-30], "Cannot read"),
    "junk.parquet": ("junk", "Cannot read"),
    "latin.csv": ("text\ncafé".encode("latin-1"), "not UTF-8"),
    "wide.txt": ("\n".join(TRAIN).encode("utf-16-le"), "not UTF-8"),
    "open-quote.csv": ('text,n\n"a,1\nb,2', "line 3"),
    "ragged.csv": ("text,n\na,1\nb,2\nc,d,3", "line 4"),
    "splits.json": (json.dumps({"train": [{"text": "a"}], "test": [{"text": "b"}]}), "train, test"),
    "sheet.ods": ("PK", "does not tell its format"),
}


@pytest.mark.parametrize("name", BAD)
@pytest.mark.parametrize("sides", [("--train", "--eval"), ("--eval", "--train")])
def test_bad_input_is_an_error_that_names_the_cause(name, sides):
    content, cause = BAD[name]
    good = write_rows("good.jsonl", ITEMS)
    status, output = command("leaks", sides[0], write(name, content), sides[1], good)
    assert (status, cause in output, name in output) == (2, True, True), output


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(([flag, "nope"], "'nope'") for flag in ("--train-field", "--eval-field", "--id-field")),
        (["--tag-field", "only_here"], "train.jsonl"),
        (["--train", "missing*"], "no file"),
        (["--fail-on", "exakt"], "exakt"),
        (["--fail-on", "paraphrase"], "--paraphrase"),
        (["--fail-on", "shared-id"], "--id-field"),
        (["--fail-on", "Paraphrase"], "--paraphrase"),
        (["--max-overlap", "5"], "share"),
        (["--judge", "gpt-4"], "--teacher"),
    ],
)
def test_a_mistaken_option_is_an_error(options, cause):
    evals = write_rows("eval.jsonl", [{"text": ITEMS[0], "only_here": "a"}])
    sides = ["--train", write_rows("train.jsonl", TRAIN), "--eval", evals]
    status, output = command("leaks", *sides, *options)
    assert (status, cause in output) == (2, True), output


def test_shards_that_cannot_be_checked_are_an_error():
    write_shards("val", token_documents(3))
    write_shards("other", token_documents(3), bos=0)
    write("cut.bin", Path("val_000000.bin").read_bytes()[:-2])
    write("model.bin", b"weights" * 200)
    for train, cause in [
        ("other_000000.bin", "--bos"),
        ("cut.bin", "promises"),
        ("model.bin", "not a token shard"),
        (write_rows("rows.jsonl", TRAIN), "cannot be compared"),
    ]:
        status, output = command("leaks", "--train", train, "--eval", "val_000000.bin")
        assert (status, cause in output) == (2, True), output


def test_a_bos_that_is_only_a_stray_token_is_refused():
    for seed, name in enumerate(("train", "val")):
        write_shards(name, [np.array([5, 1, 9, 1, seed + 20])], bos=50256)
    status, output = command("leaks", "--train", "train_*", "--eval", "val_*")
    assert (status, "--bos 50256" in output) == (2, True)


def test_a_json_list_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(blocks, "LARGEST_JSON", 100)
    path = write("big.json", json.dumps(TRAIN))
    assert "jq" in command("leaks", "--train", path, "--eval", write_rows("e.jsonl", ITEMS))[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.txt", "\ufeffid\r\n1\r\n\r\n2\r\n"),
        ("ids", "1, 2"),
        ("list.json", "[1, 2]"),
        ("named.json", '{"seed": 7, "ids": ["1", "2"]}'),
        ("rows.jsonl", '{"id": 1}\n{"id": 2}'),
        ("bare.csv", "1\n2"),
        ("table.csv", "seed;ID\n7;1.0\n7;2.0"),
    ],
)
def test_a_draw_is_read_in_any_form(name, content):
    [draw] = leaks(TRAIN, ITEMS, "--draw", write(name, content))["draws"]
    assert (draw["items"], draw["overlap"]) == (2, 0.5)


@pytest.mark.parametrize(("content", "cause"), [("1\n66", "'66'"), ("\n", "no ids")])
def test_a_draw_that_names_no_eval_row_is_an_error(content, cause):
    sides = ["--train", write_rows("t.jsonl", TRAIN), "--eval", write_rows("e.jsonl", ITEMS)]
    status, output = command("leaks", *sides, "--draw", write("draw.txt", content))
    assert (status, cause in output) == (2, True)
