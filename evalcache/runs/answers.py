"""A recorded run's requests with their answers, in the form in which runs are compared."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable
from typing import Any

from evalcache.canonical import as_name, decode, encode_key
from evalcache.keys import names_task
from evalcache.runs.recorded import RecordedRun
from evalcache.runs.refusals import refusal_in
from evalcache.store.records import said
from evalcache.store.rows import Row


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A model that answered in a run. `fields` are the keyed parts of its identity."""

    id: str
    name: str
    fields: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Answer:
    """One request of a run, and what the model said to it."""

    key: str
    model: Model
    # The request as plain data and as bytes. Neither says which `--repeat` it belongs to.
    request: dict[str, Any]
    content: bytes
    # The task's name, without lighteval's number of shots.
    task: str
    draw: int
    # The response without its ids, times and token counts.
    said: Any
    # The model's reason, which may be empty, if the API marked the response as a refusal.
    refusal: str | None
    # lighteval's responses hold the prompt as it was sent, and the logprob of each choice.
    sent: Any
    logprobs: Any
    # Its place among the run's answers to the same request. Draws may have gaps, so they are
    # no basis for pairing.
    sample: int = 0

    @functools.cached_property
    def slot(self) -> Hashable:
        """Which of a question's several requests and samples this is."""
        request = self.request
        epoch = request["params"].get("epoch")
        return self.task, str(request["method"]), str(request["split"]), self.sample, str(epoch)

    @functools.cached_property
    def question(self) -> bytes:
        """What is asked, without the settings and the examples."""
        return encode_key([self.request["query"], self.request["choices"]], "request")

    def says_the_same_as(self, other: "Answer") -> bool:
        # Bytes are compared because NaN differs from itself, and 1 equals True.
        is_same = encode_key(self.said, "") == encode_key(other.said, "")
        return is_same and self.refusal == other.refusal


def answers_of(run: RecordedRun, task: str | None = None) -> list[Answer]:
    """Return the answers that a run used, sorted by task and query. `task` selects one task."""
    record = run.record
    names = {each["id"]: each["name"] for each in [*record["models"], *record.get("borrowed", ())]}
    models: dict[str, Model] = {}

    @functools.cache
    def model_and_task(encoded: bytes) -> tuple[Model, str]:
        about = decode(encoded)
        model = Model(about["model_id"], names.get(about["model_id"], ""), about["model"])
        return models.setdefault(model.id, model), str(as_name(about["task"]))

    answers = []
    for _, about, row in run.rows():
        model, own_task = model_and_task(about)
        if task is None or names_task(task, own_task):
            answers.append(_answer(model, without_shots(own_task), row))
    answers.sort(key=lambda each: (each.task, str(each.request["query"]), each.draw, each.key))
    seen: Counter[tuple[str, bytes]] = Counter()
    for answer in answers:
        answer.sample = seen[answer.model.id, answer.content]
        seen[answer.model.id, answer.content] += 1
    return answers


def without_shots(task: str) -> str:
    return task.rpartition("|")[0] or task


def _answer(model: Model, task: str, row: Row) -> Answer:
    request, response, content = decode(row.request), decode(row.payload), row.request
    if request.pop("repeat", None) is not None:
        content = encode_key(request, "request")
    is_lighteval_s = isinstance(response, dict) and "input_tokens" in response
    return Answer(
        key=row.key.hex(),
        model=model,
        request=request,
        content=content,
        task=task,
        draw=row.draw,
        said=said(response),
        refusal=refusal_in(response),
        sent=response.get("input") if is_lighteval_s else None,
        logprobs=response.get("logprobs") if is_lighteval_s else None,
    )
