"""CPU time in the cache, through lighteval's real Pipeline with a model that takes none."""

import contextlib
import io
import logging
import time

import datasets
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.requests import SamplingMethod
from lighteval.utils.cache_management import SampleCache, cached

import evalcache
from tests.benchmarks.measuring import ROWS, prompts, response_fields, timed, token_rows, versus
from tests.support.harness import Echo, doc, make_pipeline, task

ADDED = 100


class Instant(Echo):
    def __init__(self, config, lookup):
        self.config = config
        self.lookup = lookup
        self._cache = SampleCache(config)

    @cached(SamplingMethod.GENERATIVE)
    def greedy_until(self, docs):
        return [self.lookup(each.query) for each in docs]


class Scenario:
    def __init__(self):
        self.queries = prompts(ROWS + ADDED)
        self.tokens = token_rows(ROWS + ADDED)
        self.task = task({"test": self.queries}, prompt_function=lambda row, _: doc(row["q"]))
        self.lookup = dict(zip(self.queries, self.build(ROWS + ADDED), strict=True)).get

    def build(self, count):
        return [ModelResponse(**response_fields(row)) for row in self.tokens[:count]]

    def run(self, name, rows, *, stock):
        """Counts the model's constructor, where the stock cache reads its files, and its calls."""
        config, models = ModelConfig(model_name=name, cache_dir="stock"), []
        with (
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.nullcontext() if stock else evalcache.session(store=name),
        ):
            seconds = timed(lambda: models.append(Instant(config, self.lookup)))
            pipeline = make_pipeline(models[0], self.task)
            docs = pipeline.sampling_docs[SamplingMethod.GENERATIVE]
            docs[:] = docs[rows]
            outputs = {}
            seconds += timed(lambda: outputs.update(pipeline._run_model()), time.process_time)
        assert outputs[SamplingMethod.GENERATIVE] == [self.lookup(each.query) for each in docs]
        return seconds


def run():
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    scenario = Scenario()
    steps = [slice(ROWS), slice(ROWS), slice(ROWS, None)]
    stock = [scenario.run("stock", rows, stock=True) for rows in steps]
    attempts = [[scenario.run(f"m{n}", rows, stock=False) for rows in steps] for n in range(3)]
    ours = list(map(min, zip(*attempts, strict=True)))
    names = ["Cold run", "Warm run", f"Add {ADDED} rows to {ROWS:,}"]
    for name, mine, theirs, target in zip(names, ours, stock, [25, 15, 100], strict=True):
        yield name, versus(mine, theirs, "stock"), f"{target}x less", theirs / mine >= target

    floor = min(timed(lambda: scenario.build(ROWS)) for _ in range(3))
    result = f"{ours[1] / floor:.2f}x: {ours[1]:.3f} s, building {floor:.3f} s"
    yield "Warm run against only building the responses", result, "1.5x", ours[1] <= 1.5 * floor
