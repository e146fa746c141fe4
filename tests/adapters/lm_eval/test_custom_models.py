"""Models of the user's own, and lm-eval's caches and entry points."""

import random
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from lm_eval import evaluate as imported_early
from lm_eval.api.model import LM, CachingLM
from lm_eval.tasks import TaskManager

import evalcache
from evalcache.errors import ResponseError
from tests.support.lm_eval_runs import chat_api, evaluate, simple_evaluate, task

QUESTIONS = ["one", "two", "three"]
CALLS = []


class Echo(LM):
    def __init__(self, suffix=""):
        super().__init__()
        self.settings = SimpleNamespace(suffix=suffix)

    def cache_key(self):
        return self.settings.suffix

    def generate_until(self, requests):
        CALLS.append([request.args[0] for request in requests])
        self.last = requests[-1].args[0]
        for request in requests:
            request.args[1]["until"].append("edited")
        return [request.args[0].upper() + self.settings.suffix for request in requests]

    def loglikelihood(self, requests):
        return [(np.float32(-0.1), np.True_) for _ in requests]

    def loglikelihood_rolling(self, requests):
        return [-float("inf")] * len(requests)


def test_its_cache_key_is_keyed_and_what_it_notes_for_itself_is_not():
    lm = Echo()
    cold, warm = evaluate(lm, task(QUESTIONS)), evaluate(lm, task(QUESTIONS))
    assert (cold.counts, warm.counts) == ((0, 3), (3, 0))
    assert cold.results["samples"] == warm.results["samples"]
    assert not cold.report["models"][0]["verified"]
    lm.settings.suffix = "!"
    assert evaluate(lm, task(QUESTIONS)).responses["generate_until"][0] == [["ONE!"]]


def test_any_field_of_the_doc_is_keyed():
    class Peeking(Echo):
        def generate_until(self, requests):
            return [request.doc["hint"] for request in requests]

    for hint in "ab":
        outcome = evaluate(Peeking(), task([{"q": "same", "hint": hint}]))
        assert outcome.responses["generate_until"] == [[[hint]]]


def test_numbers_come_back_as_python_gives_them():
    rows = [task(["q"], "multiple_choice"), task(["q"], "loglikelihood_rolling")]
    for _ in ("cold", "warm"):
        responses = evaluate(Echo(), *rows).responses
        assert repr(responses["multiple_choice"][0][0]) == repr([(float(np.float32(-0.1)), True)])
        assert responses["loglikelihood_rolling"] == [[[-float("inf")]]]


def test_an_error_in_the_third_chunk_keeps_the_first_two(capsys):
    class Flaky(Echo):
        def generate_until(self, requests):
            if len(CALLS) == 2:
                CALLS.append("out of memory")
                raise MemoryError
            return super().generate_until(requests)

    CALLS.clear()
    rows = task([f"q{n}" for n in range(8)])
    with pytest.raises(MemoryError):
        evaluate(Flaky(), rows, checkpoint_every=2)
    assert evaluate(Flaky(), rows).counts == (4, 4)
    assert "reusing 4 responses, computing 4" in capsys.readouterr().err


def test_a_short_reply_is_refused():
    class Short(Echo):
        def generate_until(self, requests):
            return super().generate_until(requests)[1:]

    with pytest.raises(ResponseError, match="2 responses for 3 requests"):
        evaluate(Short(), task(QUESTIONS))


def test_a_resumed_run_does_not_repeat_its_seeded_stream():
    class Dice(Echo):
        def generate_until(self, requests):
            return [f"{random.random()} {np.random.rand()}" for _ in requests]

    evaluate(Dice(), task(["q", "q"], repeats=2))
    [[first], [second]] = evaluate(Dice(), task(["q", "q"], repeats=4)).responses["generate_until"]
    assert len({number for answer in first + second for number in answer.split()}) == 16


def test_its_own_caches_are_off_with_a_notice(capsys, monkeypatch):
    monkeypatch.setattr("lm_eval.caching.cache.PATH", "requests")
    arguments = {"use_cache": "own", "cache_requests": True}
    evaluate(Echo(), task(QUESTIONS), arguments=arguments)
    notices = capsys.readouterr().err
    assert "--use_cache is off" in notices
    assert "--cache_requests is off" in notices
    assert [path.name for path in Path().iterdir()] == ["store"]


def test_evaluate_is_covered_though_imported_first_and_given_a_caching_lm():
    def answers(lm):
        loaded = TaskManager(include_defaults=False).load([task(QUESTIONS)])
        samples = imported_early(CachingLM(lm, "own.db"), loaded)["samples"]["generate_until"]
        return [sample["resps"][0][0] for sample in samples]

    assert answers(Echo("?")) == ["ONE?", "TWO?", "THREE?"]
    with evalcache.session() as session:
        assert answers(Echo()) == answers(Echo()) == ["ONE", "TWO", "THREE"]
    assert session.report["hits"] == 3


@pytest.mark.parametrize("concurrency", [1, 3])
def test_an_empty_answer_from_an_api_is_kept_and_a_null_one_is_not(api_server, concurrency):
    api_server.answer = lambda body: ""
    api_server.failures["two"] = None
    model = chat_api(api_server.url, num_concurrent=concurrency)
    outcome = evaluate(model, task(QUESTIONS))
    assert outcome.responses["generate_until"] == [[[""]]] * 3
    assert (outcome.report["stored"], outcome.report["failed"]) == (2, 1)
    assert evaluate(chat_api(api_server.url, timeout=5), task(QUESTIONS)).counts == (2, 1)


def test_no_header_of_a_request_reaches_the_store(api_server):
    settings = {"until": ["\n"], "extra_headers": {"x-tenant": "sk-hidden"}, "api_key": "sk-hidden"}
    with evalcache.session():
        model = chat_api(api_server.url, header={"x-other": "sk-hidden"}, api_key="sk-hidden")
        simple_evaluate(model, task(QUESTIONS, generation_kwargs=settings))
    frame = evalcache.Store().to_dataframe()
    assert len(frame) == 3
    assert "sk-hidden" not in repr(frame.to_dict())


def test_an_engine_whose_weights_cannot_be_found_runs_uncached_until_it_is_named():
    from lm_eval.models.onnxruntime_ort import ONNXRuntimeLM

    with mock.patch.multiple(ONNXRuntimeLM, __abstractmethods__=set()):
        lm = object.__new__(ONNXRuntimeLM)
    LM.__init__(lm)
    with pytest.raises(evalcache.EvalcacheError, match="cannot be found"):
        evaluate(lm, task(["q"]), replay=True)
    with pytest.raises(evalcache.ReplayMissError):
        evaluate(lm, task(["q"]), replay=True, model_version="1")


@pytest.mark.parametrize("kind", ["multiple_choice", "loglikelihood_rolling"])
@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize("fault", [{"echoes": False}, {"endings": {"*": "abort"}}])
def test_a_score_that_the_server_did_not_give_is_not_stored(
    api_server, tiny_checkpoint, kind, concurrency, fault
):
    arguments = {"base_url": f"{api_server.url}/completions", "model": str(tiny_checkpoint)}
    model = {"model": "local-completions", "model_args": arguments}
    arguments["num_concurrent"] = concurrency
    with mock.patch.multiple(api_server, **fault):
        report = evaluate(model, task(["question"], kind)).report
    assert (report["stored"], report["failed"]) == (0, report["requests"])
    report = evaluate(model, task(["question"], kind)).report
    assert report["stored"] == report["requests"]
