"""The list of cases, and how one is run and judged."""

import contextlib
import dataclasses
import importlib
import importlib.util
import io
import logging
import traceback
import warnings

from poc import sandbox

SAFE, VULNERABLE, ERROR, SKIPPED = "SAFE", "VULNERABLE", "ERROR", "SKIPPED"


@dataclasses.dataclass(frozen=True)
class Case:
    """Names a function that notes its evidence in a list, and returns True if all was right."""

    name: str
    module: str
    title: str
    packages: tuple[str, ...]


def _cases(module, titles, *other_packages):
    """A case's folder is named for its harness."""
    packages = (module.partition("_cases")[0], *other_packages)
    return [Case(name, module, title, packages) for name, title in titles.items()]


CASES = [
    *_cases(
        "lighteval_cases.splits",
        {
            "crash": "Two splits collide in one call",
            "rebind": "The data changes upstream, in a task with two splits",
            "rebind_max_samples": "--max-samples changes, in a task with two splits",
        },
    ),
    *_cases(
        "lighteval_cases.stale",
        {
            "reordered_rows": "Rows are reordered and edited",
            "edited_prompt": "The prompt function is edited",
            "changed_few_shots": "The few-shot pool changes",
            "overwritten_checkpoint": "A checkpoint is overwritten at its path",
            "changed_in_memory": "A model is trained in memory",
        },
    ),
    *_cases(
        "lighteval_cases.responses",
        {
            "inexact_floats": "Logprobs pass through the cache",
            "perplexity": "A perplexity task",
            "dropped_response": "A generation comes with logprobs",
            "async_backend": "An async backend",
            "short_reply": "A backend returns too few responses",
        },
    ),
    *_cases("lighteval_cases.api", {"stored_failure": "An API call fails"}, "litellm"),
    *_cases(
        "lighteval_cases.files",
        {
            "interrupted_run": "A run is interrupted",
            "interrupted_write": "A write stops halfway",
            "two_writers": "Two jobs write at once",
            "ranks_disagree": "Ranks have different miss lists",
            "flipped_bit": "One bit flips on disk",
        },
    ),
    *_cases(
        "lighteval_cases.misses",
        {
            "new_api_key": "The API key, batch size and concurrency change",
            "new_metric": "A metric is added",
            "unstable_task_hash": "A task is defined like gsm8k",
            "odd_model_name": "A model's name has [ or ::",
            "odd_task_name": "A task's name has a slash",
            "model_without_cache": "A custom model has no _cache",
        },
    ),
    *_cases(
        "lm_eval_cases.cases",
        {
            "other_model": "Two models share --use_cache",
            "copied_repeats": "Sampled repeats without do_sample",
            "stale_requests": "A prompt is edited under --cache_requests",
        },
    ),
    *_cases(
        "lm_eval_cases.cases", {"stored_null": "An API sends null content"}, "aiohttp", "tenacity"
    ),
    *_cases(
        "inspect_ai_cases.cases",
        {
            "overwritten_weights": "Weights are overwritten at their path",
            "shared_answer": "Two samples have one prompt",
            "new_device": "The device changes",
        },
    ),
    *_cases("inspect_ai_cases.cases", {"other_server": "OPENAI_BASE_URL changes"}, "openai"),
]


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    title: str
    verdict: str
    evidence: list[str]


def run(case):
    for package in case.packages:
        if not importlib.util.find_spec(package):
            return Result(case.name, case.title, SKIPPED, [f"{package} is not installed"])
    evidence = []
    try:
        with sandbox.scratch_folder(), _silence():
            check = getattr(importlib.import_module(f"poc.{case.module}"), case.name)
            verdict = SAFE if check(evidence) else VULNERABLE
    except Exception:
        # Each case catches the one failure that it is about. Any other proves nothing.
        verdict = ERROR
        evidence += traceback.format_exc().splitlines()
    return Result(case.name, case.title, verdict, evidence)


@contextlib.contextmanager
def _silence():
    logging.disable(logging.CRITICAL)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
