"""What the model returns is not what the metrics get, even on a cold run."""

import contextlib
import math

from lighteval.metrics.metrics import Metrics
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.requests import SamplingMethod
from lighteval.utils.cache_management import cached

from poc.lighteval_cases.world import (
    Oracle,
    describe,
    docs_for,
    evaluate,
    new_config,
    publish,
    solve,
    sums,
    task,
)


def inexact_floats(evidence):
    logprobs = [-1 / 3, -1e-12, -math.inf, math.nan]

    class Precise(Oracle):
        def respond(self, doc):
            return ModelResponse(logprobs=logprobs)

    publish(test=sums(1, 1))
    config, served = new_config(), []
    evidence.append(f"model: {logprobs}")
    for attempt in ("cold", "warm"):
        model = Precise(config)
        served.append(model.loglikelihood(docs_for(model))[0].logprobs)
        evidence.append(f"{attempt}:  {served[-1]}")
    return repr(served) == repr([logprobs, logprobs])


def perplexity(evidence):
    class Rolling(Oracle):
        def respond(self, doc):
            return ModelResponse(logprobs=[-1.5])

    publish(test=sums(1, 3))
    try:
        run = evaluate(Rolling(new_config()), task(metrics=[Metrics.byte_perplexity]))
    except IndexError as error:
        model = Rolling(new_config())
        returned = len(model.loglikelihood_rolling(docs_for(model)))
        evidence += [describe(error), f"{returned} of 3 responses come out of the cache"]
        return False
    evidence.append(f"{len(run.served)} of 3 responses were scored")
    return len(run.served) == 3


def dropped_response(evidence):
    class Confident(Oracle):
        def respond(self, doc):
            logprobs = [-0.1] if doc.query == "1 + 3" else []
            return ModelResponse(text=[solve(doc.query)], logprobs=logprobs)

    publish(test=sums(1, 5))
    run = evaluate(Confident(new_config()))
    evidence += [f"one of 5 responses has logprobs: {run}", *run.table(only_wrong=True)]
    return run.score == 1 and len(run.served) == 5


def async_backend(evidence):
    class Async(Oracle):
        is_async = True

        @cached(SamplingMethod.GENERATIVE)
        async def greedy_until(self, docs):
            return self.answer(docs)

    publish(test=sums(1, 3))
    config = new_config()
    try:
        cold, warm = evaluate(Async(config)), evaluate(Async(config))
    except TypeError as error:
        if "coroutine" not in str(error):
            raise
        evidence.append(describe(error))
        return False
    evidence += [f"cold: {cold}", f"warm: {warm}"]
    return cold.score == warm.score == 1 and warm.calls == 0


def short_reply(evidence):
    glitches = ["once"]

    class Glitching(Oracle):
        def answer(self, docs):
            responses = super().answer(docs)
            return responses[1:] if glitches and glitches.pop() else responses

    publish(test=sums(1, 4))
    config = new_config()
    # Any error is fair here. What counts is that the run after it is right.
    with contextlib.suppress(Exception):
        evaluate(Glitching(config))
    if glitches:
        raise RuntimeError("the first run never reached the model")
    run = evaluate(Glitching(config))
    evidence += [f"the run after a reply of 3 for 4: {run}", *run.table(only_wrong=True)]
    return run.score == 1
