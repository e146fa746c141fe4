"""Real lm-eval evaluations of small local tasks."""

import contextlib
import dataclasses
from unittest import mock

import datasets
import lm_eval
from lm_eval.api.task import ConfigurableTask, TaskConfig
from lm_eval.tasks import TaskManager

import evalcache

KINDS = ("generate_until", "multiple_choice", "loglikelihood_rolling")
IS_OLD = not hasattr(TaskConfig, "custom_dataset")


def task(rows, kind="generate_until", name=None, split="test", **config):
    rows = [row if isinstance(row, dict) else {"q": row} for row in rows]
    defaults = {
        "generate_until": {
            "doc_to_target": "{{q | upper}}",
            "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        },
        "multiple_choice": {"doc_to_choice": ["yes", "no", "n"], "doc_to_target": 0},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "q"},
    }[kind]
    data = datasets.DatasetDict({split: datasets.Dataset.from_list(rows)})
    return {
        "task": name or kind,
        **_loading(data, split),
        "test_split": split,
        "output_type": kind,
        "doc_to_text": "q",
        **defaults,
        **config,
    }


def _loading(data, split):
    if not IS_OLD:
        return {"custom_dataset": lambda **metadata: data}
    # lm-eval 0.4.8 must load some file, whose rows are then replaced.
    file = {"dataset_path": "text", "dataset_kwargs": {"data_files": {split: __file__}}}
    return file | {"process_docs": lambda rows: data[split]}


def hf(checkpoint, **arguments):
    given = {"pretrained": str(checkpoint), "device": "cpu", **arguments}
    return {"model": "hf", "model_args": given}


def chat_api(url, **arguments):
    given = {"model": "m", "base_url": f"{url}/chat/completions", "max_retries": 1, **arguments}
    return {"model": "local-chat-completions", "model_args": given, "apply_chat_template": True}


@dataclasses.dataclass
class Outcome:
    results: dict | None
    report: dict | None

    @property
    def counts(self):
        return self.report["hits"], self.report["misses"]

    @property
    def responses(self):
        return {
            name: [row["resps"] for row in sorted(rows, key=lambda row: row["doc_id"])]
            for name, rows in self.results["samples"].items()
        }


def simple_evaluate(model, *tasks, **options):
    model = model if isinstance(model, dict) else {"model": model}
    if IS_OLD:  # It loses the name of a task that is given as a dict.
        tasks = [ConfigurableTask(config=dict(task)) for task in tasks]
    # These two list the installed packages and ask the Hub, which takes seconds.
    with (
        mock.patch("lm_eval.evaluator.add_env_info"),
        mock.patch("huggingface_hub.HfApi.model_info"),
    ):
        manager = TaskManager(include_defaults=False)
        return lm_eval.simple_evaluate(
            **model, tasks=list(tasks), task_manager=manager, bootstrap_iters=0, **options
        )


def evaluate(model, *tasks, stock=False, arguments=None, **options):
    """`model` is an LM, or the arguments that name one."""
    with contextlib.nullcontext() if stock else evalcache.session(**options) as session:
        results = simple_evaluate(model, *tasks, **arguments or {})
    return Outcome(results, session and session.report)
