"""One evaluation, in words that every harness has a meaning for."""

import base64
import dataclasses
import importlib
import io
from typing import Any

import evalcache

HARNESSES = ("lighteval", "lm_eval", "inspect_ai")
CLIENTS = (*HARNESSES, "http")


@dataclasses.dataclass(frozen=True)
class Job:
    # A server's URL, or a checkpoint's folder.
    model: Any
    questions: tuple = ("one", "two", "three")
    # The rows of a second split.
    validation: tuple = ()
    model_name: str = "m"
    api_key: str = "dummy-key"
    task: str = "t"
    template: str = "{}"
    limit: int | None = None
    temperature: float = 0.0
    stop: str = "\n"
    max_tokens: int = 4
    # A second task, with the same questions and this token cap.
    other_max_tokens: int | None = None
    repeats: int = 1
    metrics: int = 1
    image: Any = None

    @property
    def is_local(self):
        return not isinstance(self.model, str)

    @property
    def image_url(self):
        if isinstance(self.image, str):
            return self.image
        self.image.save(file := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class Outcome:
    # Each question with each of its answers, or None if the harness gave up.
    answers: list | None
    report: dict

    @property
    def counts(self):
        return self.report["hits"], self.report["misses"]


def run(harness, job, **options):
    driver = importlib.import_module(f"tests.adapters.contract.with_{harness}")
    answers = None
    with evalcache.session(**options) as session:
        answers = driver.run(job)
    return Outcome(answers and sorted(answers), session.report)
