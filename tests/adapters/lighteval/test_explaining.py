"""The reasons that are given for the misses of a lighteval run."""

from pathlib import Path

import pytest
from lighteval.metrics.metrics import Metrics
from lighteval.models.model_input import GenerationParameters

import evalcache
from tests.adapters.lighteval.test_litellm import ROWS, remote
from tests.support.harness import Echo, doc, evaluate, local_model, task
from tests.support.stores import command


def test_an_edited_prompt_is_explained():
    def asking(template):
        rows = {"test": ["Who wrote Emma?", "Who wrote Ulysses?"]}
        return task(rows, prompt_function=lambda row, _: doc(template.format(row["q"])))

    evaluate(Echo, asking("Q: {}\nA:"))
    assert evaluate(Echo, asking("Q: {}\n\nA:")).report["reasons"] == {"prompt changed": 2}
    assert "\n    + \u21b5\n" in command("explain")[1]


def test_more_shots_are_named_as_such():
    rows = task({"train": ["x", "y"], "test": ["a"]})
    evaluate(Echo, rows)
    assert evaluate(Echo, rows, shots=1).report["reasons"] == {"few-shots changed": 1}


def test_each_model_setting_is_named(api_server):
    rows = task({"test": ["a"]})
    evaluate(remote(api_server.url), rows)
    special = {"stop_tokens": ["x"], "cache_implementation": "x", "response_format": "x"}
    changes = {
        name: {"generation_parameters": {name: special.get(name, 1)}}
        for name in GenerationParameters.model_fields
    } | {"system_prompt": {"system_prompt": "x"}, "provider": {"provider": "x"}}
    for name, change in changes.items():
        [reason] = evaluate(remote(api_server.url, **change), rows).report["reasons"]
        assert reason.startswith(name)
    explicit = remote(api_server.url, generation_parameters={"temperature": 0})
    assert evaluate(explicit, rows).counts == (1, 0)
    warmer = remote(api_server.url, generation_parameters={"temperature": 0.7})
    assert evaluate(warmer, rows).report["reasons"] == {"temperature: 1.0 -> 0.7": 1}


def test_a_recheck_catches_a_model_swapped_behind_its_name(api_server):
    evaluate(remote(api_server.url), task(ROWS))
    assert evaluate(remote(api_server.url), task(ROWS), recheck=2).report["rechecked"] == 2
    results = set(Path("out").rglob("*.json"))
    api_server.answer = lambda body: "swapped"
    with pytest.raises(evalcache.EvalcacheError, match=r"2 of 2.*now says .*swapped"):
        evaluate(remote(api_server.url), task(ROWS), recheck=2)
    assert set(Path("out").rglob("*.json")) == results
    assert evaluate(remote(api_server.url), task(ROWS)).scores["em"] == 1


def test_answers_whose_length_depends_on_their_batch_are_not_rechecked(tiny_checkpoint):
    rows = task({"test": ["x" * 100, "y" * 120]}, generation_size=None)
    evaluate(local_model(tiny_checkpoint), rows)
    assert evaluate(local_model(tiny_checkpoint), rows, recheck=1).report["rechecked"] == 0


def test_a_recheck_passes_at_another_batch_size(tiny_checkpoint):
    metrics = [Metrics.exact_match, Metrics.loglikelihood_acc]
    rows = task({"test": ["a", "bb bb", "ccc ccc ccc"]}, metrics=metrics)
    evaluate(local_model(tiny_checkpoint, batch_size=16), rows)
    assert (
        evaluate(local_model(tiny_checkpoint, batch_size=1), rows, recheck=3).report["rechecked"]
        == 6
    )
