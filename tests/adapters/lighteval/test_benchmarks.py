"""lighteval's own tasks on stand-in data, and a real benchmark with repeated questions."""

import itertools
import json
import sys
from pathlib import Path

import pytest
from lighteval.models.model_output import ModelResponse

from tests.support.commands import counts, run_ok, shared
from tests.support.harness import Echo, doc, evaluate, task, write_splits


def stand_in(repo, subset, splits):
    """A local folder that `load_dataset(repo, subset)` takes for the Hub's."""
    write_splits(repo, splits)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    header = json.dumps({"configs": [{"config_name": subset, "data_files": files}]})
    Path(repo, "README.md").write_text(f"---\n{header}\n---\n")


@pytest.mark.parametrize("source", ["bbh", "made up"])
def test_identical_questions_are_separate_draws(source):
    rows = [{"text": query} for query in "abacb"]
    if source == "bbh":
        lines = shared("data/bbh_causal_judgement.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines))
    assert len({row["text"] for row in rows}) == len(rows) - 2
    counter = itertools.count()

    class Sampler(Echo):
        def respond(self, doc):
            return ModelResponse(text=[str(next(counter))])

    config = task({"test": rows}, prompt_function=lambda row, name: doc(row["text"]))
    cold, warm = evaluate(Sampler(), config), evaluate(Sampler(), config)
    assert len({text[0] for _, text in cold.answers}) == len(rows)
    assert (warm.answers, warm.counts) == (cold.answers, (len(rows), 0))


def test_openbookqa_runs_cold_and_warm():
    def rows(split):
        choices = {"text": list("wxyz")}
        return [
            {"question_stem": f"{split} {n}", "choices": choices, "answerKey": "A"}
            for n in range(4)
        ]

    stand_in("allenai/openbookqa", "main", {s: rows(s) for s in ("train", "validation", "test")})
    for expected in ((0, 8), (8, 0)):
        outcome = evaluate(Echo(), "openbookqa")
        assert outcome.counts == expected
        assert all(text == [query.upper()] for query, text in outcome.answers)


def test_gsm8k_and_shuffling_gpqa_hit_in_a_second_process():
    sums = [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(4)]
    stand_in("openai/gsm8k", "main", {"train": sums, "test": sums})
    options = {f"Incorrect Answer {n}": f"no {n}" for n in (1, 2, 3)} | {"Correct Answer": "yes"}
    science = {"train": [{"Question": f"Why {n}?", **options} for n in range(4)]}
    stand_in("Idavidrein/gpqa", "gpqa_main", science)
    tasks = ["gsm8k", "gpqa:mc", "gpqa:main"]
    script = f"from tests.support.harness import *; make_pipeline(Echo(), *{tasks}).evaluate()"
    reports = [run_ok(sys.executable, "-c", script, env={"PYTHONHASHSEED": s}) for s in "13"]
    assert list(map(counts, reports)) == [(0, 12), (12, 0)]
