"""CPU time in the cache, through lighteval's real Pipeline with a model that takes none."""

import logging

from lighteval.models.abstract_model import ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.tasks.requests import SamplingMethod
from lighteval.utils.cache_management import SampleCache, cached

from tests.benchmarks.measuring import (
    ROWS,
    UNDER_RUN,
    in_new_process,
    prompts,
    response_fields,
    timed,
    timed_in_session,
    token_rows,
    versus,
)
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


def measure(store, start, stop):
    """Counts the model's constructor, where the stock cache reads its files, and its calls."""
    logging.disable(logging.WARNING)
    queries = prompts(ROWS + ADDED)
    responses = (ModelResponse(**response_fields(row)) for row in token_rows(ROWS + ADDED))
    lookup = dict(zip(queries, responses, strict=True)).get
    questions = task({"test": queries}, prompt_function=lambda row, _: doc(row["q"]))
    config, models, outputs, docs = ModelConfig(model_name="m", cache_dir="stock"), [], {}, []
    building = []

    def prepare():
        building.append(timed(lambda: models.append(Instant(config, lookup))))
        pipeline = make_pipeline(models[0], questions)
        docs.extend(pipeline.sampling_docs[SamplingMethod.GENERATIVE][start:stop])
        pipeline.sampling_docs[SamplingMethod.GENERATIVE] = docs
        return lambda: outputs.update(pipeline._run_model())

    seconds = timed_in_session(prepare, store) + building[0]
    assert outputs[SamplingMethod.GENERATIVE] == [lookup(each.query) for each in docs]
    return seconds


def run():
    steps = [
        ("Cold lighteval run, CPU", 0, ROWS),
        ("Warm lighteval run, CPU", 0, ROWS),
        (f"Add {ADDED} rows to {ROWS:,}, CPU", ROWS, None),
    ]
    for name, start, stop in steps:
        theirs = in_new_process(measure, None, start, stop)
        mine = in_new_process(measure, "pipeline", start, stop, prefix=UNDER_RUN)
        yield name, versus(mine, theirs, "stock")
