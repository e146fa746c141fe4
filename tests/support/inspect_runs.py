"""Real Inspect evaluations of small tasks."""

import contextlib
import dataclasses

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import exact

import evalcache


def task(rows, name="t", **options):
    samples = [Sample(row, target=row.upper()) if isinstance(row, str) else row for row in rows]
    return inspect_ai.Task(samples, name=name, **{"scorer": exact(), **options})


def chat_api(url, name="m", key="dummy", **options):
    return get_model(
        f"openai-api/local/{name}", base_url=url, api_key=key, memoize=False, **options
    )


@dataclasses.dataclass
class Outcome:
    logs: list
    report: dict | None

    @property
    def counts(self):
        return self.report["hits"], self.report["misses"]

    @property
    def samples(self):
        return [sample for log in self.logs for sample in log.samples]

    @property
    def answers(self):
        return {(sample.id, sample.epoch): sample.output.completion for sample in self.samples}


def run(model, *tasks, **options):
    defaults = {"display": "none", "log_dir": "logs", "max_retries": 0, "log_realtime": False}
    return inspect_ai.eval(list(tasks), model=model, **defaults | options)


def evaluate(model, *tasks, stock=False, arguments=None, **options):
    with contextlib.nullcontext() if stock else evalcache.session(**options) as session:
        logs = run(model, *tasks, **arguments or {})
    return Outcome(logs, session and session.report)
