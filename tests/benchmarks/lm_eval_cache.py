"""CPU time between lm-eval's building of requests and its filters, with a model that takes none."""

import contextlib
import gc
from unittest import mock

from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask

import evalcache
from tests.benchmarks.measuring import (
    ROWS,
    UNDER_RUN,
    cpu_time,
    in_new_process,
    prompts,
    timed,
    versus,
)
from tests.support.lm_eval_runs import simple_evaluate, task


class Instant(LM):
    def cache_key(self):
        return "instant"

    def generate_until(self, requests):
        return [request.args[0][:4] for request in requests]

    loglikelihood = loglikelihood_rolling = None


def measure(store):
    questions, marks = task(prompts(ROWS)), []
    build, apply = ConfigurableTask.build_all_requests, ConfigurableTask.apply_filters

    def build_all_requests(self, **options):
        build(self, **options)
        gc.collect()
        marks.append(cpu_time())

    def apply_filters(self):
        marks.append(cpu_time())
        return apply(self)

    marking = {"build_all_requests": build_all_requests, "apply_filters": apply_filters}
    with mock.patch.multiple(ConfigurableTask, **marking), contextlib.ExitStack() as stack:
        if store:
            stack.enter_context(evalcache.session(store=store))
        results = simple_evaluate(Instant(), questions, use_cache=None if store else "lm-eval")
        ending = timed(stack.close)
    rows = results["samples"]["generate_until"]
    assert len(rows) == ROWS and all(row["resps"] == [[row["doc"]["q"][:4]]] for row in rows)
    return marks[1] - marks[0] + ending


def run():
    for name in ("Cold", "Warm"):
        theirs = in_new_process(measure, None)
        mine = in_new_process(measure, "lm-eval-store", prefix=UNDER_RUN)
        yield f"{name} lm-eval run, CPU", versus(mine, theirs, "`--use_cache`")
