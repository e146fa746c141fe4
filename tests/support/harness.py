"""Real lighteval Pipelines over small local tasks."""

import contextlib
import dataclasses
import json
import tempfile
from pathlib import Path
from types import ModuleType

from lighteval.logging.evaluation_tracker import EvaluationTracker
from lighteval.metrics.metrics import Metrics
from lighteval.models.abstract_model import LightevalModel, ModelConfig
from lighteval.models.model_output import ModelResponse
from lighteval.models.transformers.transformers_model import TransformersModelConfig
from lighteval.pipeline import ParallelismManager, Pipeline, PipelineParameters
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc

import evalcache

ASKED = []


class Echo(LightevalModel):
    """Answers with the question in capitals, so a response shows which one it belongs to."""

    tokenizer = None
    add_special_tokens = False
    max_length = 2048

    def __init__(self, config=None):
        self.config = config or ModelConfig(model_name="echo")

    def cache_key(self):
        return "echo"

    def respond(self, doc):
        return ModelResponse(text=[doc.query.upper()])

    def greedy_until(self, docs):
        ASKED.append([doc.query for doc in docs])
        return [self.respond(doc) for doc in docs]

    def loglikelihood(self, docs):
        ASKED.append([doc.query for doc in docs])
        return [
            ModelResponse(logprobs=[-len(doc.query) / 3] * len(doc.choices), output_tokens=[[1]])
            for doc in docs
        ]

    def loglikelihood_rolling(self, docs):
        return self.loglikelihood(docs)


def take_asked():
    queries = sorted(query for call in ASKED for query in call)
    ASKED.clear()
    return queries


def doc(query, **fields):
    defaults = {"choices": ["a"], "gold_index": 0, "generation_size": 4, "stop_sequences": []}
    return Doc(query=query, **defaults | fields)


def to_doc(row, task_name):
    return Doc(task_name=task_name, query=row["q"], choices=[row["q"].upper()], gold_index=0)


def write_splits(folder, splits):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, rows in splits.items():
        lines = (json.dumps(row if isinstance(row, dict) else {"q": row}) + "\n" for row in rows)
        Path(folder, f"{split}.jsonl").write_text("".join(lines))


def task(splits, name="t", **options):
    """A task over these rows. A `train` split is its few-shot pool."""
    folder = tempfile.mkdtemp(dir=Path.cwd())
    write_splits(folder, splits)
    defaults = {
        "prompt_function": to_doc,
        "metrics": [Metrics.exact_match],
        "evaluation_splits": [split for split in splits if split != "train"],
        "generation_size": 4,
        "stop_sequence": ["\n"],
    }
    return LightevalTaskConfig(name=name, hf_repo=folder, hf_subset="default", **defaults | options)


def local_model(checkpoint, **options):
    defaults = {"batch_size": 2, "device": "cpu", "cache_dir": "stock-cache"}
    return TransformersModelConfig(model_name=str(checkpoint), **defaults | options)


def make_pipeline(model, *tasks, shots=0, max_samples=None, network=None, details=False):
    """`model` is a config, a model or its class. A task is a config or a built-in one's name."""
    model = model() if isinstance(model, type) else model
    table = ModuleType("tasks")
    table.TASKS_TABLE = [task for task in tasks if not isinstance(task, str)]
    parameters = PipelineParameters(
        launcher_type=ParallelismManager.NONE,
        custom_tasks_directory=table,
        max_samples=max_samples,
        bootstrap_iters=0,
    )
    is_config = isinstance(model, ModelConfig)
    return Pipeline(
        ",".join(f"{getattr(task, 'name', task)}|{shots}" for task in tasks),
        parameters,
        EvaluationTracker(output_dir="out", save_details=details),
        model_config=model if is_config else None,
        model=network if is_config else model,
    )


@dataclasses.dataclass
class Outcome:
    scores: dict
    details: list
    report: dict | None

    @property
    def counts(self):
        return self.report["hits"], self.report["misses"]

    @property
    def responses(self):
        return [vars(detail.model_response) for detail in self.details]

    @property
    def answers(self):
        return [(detail.doc.query, detail.model_response.text) for detail in self.details]


def evaluate(model, *tasks, stock=False, **options):
    """One evaluation in a session with these options, or with lighteval as it comes."""
    selection = {name: options.pop(name) for name in options.keys() & make_pipeline.__kwdefaults__}
    with contextlib.nullcontext() if stock else evalcache.session(**options) as session:
        pipeline = make_pipeline(model, *tasks, **selection)
        pipeline.evaluate()
        pipeline.save_and_push_results()
    details = [row for _, rows in sorted(pipeline.get_details().items()) for row in rows]
    return Outcome(pipeline.get_results()["results"]["all"], details, session and session.report)


def call(model, docs, method="greedy_until", **options):
    """One direct call in a session. Returns the responses, then (hits, misses)."""
    with evalcache.session(**options) as session:
        responses = getattr(model, method)(docs)
    return responses, (session.report["hits"], session.report["misses"])
