"""`--eval-run` checks the questions that a recorded run asked."""

import json
from pathlib import Path

import pytest

from tests.adapters.contract.job import CLIENTS, Job, run
from tests.support.stores import as_json, command

QUESTIONS = (
    "A baker sells 14 loaves on Monday and twice as many on Tuesday. How many are sold in all?",
    "Which river flows through both Vienna and Budapest before it reaches the Black Sea?",
    "If a train leaves at noon and travels 300 km at 75 km an hour, when does it arrive?",
    "Name the gas that plants take in through their leaves to make sugar in sunlight.",
)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_run_s_questions_are_checked_without_their_instructions(client, api_server):
    template = "You are a careful student. Think step by step, and answer this.\n\nQuestion: {}"
    run(client, Job(api_server.url, QUESTIONS, template=template), tag="paper")
    for text, status in ((template.format("Unrelated?"), 0), (f"Trivia: {QUESTIONS[1]} Ha.", 1)):
        Path("train.jsonl").write_text(json.dumps({"text": text}))
        report = as_json("leaks", "--train", "train.jsonl", "--eval-run", "paper", status=status)
        assert report["passed"] == (not status)


def test_an_eval_set_must_be_named():
    assert command("leaks", "--train", "train.jsonl")[0] == 2
