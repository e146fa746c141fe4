"""Every file is read, or the command says why not."""

import bz2
import gzip
import json
import lzma
from pathlib import Path

import boto3
import datasets
import pytest

from evalcache.leaks import parallel
from evalcache.leaks.inputs import blocks, storage
from evalcache.leaks.inputs.storage import zstd
from tests.leaks.test_inputs import EXPECTED, FORMS, ITEMS, TRAIN, jsonl, write
from tests.support.corpora import found, leaks, sentences, token_documents, write_rows, write_shards
from tests.support.stores import command


def refusal(train, *options):
    status, output = command(
        "leaks", "--train", train, "--eval", write_rows("e.jsonl", ITEMS), *options
    )
    assert status == 2, output
    return output


def test_a_saved_data_set_is_read_on_either_side_and_can_be_cleaned():
    write("data/clean.jsonl", jsonl(TRAIN[:3]))
    splits = {"a": datasets.Dataset.from_dict({"text": TRAIN, "n": range(5)})}
    datasets.DatasetDict(splits).save_to_disk("data/saved", num_shards={"a": 2})
    datasets.load_from_disk("data/saved").shuffle(0)  # This leaves a file of row numbers behind.
    assert list(Path("data/saved/a").glob("cache-*.arrow"))
    report = leaks("data", ITEMS, "--write-clean", "out")
    assert (report["train"]["rows"], report["evals"][0]["blocking"], report["warnings"]) == (
        8,
        2,
        [],
    )
    assert datasets.load_from_disk("out/saved")["a"].to_dict() == {
        "text": TRAIN[:3],
        "n": [0, 1, 2],
    }
    assert leaks(TRAIN, "data/saved")["evals"][0]["kinds"] == {"exact": 5}


@pytest.mark.parametrize("name", ["rows.xlsx", "rows.jsonl.zip", "rows", "alone.idx", "model.bin"])
def test_a_file_that_cannot_be_read_stops_the_gate_until_it_is_excluded(name):
    write("data/clean.jsonl", jsonl(TRAIN[:3]))
    write(f"data/old/{name}", "PK")
    output = refusal("data", "--fail-on", "none")
    assert name in output and "--exclude" in output
    for pattern in (name, "old", "data/old/", "./data/old/*", f"*{name[-3:]}"):
        assert (
            leaks("data", ITEMS, "--exclude", "nothing", pattern, status=0)["train"]["files"] == 1
        )


def test_a_link_to_nothing_and_a_folder_with_all_excluded_are_errors():
    write("data/clean.jsonl", jsonl(TRAIN[:3]))
    assert "no rows" in refusal("data", "--exclude", "*.jsonl")
    Path("data/gone.jsonl").symlink_to("nowhere")
    assert "gone.jsonl" in refusal("data")


def test_a_shard_counts_bytes_only_beside_the_shard_that_it_counts_for():
    documents = token_documents(5)
    write_shards("val", documents)
    write_shards("raw_bytes", documents)
    assert leaks("raw_*", "val_*")["evals"][0]["blocking"] == 5


def test_a_state_file_is_data_outside_a_saved_set():
    write("data/state.json", json.dumps(TRAIN))
    assert found(leaks("data", ITEMS)) == EXPECTED


def test_what_stands_beside_the_rows_of_a_json_file_is_searched_too():
    write("a.json", json.dumps({"rows": [{"text": TRAIN[0]}], "more": {"held": [ITEMS[2]]}}))
    report = leaks("a.json", ITEMS, "--write-clean", "out")
    assert (found(report), report["train"]["rows"]) == ([("exact", 2, 1)], 1)
    assert json.loads(Path("out/a.json").read_text()) == [{"text": TRAIN[0]}]


