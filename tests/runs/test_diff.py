"""Two runs, compared by content."""

import csv
import json
import math
import re
import statistics
from pathlib import Path

import pytest

import evalcache
from evalcache import Model, Request, Store
from evalcache.runs.score_statistics import critical_t
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.cli.test_contents import keyed_by
from tests.support import harness, inspect_runs, lm_eval_runs
from tests.support.openai_server import prompt_of
from tests.support.stores import as_json, command

COUNTS = ("paired", "changed", "only_first", "only_second")


def run(tag, queries, say=str.upper, **config):
    with evalcache.session(tag=tag):
        asked = [Request(query) for query in queries]
        Store().get_or_compute(
            Model("m", config=config), asked, lambda it: [say(r.query) for r in it]
        )


def diff(*words):
    result = as_json("diff", "old", "new", *words)
    return [result[name] for name in COUNTS], result


@pytest.mark.parametrize("client", CLIENTS)
def test_answers_are_paired_by_content_in_every_harness(client, api_server):
    job = Job(api_server.url)
    run_with(client, job, tag="old")
    api_server.answer = lambda body: prompt_of(body).upper().replace("TWO", "2")
    run_with(client, job.but(model_name="n", questions=("four", "three", "two", "five")), tag="new")
    counted, result = diff()
    assert (counted, result["prompts"], len(result["models"])) == ([2, 1, 1, 2], [], 1)
    assert [(a["query"], a["first"], a["second"]) for a in result["answers"]] == [
        ("two", "TWO", "2")
    ]


def test_it_shows_how_the_models_and_the_prompts_differ():
    topics = ["why cats purr", "how dogs bark", "when owls hunt"]
    run("old", [f"Answer in one line: {topic}" for topic in topics], len, temperature=0)
    run(
        "new",
        [f"Answer in one word: {t}" for t in ["where eels go", *topics[1::-1]]],
        len,
        temperature=1,
    )
    counted, result = diff()
    assert (counted, len(result["prompts"])) == ([2, 0, 1, 1], 2)
    assert result["models"][0]["differences"] == [
        {"field": "config.temperature", "first": 0, "second": 1}
    ]
    assert "+ Answer\u00b7in\u00b7one\u00b7word" in command("diff", "old", "new")[1]


def test_repeats_are_paired_by_draw_and_text_stays_text():
    run("old", ["\x1b[2J"] * 2)
    run("new", ["\x1b[2J"] * 3, str.lower, seed=1)
    assert diff()[0] == [2, 2, 0, 1]
    assert "\x1b" not in command("diff", "old", "new")[1]


def test_repeats_of_a_question_are_one_cluster():
    """lm-eval#3831"""
    scores = {"old": [[1, 1], [0, 0], [0, 1], [1, 1]], "new": [[1, 1], [1, 1], [0, 0], [1, 1]]}
    for tag, questions in scores.items():
        run(tag, ["q"])
        rows = [
            (f"question {n}", score) for n, repeats in enumerate(questions) for score in repeats
        ]
        with Path(f"{tag}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [("question", "acc"), *(rows if tag == "old" else rows[::-1])]
            )
    result = diff("--scores", "old.csv", "new.csv")[1]["scores"]
    [metric], reach = result["metrics"], 3.182 * statistics.stdev([0, 1, -0.5, 0]) / math.sqrt(4)
    assert metric["interval"] == pytest.approx([0.125 - reach, 0.125 + reach])
    assert [(flip["question"], flip["second"]) for flip in result["flips"]] == [
        ("question 1", 1),
        ("question 2", 0),
    ]
    assert (
        "+0.125 (95% interval" in command("diff", "old", "new", "--scores", "old.csv", "new.csv")[1]
    )


@pytest.mark.parametrize("text", [{}, {"operation": "double"}], ids=["no text", "the same text"])
def test_rows_that_differ_only_in_a_number_are_different_questions(text):
    for tag, numbers, wrong in (("old", [1, 2, 3], None), ("new", [3, 2, 1], 3)):
        run(tag, ["q"])
        rows = (
            {"doc_id": place, "doc": text | {"n": n}, "metrics": ["acc"], "acc": int(n != wrong)}
            for place, n in enumerate(numbers)
        )
        Path(f"{tag}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = diff("--scores", "old.jsonl", "new.jsonl")[1]["scores"]
    assert result["questions"] == 3
    assert [json.loads(flip["question"])["n"] for flip in result["flips"]] == [3]


@pytest.mark.parametrize(("degrees", "published"), [(10, 2.228), (30, 2.042), (1000, 1.962)])
def test_the_interval_follows_student_s_t(degrees, published):
    assert critical_t(degrees) == pytest.approx(published, abs=0.001)


@pytest.mark.parametrize("name", ["lighteval", "lm_eval", "inspect"])
def test_each_harness_s_own_results_are_read(name, api_server):
    questions = ["what is one", "what is two", "what is three"]

    def evaluate(tag, asked, wrong):
        api_server.answer = lambda body: prompt_of(body).upper().replace(wrong, "")
        if name == "inspect":
            model = inspect_runs.chat_api(api_server.url, tag)
            inspect_runs.evaluate(
                model, inspect_runs.task(asked), tag=tag, arguments={"log_dir": tag}
            )
        elif name == "lm_eval":
            model = lm_eval_runs.chat_api(api_server.url, model=tag)
            results = lm_eval_runs.evaluate(model, lm_eval_runs.task(asked), tag=tag).results
            Path(tag).mkdir()
            lines = [json.dumps(row, default=str) for row in results["samples"]["generate_until"]]
            Path(tag, f"samples_t_2026-01-0{len(wrong)}T00-00-00.0.jsonl").write_text(
                "\n".join(lines)
            )
        else:
            model = harness.Echo()
            model.respond = lambda doc: harness.ModelResponse(
                text=[doc.query.upper().replace(wrong, "")]
            )
            harness.evaluate(
                model, harness.task({"test": asked}), tag=tag, details=True, model_version=tag
            )
            Path("out").rename(tag)

    evaluate("old", questions, "?")
    evaluate("new", questions[::-1], "TWO")
    result = diff("--scores", "old", "new")[1]["scores"]
    assert [(flip["question"], flip["first"], flip["second"]) for flip in result["flips"]] == [
        ("what is two", 1, 0)
    ]
    assert result["metrics"][0]["difference"] == pytest.approx(-1 / 3)


@pytest.mark.parametrize(
    ("old", "new", "line"),
    [
        (
            {"source": ["a" * 16]},
            {"source": ["b" * 16]},
            "source differs (the model's source code)",
        ),
        (
            {"server.probe": "a" * 16},
            {"server.probe": "b" * 16},
            "server.probe differs (the server",
        ),
        (
            {},
            {"source_of.lm_eval": "b" * 16},
            "only in the second run (the edited files of lm_eval)",
        ),
        (
            {"config.style": "Terse"},
            {},
            "only in the first run (its value is stored only as a digest)",
        ),
    ],
)
def test_a_changed_digest_is_told_in_words_and_kept_in_the_json(old, new, line, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for tag, facts in (("old", old), ("new", new)):
        with keyed_by(facts):
            run(tag, ["q"])
    text = command("diff", "old", "new")[1]
    assert line in text
    assert not re.search("[0-9a-f]{16}", text)
    assert re.search("[0-9a-f]{16}", str(diff()[1]["models"][0]["differences"]))
