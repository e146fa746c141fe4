"""Whole lighteval Pipelines under evalcache."""

import math
import shutil
import time
from pathlib import Path

import pytest
from lighteval.metrics.metrics import Metrics
from lighteval.metrics.metrics_sample import SampleLevelComputation
from lighteval.metrics.utils.metric_utils import SampleLevelMetric
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.dummy.dummy_model import DummyModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.requests import SamplingMethod
from lighteval.utils.cache_management import SampleCache, cached

import evalcache
from tests.support.commands import tree
from tests.support.harness import ASKED, Echo, doc, evaluate, take_asked, task

TWO_SPLITS = {"validation": ["v0", "v1", "v2"], "test": ["t0", "t1", "t2"]}
BOTH_METHODS = [Metrics.exact_match, Metrics.loglikelihood_acc]


class CountTexts(SampleLevelComputation):
    def compute(self, doc, model_response, **kwargs):
        return len(model_response.text)


TEXT_COUNT = SampleLevelMetric("texts", True, SamplingMethod.GENERATIVE, CountTexts(), sum)


class Decorated(Echo):
    def __init__(self):
        super().__init__(ModelConfig(model_name="echo", cache_dir="stock-cache"))
        self._cache = SampleCache(self.config)

    @cached(SamplingMethod.GENERATIVE)
    def greedy_until(self, docs):
        return super().greedy_until(docs)


class Async(Decorated):
    is_async = True

    @cached(SamplingMethod.GENERATIVE)
    async def greedy_until(self, docs):
        return Echo.greedy_until(self, docs)


@pytest.fixture(autouse=True)
def nothing_asked_yet():
    ASKED.clear()


@pytest.mark.parametrize("model", [Echo, Decorated, Async])
def test_two_splits_get_their_own_answers_cold_and_warm(model):
    cold, warm = (evaluate(model, task(TWO_SPLITS)) for _ in range(2))
    assert (cold.scores["em"], cold.counts) == (1, (0, 6))
    assert (warm.scores["em"], warm.counts) == (1, (6, 0))
    assert len(ASKED) == 1
    assert not Path("stock-cache").exists()


def test_splits_hit_one_at_a_time_and_equal_rows_of_two_splits_are_two_questions():
    evaluate(Echo(), task({"validation": ["same", "v"]}))
    assert evaluate(Echo(), task({"test": ["same"], "validation": ["v"]})).counts == (1, 1)


def test_more_samples_cost_only_the_new_ones():
    rows = {"validation": [f"v{n}" for n in range(10)], "test": [f"t{n}" for n in range(10)]}
    evaluate(Echo(), task(rows), max_samples=10)
    everything = evaluate(Echo(), task(rows))
    assert (everything.scores["em"], everything.counts) == (1, (10, 10))


def test_a_new_metric_hits():
    evaluate(Echo(), task(TWO_SPLITS))
    rescored = evaluate(Echo(), task(TWO_SPLITS, metrics=[Metrics.exact_match, Metrics.f1_score]))
    assert (rescored.scores["f1"], rescored.counts) == (1, (6, 0))


def test_a_poisoned_stock_cache_is_not_read_and_stock_works_again_afterwards():
    evaluate(Decorated(), task({"test": ["old"]}), stock=True)
    before = tree("stock-cache")
    assert before
    made_outside = Decorated()
    assert evaluate(made_outside, task({"test": ["new"]})).answers == [("new", ["NEW"])]
    assert tree("stock-cache") == before
    evaluate(made_outside, task({"test": ["other"]}), stock=True)
    assert tree("stock-cache") != before


def test_perplexity_has_its_responses():
    perplexity = task({"test": ["a b", "c d e"]}, metrics=[Metrics.byte_perplexity])
    off, cold, warm = (evaluate(Echo(), perplexity, off=off) for off in (True, False, False))
    assert off.scores == cold.scores == warm.scores
    assert warm.counts == (2, 0)


def test_unusual_responses_are_kept_exactly():
    logprobs = [1 / 3, -math.inf, math.nan, -0.0]

    class Unusual(Echo):
        def respond(self, doc):
            return ModelResponse(
                text={"none": [], "empty": [""]}.get(doc.query, ["X"]), logprobs=logprobs
            )

    rows = task({"test": ["none", "empty", "x"]}, metrics=[TEXT_COUNT])
    cold, warm = evaluate(Unusual(), rows), evaluate(Unusual(), rows)
    assert sorted(warm.answers) == [("empty", [""]), ("none", []), ("x", ["X"])]
    assert repr(warm.responses) == repr(cold.responses)
    assert repr(warm.responses[0]["logprobs"]) == repr(logprobs)
    assert warm.counts == (3, 0)


def test_a_short_reply_is_an_error_and_stores_nothing():
    class Short(Echo):
        def greedy_until(self, docs):
            return super().greedy_until(docs)[1:]

    with pytest.raises(evalcache.EvalcacheError, match="5 responses for 6 requests"):
        evaluate(Short(), task(TWO_SPLITS))
    assert not list(Path("store").rglob("*.parquet"))


def test_awkward_model_and_task_names_work():
    def run():
        return evaluate(Echo(ModelConfig(model_name="a[1]")), task({"test": ["q"]}, name="x/y"))

    assert (run().counts, run().counts) == ((0, 1), (1, 0))


def test_a_backend_s_edits_to_docs_do_not_reach_other_requests():
    class Editing(Echo):
        def greedy_until(self, docs):
            responses = super().greedy_until(docs)
            for each in docs:
                each.query += " edited"
                each.choices.append("extra")
            return responses

    rows = task({"test": ["q"]}, metrics=BOTH_METHODS)
    cold, warm = evaluate(Editing(), rows), evaluate(Editing(), rows)
    assert take_asked() == ["q", "q"]
    assert (warm.counts, warm.scores) == ((2, 0), cold.scores)


def test_a_call_never_mixes_generation_settings():
    evaluate(Echo(), task({"test": ["a", "b"]}), task({"test": ["c"]}, "u", generation_size=9))
    assert sorted(map(sorted, ASKED)) == [["a", "b"], ["c"]]


def test_an_ambiguous_entry_stops_the_run_before_any_method_is_computed():
    class Drifting(Echo):
        def loglikelihood(self, docs):
            return [ModelResponse(logprobs=[-time.time()], output_tokens=[[1]]) for _ in docs]

    for store in ("store", "other"):
        evaluate(Drifting(), task({"test": ["q"]}, metrics=BOTH_METHODS[1:]), store=store)
    shutil.copytree("other", "store", dirs_exist_ok=True)
    with pytest.raises(evalcache.AmbiguousEntryError):
        evaluate(Drifting(), task({"test": ["q"]}, metrics=BOTH_METHODS))
    assert take_asked() == []


def test_the_dummy_backend_gives_its_uncached_numbers():
    def two_choices(row, task_name):
        return doc(row["q"], choices=["a", "b"])

    rows = task(
        {"test": ["q", "longer", "r"]}, metrics=BOTH_METHODS[1:], prompt_function=two_choices
    )
    config = DummyModelConfig(cache_dir="stock-cache")
    stock, cold = evaluate(config, rows, stock=True), evaluate(config, rows)
    for theirs, ours in zip(stock.responses, cold.responses, strict=True):
        assert ours["logprobs"] == pytest.approx(theirs["logprobs"], abs=1e-9)
    assert evaluate(config, rows).counts == (3, 0)
    assert evaluate(DummyModelConfig(seed=1), rows).counts == (0, 3)