def test_a_source_file_is_one_document():
    comment = "\n".join(f"// {word}" for word in ITEMS[2].split())
    write("repo/src/solve.py", f'\ufeffdef solve():\r\n    """{ITEMS[1]}"""\r\n    return 1\r\n')
    write("repo/src/Main.TS", f"{comment}\nlet x = 1;")
    write("repo/lib.rs.gz", gzip.compress(f"// {ITEMS[3]}".encode()))
    write("repo/src/__pycache__/solve.pyc", b"\xa7\r\r\n")
    kept = {"Makefile": "all:\n\ttrue\n", "src/__init__.py": "", "src/empty.c": "{}"}
    for name, content in kept.items():
        write(f"repo/{name}", content)
    report = leaks("repo", ITEMS, "--write-clean", "out")
    assert [(f["eval_id"], f["train_file"], f["train_row"]) for f in report["findings"]] == [
        (1, "repo/src/solve.py", 0),
        (2, "repo/src/Main.TS", 0),
        (3, "repo/lib.rs.gz", 0),
    ]
    assert (report["train"]["rows"], report["warnings"]) == (5, [])
    files = (path for path in Path("out").rglob("[!.]*") if path.is_file())
    assert {path.relative_to("out").as_posix(): path.read_text() for path in files} == kept
    assert leaks("repo", ITEMS, "--write-clean", "rows.jsonl")["clean"]["rows"] == 2
    assert json.loads(Path("rows.jsonl").read_text().splitlines()[0]) == {"text": kept["Makefile"]}


def test_a_source_file_that_is_not_text_or_is_too_long_is_refused(monkeypatch):
    assert "not UTF-8" in refusal(write("old.c", "/* caf\u00e9 */".encode("latin-1")))
    assert "does not tell its format" in refusal(write("rows.jsonl.1", jsonl(TRAIN)))
    monkeypatch.setattr(blocks, "LONGEST_LINE", 2000)
    assert "one document of over" in refusal(write("long.sql", "select 1;\n" * 300))


def test_zstd_with_a_long_window():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    packed = packer.compress(jsonl(TRAIN)) + packer.flush()
    with pytest.raises(zstd.ZstdError, match="memory"):
        zstd.decompress(packed)
    assert found(leaks(write("long.jsonl.zst", packed), ITEMS)) == EXPECTED


@pytest.mark.parametrize(
    ("ending", "codec"), [("gz", gzip), ("xz", lzma), ("bz2", bz2), ("zst", zstd)]
)
def test_a_compressed_file_is_read_to_its_last_part_and_a_cut_one_is_refused(ending, codec):
    first, last = codec.compress(jsonl(TRAIN[:3])), codec.compress(jsonl(TRAIN[3:]))
    assert found(leaks(write(f"a.jsonl.{ending}", first + last), ITEMS)) == EXPECTED
    assert "Cannot read" in refusal(write(f"cut.txt.{ending}", first + last[:-20]))
    assert "Cannot read" in refusal(write(f"plain.txt.{ending}", jsonl(TRAIN)))


def test_a_cut_arrow_file_is_refused():
    for name in ("stream.arrow", "a.feather"):
        assert "Cannot read" in refusal(write(name, FORMS[name](TRAIN)[:-100]))


def test_s3_is_read_like_a_folder(s3_server, s3_store, scratch, monkeypatch):
    monkeypatch.setattr(storage, "REQUEST_BYTES", 10_000)
    monkeypatch.setattr(parallel, "BYTES_IN_PROCESS", 0)

    # With the usual patience, as a new server takes seconds to make room.
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
    endpoint = s3_server.variables["AWS_ENDPOINT_URL"]
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **keys)

    def put(name, data):
        client.put_object(Bucket=s3_server.bucket, Key=f"{scratch.name}/{name}", Body=data)

    filler = jsonl(sentences(400, seed=3))
    put("data/a.jsonl", filler + jsonl(TRAIN))
    put("data/deep/b.parquet", FORMS["a.parquet"](ITEMS[5:]))
    put("data/README.md", ITEMS[0])
    put("data-old/c.jsonl", jsonl(ITEMS[:1]))
    put("eval.jsonl.gz", gzip.compress(jsonl(ITEMS)))
    evals = f"{s3_store}/eval.jsonl.gz"
    expected = [("exact", 1, 403), ("contained", 4, 404), ("exact", 5, 0)]
    assert found(leaks(f"{s3_store}/data", evals, "--jobs", 2, "--write-clean", "out")) == expected
    assert Path("out/a.jsonl").read_bytes() == filler + jsonl(TRAIN[:3])
    assert found(leaks(f"{s3_store}/data/**/*.parquet", evals)) == expected[2:]
    assert "There is no file" in refusal(f"{s3_store}/dat")
    assert "NoSuchBucket" in refusal("s3://no-such-bucket/data")
    assert "hunter2" not in refusal(s3_store.replace("//", "//me:hunter2@"))
