"""A model that is always right, local tasks, and lighteval's real Pipeline and cache between."""

import dataclasses
import json
import os
import uuid
from pathlib import Path
from types import ModuleType
from unittest import mock

from lighteval.logging.evaluation_tracker import EvaluationTracker
from lighteval.metrics.metrics import Metrics
from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.pipeline import ParallelismManager, Pipeline, PipelineParameters
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.registry import Registry
from lighteval.tasks.requests import Doc, SamplingMethod
from lighteval.utils.cache_management import SampleCache, cached

# Two of lighteval's task modules download data when they are first imported.
with (
    mock.patch("nltk.download"),
    mock.patch(
        "os.path.isfile", lambda p: str(p).endswith("tinyBenchmarks.pkl") or Path(p).is_file()
    ),
):
    Registry.load_all_task_configs()


def solve(question):
    """Questions are sums, such as "2 + 3"."""
    return str(sum(map(int, question.split("+"))))


def sums(left, count):
    return [f"{left} + {right}" for right in range(count)]


def new_config(name="oracle", kind=ModelConfig, **fields):
    """The name is unique, so that no cache has met this model before."""
    return kind(model_name=f"{name}-{uuid.uuid4().hex}", **{"cache_dir": "cache", **fields})


class Oracle(LightevalModel):
    """Answers every sum correctly, so its true score is 1.0. It notes what it is asked."""

    tokenizer = None
    add_special_tokens = False
    max_length = 2048

    def __init__(self, config):
        self.config = config
        self.asked = []
        self._cache = SampleCache(config)

    def cache_key(self):
        """evalcache caches a custom model only if it has this. lighteval ignores it."""
        return "oracle"

    def respond(self, doc):
        return ModelResponse(text=[solve(doc.query)])

    def answer(self, docs):
        responses = []
        for doc in docs:
            responses.append(self.respond(doc))
            self.asked.append(doc.query)
        return responses

    @cached(SamplingMethod.GENERATIVE)
    def greedy_until(self, docs):
        return self.answer(docs)

    @cached(SamplingMethod.LOGPROBS)
    def loglikelihood(self, docs):
        return self.answer(docs)

    @cached(SamplingMethod.PERPLEXITY)
    def loglikelihood_rolling(self, docs):
        return self.answer(docs)


def publish(**splits):
    """Write the data set, as its owner would upload it. A row may be a question or a dict."""
    Path("data").mkdir(exist_ok=True)
    for split, rows in splits.items():
        file = Path("data", f"{split}.jsonl")
        later = file.stat().st_mtime + 10 if file.exists() else None
        records = (row if isinstance(row, dict) else {"q": row, "a": solve(row)} for row in rows)
        file.write_text("".join(json.dumps({**r, "split": split}) + "\n" for r in records))
        if later:  # `datasets` notices a change by the file's time.
            os.utime(file, (later, later))


def prompt(row, task_name):
    if not row["a"]:
        return None
    return Doc(query=row["q"], choices=[row["a"]], gold_index=0, specific={"split": row["split"]})


def task(name="sums", splits=("test",), **options):
    defaults = {"prompt_function": prompt, "metrics": [Metrics.exact_match], "generation_size": 8}
    return LightevalTaskConfig(
        name=name,
        hf_repo=str(Path("data").absolute()),
        hf_subset="default",
        evaluation_splits=splits,
        **{**defaults, **options},
    )


def pipeline(model, config=None, shots=0, max_samples=None):
    table = ModuleType("tasks")
    table.TASKS_TABLE = [config or task()]
    parameters = PipelineParameters(
        ParallelismManager.NONE,
        custom_tasks_directory=table,
        max_samples=max_samples,
        bootstrap_iters=0,
    )
    name = f"{table.TASKS_TABLE[0].name}|{shots}"
    return Pipeline(name, parameters, EvaluationTracker("results"), model=model)


def docs_for(model):
    """The task's docs, for calling a model directly."""
    [docs] = pipeline(model).documents_dict.values()
    return docs


@dataclasses.dataclass
class Run:
    scores: dict
    # Each doc, with the response that it was scored on.
    served: list
    calls: int

    @property
    def score(self):
        return self.scores["em"]

    def __str__(self):
        return f"score {self.score:.2f} on {len(self.served)} questions, {self.calls} model calls"

    def table(self, only_wrong=False):
        for doc, response in sorted(self.served, key=lambda pair: pair[0].query):
            right = response.text == doc.choices
            if not (right and only_wrong):
                verdict = "right" if right else f"WRONG, should be {doc.choices[0]}"
                split = doc.specific["split"]
                yield f"  {split:<10}  {doc.query:<8}  served {response.text[0]:<4}  {verdict}"


def evaluate(model, config=None, **selection):
    """One run. As on the command line, each should get a new model object."""
    return finish(pipeline(model, config, **selection))


def finish(started):
    started.evaluate()
    served = [(d.doc, d.model_response) for rows in started.get_details().values() for d in rows]
    calls = len(getattr(started.model, "asked", ()))
    return Run(started.get_results()["results"]["all"], served, calls)


def describe(error):
    return f"{type(error).__name__}: {error}"
