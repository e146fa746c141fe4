"""Leaks that happened, rebuilt, and public data with known answers."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest

from tests.support.commands import shared
from tests.support.corpora import (
    leaks,
    sentences,
    token_documents,
    write_rows,
    write_shards,
)
from tests.support.stores import as_json, command


@pytest.mark.parametrize("form", ["shards", "text"])
@pytest.mark.slow
def test_training_that_begins_inside_the_validation_documents(form):
    documents = token_documents(70_000) if form == "shards" else sentences(70_000, words=12)

    def gate(first_trained):
        if form == "shards":
            write_shards("data_val", documents[:50_000], 2)
            write_shards("data_val_bytes", documents[:5])
            write_shards("data_train", documents[first_trained:], 3)
        else:
            Path("data_val.txt").write_text("\n".join(documents[:50_000]))
            Path("data_train.txt").write_text("\n".join(documents[first_trained:]))
        return command("leaks", "--train", "data_train*", "--eval", *sorted(Path().glob("*val*")))

    status, output = gate(10_000)
    assert status == 1
    assert "leaked: 40,000 of 50,000 (80.0%)" in output
    assert "in a run: 10,000-49,999\n" in output
    assert gate(50_000)[0] == 0


def test_draws_from_a_pool_of_which_only_a_holdout_was_kept_from_training():
    themes = ["rare"] * 200 + ["common"] * 800
    pool = [
        {"id": f"p{n}", "prompt": text, "theme": themes[n]}
        for n, text in enumerate(sentences(1000))
    ]
    draws = {f"draw{seed}.txt": random.Random(seed).sample(range(1000), 200) for seed in range(5)}

    def gate(status):
        for name, numbers in draws.items():
            Path(name).write_text("\n".join(f"p{number}" for number in numbers))
        return leaks(pool[200:], pool, "--tag-field", "theme", "--draw", *draws, status=status)

    for draw, numbers in zip(gate(1)["draws"], draws.values(), strict=True):
        assert draw["overlap"] == sum(number >= 200 for number in numbers) / 200
        assert [(row["tag"], row["skewed"]) for row in draw["tags"]] == [
            ("rare", True),
            ("common", False),
        ]
    draws = {name: random.Random(name).sample(range(200), 100) for name in draws}
    assert [draw["overlap"] for draw in gate(0)["draws"]] == [0] * 5


def test_banking77():
    train, test = (shared(f"data/banking77_{split}.csv") for split in ("train", "test"))
    report = leaks(train, test, "--tag-field", "category")
    assert report["evals"][0]["kinds"]["exact"] == 25
    assert {f["tag"]: round(f["ratio"], 2) for f in report["findings"] if "tag" in f} == {
        "contactless_not_working": 3.71,
        "virtual_card_not_working": 3.17,
        "card_acceptance": 2.2,
        "card_swallowed": 2.13,
    }


def test_gsm8k_and_the_repeats_in_bbh():
    names = ("gsm8k_test", "bbh_causal_judgement", "bbh_sports_understanding")
    evals = [shared(f"data/{name}.jsonl") for name in names]
    report = as_json("leaks", "--train", shared("data") / "gsm8k_train_*", "--eval", *evals)
    repeats = [f for f in report["findings"] if f["kind"] == "duplicate"]
    assert [
        (f["duplicate_of"].split("-")[1], f["eval_row"], f["answers_differ"]) for f in repeats
    ] == [
        ("36", 104, True),
        ("32", 119, True),
        ("27", 155, False),
        ("80", 227, False),
    ]


def test_a_bbh_template_is_no_leak_and_a_shared_scenario_is_a_warning():
    lines = shared("data/bbh_logical_deduction_three_objects.jsonl").read_text().splitlines()
    rows = list(map(json.loads, lines))
    report = leaks(write_rows("half.jsonl", rows[:125]), rows[125:], status=0)
    scenarios = [row["text"].partition("Options")[0] for row in rows]
    is_shared = Counter(
        scenarios[125 + f["eval_row"]] in scenarios[:125] for f in report["findings"]
    )
    assert is_shared[True] == sum(scenario in scenarios[:125] for scenario in scenarios[125:])
    assert is_shared[False] <= 3
