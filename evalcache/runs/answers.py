"""Loads a recorded run's requests and answers, in the form in which runs are compared."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.canonical import as_name, decode, encode_key
from evalcache.keys import names_task
from evalcache.runs.recorded import RecordedRun
from evalcache.runs.refusals import refusal_in
from evalcache.store.records import output_of
from evalcache.store.rows import Row


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A model that answered in a run. `fields` are the keyed parts of its identity."""

    id: str
    name: str
    fields: dict[str, Any]


class Response(NamedTuple):
    """The parts of a stored response that a comparison uses."""

    key: bytes
    draw: int
    # What the model generated or scored, without the response's ids, times and token counts.
    output: Any
    # The model's reason, which may be empty, if the API marked the response as a refusal.
    refusal: str | None
    # The prompt as it was sent to the model. Only lighteval's responses hold it.
    sent_prompt: Any
    # Whether the output is lighteval's list of logprobs, with no generated text.
    is_logprobs: bool


@dataclasses.dataclass(eq=False, slots=True)
class Answer:
    """One request of a run, and the model's response to it.

    A run may have hundreds of thousands of these. So the request and the response are held encoded,
    which takes a fraction of the memory, and `request` and `response` decode them at each use.
    """

    model: Model
    # The task's name, without lighteval's number of shots.
    task: str
    # This leaves out the number of the `--repeat`, so that the requests of two repeats are equal.
    encoded_request: bytes
    encoded_response: bytes
    # Its place among the run's answers to the same request. Draws may have gaps, so they are
    # no basis for pairing.
    sample: int = 0

    @property
    def request(self) -> dict[str, Any]:
        """The request's `task`, `split`, `method`, `query`, `choices` and `params`."""
        request: dict[str, Any] = decode(self.encoded_request)
        return request

    @property
    def response(self) -> Response:
        return Response(*decode(self.encoded_response))

    def has_same_output(self, other: "Answer") -> bool:
        """Return whether two answers say exactly the same, or are refusals for the same reason."""
        own, theirs = self.response, other.response
        # Bytes are compared because NaN differs from itself, and 1 equals True.
        is_same = encode_key(own.output, "response") == encode_key(theirs.output, "response")
        return is_same and own.refusal == theirs.refusal


def load_answers(runs: Sequence[RecordedRun], task: str | None = None) -> list[list[Answer]]:
    """Return the answers that each run used, sorted by task and query. `task` selects one task."""
    loaded = _read_with_shared_requests(runs, task)
    for answers in loaded:
        answers.sort(key=_sort_key)
        _number_samples(answers)
    return loaded


def without_shots(task: str) -> str:
    """Return a task's name without the number of shots that lighteval adds, as in `mmlu|5`."""
    return task.rpartition("|")[0] or task


def _read_with_shared_requests(runs: Sequence[RecordedRun], task: str | None) -> list[list[Answer]]:
    """Read each run's answers. Compared runs mostly ask the same, so a request is held once."""
    requests: dict[bytes, bytes] = {}
    loaded: list[list[Answer]] = [[] for _ in runs]
    for run, answers in zip(runs, loaded, strict=True):
        for answer in _read_answers(run, task):
            request = answer.encoded_request
            answer.encoded_request = requests.setdefault(request, request)
            answers.append(answer)
    return loaded


def _read_answers(run: RecordedRun, only_task: str | None) -> Iterator[Answer]:
    record = run.record
    names = {each["id"]: each["name"] for each in [*record["models"], *record.get("borrowed", ())]}
    models: dict[str, Model] = {}

    @functools.cache
    def model_and_task(about: bytes) -> tuple[Model, str]:
        fields = decode(about)
        model = Model(fields["model_id"], names.get(fields["model_id"], ""), fields["model"])
        return models.setdefault(model.id, model), str(as_name(fields["task"]))

    short_name = functools.cache(without_shots)  # A task's answers then share one string.
    for _, about, row in run.rows():
        model, task = model_and_task(about)
        if only_task is None or names_task(only_task, task):
            yield _answer_from(row, model, short_name(task))


def _answer_from(row: Row, model: Model, task: str) -> Answer:
    request, encoded_request = decode(row.request), row.request
    if request.pop("repeat", None) is not None:
        encoded_request = encode_key(request, "request")
    payload = decode(row.payload)
    output = output_of(payload)
    is_from_lighteval = isinstance(payload, dict) and "input_tokens" in payload
    response = Response(
        key=row.key,
        draw=row.draw,
        output=output,
        refusal=refusal_in(payload),
        sent_prompt=payload.get("input") if is_from_lighteval else None,
        is_logprobs=is_from_lighteval and output is payload.get("logprobs"),
    )
    return Answer(model, task, encoded_request, encode_key(list(response), "response"))


def _sort_key(answer: Answer) -> tuple[str, str, int, bytes]:
    response = answer.response
    return answer.task, str(answer.request["query"]), response.draw, response.key


def _number_samples(answers: list[Answer]) -> None:
    seen: Counter[tuple[str, bytes]] = Counter()
    for answer in answers:
        asked = answer.model.id, answer.encoded_request
        answer.sample = seen[asked]
        seen[asked] += 1
