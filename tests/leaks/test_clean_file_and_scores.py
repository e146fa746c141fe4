"""`--write-clean FILE` writes the rows without leaks, and `--scores` splits a run's scores."""

from pathlib import Path

import pytest

from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.sources import Source
from tests.leaks.test_inputs import FORMS, ITEMS, TRAIN, write
from tests.support.corpora import leaks, token_documents, write_rows, write_shards
from tests.support.stores import command

NEAR = " ".join(ITEMS[5].split()[1:])


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *((name, name) for name in ("a.jsonl.zst", "list.json", "a.tsv", "a.parquet", "a.txt")),
        ("excel.csv", "a.csv"),
        ("a.parquet", "a.jsonl.gz"),
    ],
)
def test_the_clean_rows_are_as_they_were_and_pass(source, target):
    train = write(source, FORMS[source]([*TRAIN, NEAR, ITEMS[1]]))
    report = leaks(train, ITEMS, "--write-clean", f"clean/{target}")
    assert report["clean"] == {"file": f"clean/{target}", "rows": 3, "removed": 4}
    assert read_rows(Source.of(f"clean/{target}")) == read_rows(Source.of(train))[:3]
    assert leaks(f"clean/{target}", ITEMS, status=0)["findings"] == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,answer\n    return a + b, Paris\n"a, ""b""",\n'),
        ("a.tsv", 'text\tn\na 5" disk\t1\n'),
        ("a.txt", "One line.\r\n\r\nAnother paragraph.\r\n"),
    ],
)
def test_a_file_with_no_leak_is_written_back_byte_for_byte(name, content):
    leaks(write(name, content), ITEMS, "--write-clean", f"clean/{name}", status=0)
    assert Path("clean", name).read_bytes() == content.encode()


def test_clean_shards_hold_the_other_documents():
    documents = token_documents(30)
    write_shards("train", documents, 4)
    write_shards("val", documents[5:20])
    write_shards("expected", documents[:5] + documents[20:])
    leaks("train_*", "val_*", "--write-clean", "clean.bin")
    assert Path("clean.bin").read_bytes() == Path("expected_000000.bin").read_bytes()


@pytest.mark.parametrize("target", ["train.jsonl", "eval.jsonl", "old.parquet"])
def test_no_file_is_lost_to_a_mistaken_target(target):
    sides = ["--train", write_rows("train.jsonl", TRAIN), "--eval", write_rows("eval.jsonl", ITEMS)]
    before = Path(write("old.parquet", "old") and target).read_bytes()
    assert command("leaks", *sides, "--write-clean", target)[0] == 2
    assert Path(target).read_bytes() == before


EVALS = [{"id": f"q{n}", "q": text, "tag": "ab"[n % 2]} for n, text in enumerate(ITEMS)]


def split(report, metric):
    means = report["scores"][0]["metrics"][metric]
    return [(means[name]["score"], means[name]["rows"]) for name in ("all", "clean", "leaked")]


@pytest.mark.parametrize("cells", [("1", "0"), ("TRUE", "false"), ("1,0", "0,0"), ("100%", "0%")])
def test_a_table_of_scores_is_split_into_clean_and_leaked_and_by_tag(cells):
    lines = [f"q{n};{cells[n not in (0, 1, 4)]};fine" for n in (5, 4, 3, 2, 1, 0, 9)]
    path = write("scores.csv", "\n".join(["ID;Correct;note", *lines]))
    train = [{"text": text, "tag": "a"} for text in TRAIN]
    report = leaks(train, EVALS, "--scores", path, "--tag-field", "tag")
    assert split(report, "correct") == [(0.5, 6), (0.25, 4), (1, 2)]
    assert report["scores"][0]["metrics"]["correct"]["by_tag"]["a"]["clean"]["score"] == 0.5
    assert "1 row of scores.csv" in report["warnings"][0]


def test_a_column_or_a_row_without_scores_is_named():
    path = write("scores.csv", "id,ok,judge\nq0,1,1\nq1,0,failed\nq2,1,failed\nq3,,failed")
    [column, row] = leaks(TRAIN, EVALS, "--scores", path)["warnings"]
    assert "'failed': 'judge'" in column and "1 row of scores.csv" in row


@pytest.mark.parametrize("form", ["eval", "json"])
def test_inspect_logs_are_matched_by_their_text(api_server, form):
    from tests.support.inspect_runs import chat_api, run, task
    from tests.support.openai_server import prompt_of

    api_server.answer = lambda body: prompt_of(body).upper() if prompt_of(body) == ITEMS[1] else "?"
    run(chat_api(api_server.url), task(ITEMS[::-1]), log_format=form, epochs=2)
    report = leaks(TRAIN, EVALS, "--scores", "logs")
    assert split(report, "exact") == [(1 / 6, 12), (0, 8), (0.5, 4)]


def test_a_tables_text_outweighs_ids_that_count_from_one():
    rows = [{"id": n + 1, "question": text, "ok": n in (1, 4)} for n, text in enumerate(ITEMS)]
    report = leaks(TRAIN, ITEMS, "--scores", write_rows("scores.jsonl", rows))
    assert split(report, "ok") == [(2 / 6, 6), (0, 4), (1, 2)]


def test_lighteval_details_are_matched_by_their_text():
    from tests.support.harness import Echo, ModelResponse, evaluate, task

    class Memoriser(Echo):
        def respond(self, doc):
            is_known = ITEMS[1] in doc.query or ITEMS[4] in doc.query
            return ModelResponse(text=[doc.query.upper() if is_known else "?"])

    evaluate(Memoriser, task({"test": [f"Q: {item}" for item in ITEMS[::-1]]}), details=True)
    report = leaks(TRAIN, EVALS, "--scores", "out/**/details_*.parquet")
    assert split(report, "em") == [(2 / 6, 6), (0, 4), (1, 2)]


def test_lm_eval_samples_are_matched_by_their_text(api_server):
    from lm_eval.loggers import EvaluationTracker

    from tests.support.lm_eval_runs import chat_api, simple_evaluate, task
    from tests.support.openai_server import prompt_of

    api_server.answer = lambda body: prompt_of(body).upper() * (prompt_of(body) == ITEMS[1])
    tracker = EvaluationTracker("out")
    results = simple_evaluate(
        chat_api(api_server.url), task(ITEMS[::-1]), evaluation_tracker=tracker
    )
    samples = results.pop("samples")
    tracker.save_results_aggregated(results)
    tracker.save_results_samples("generate_until", samples["generate_until"])
    report = leaks(TRAIN, EVALS, "--scores", "out")
    assert split(report, "exact_match") == [(1 / 6, 6), (0, 4), (0.5, 2)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("score\n1", "Add an `id`"),
        ("id,score\nz,1", "No row of"),
        ("id,s\nq0,1\nq1,0\nq2,x", "'x'"),
        ('id,ok,points\nq0,1,"1,200"\nq1,0,"1,350"', "'1,200'"),
        ("id;ok;points\nq0;1;1.200,5\nq1;0;7", "'1.200,5'"),
    ],
)
def test_scores_that_cannot_be_used_are_an_error(content, cause):
    sides = ["--train", write_rows("t.jsonl", TRAIN), "--eval", write_rows("e.jsonl", EVALS)]
    status, output = command("leaks", *sides, "--scores", write("scores.csv", content))
    assert (status, cause in output) == (2, True), output
