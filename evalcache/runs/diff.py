"""Lists what differs between two runs, in the form that `evalcache diff --json` prints."""

from typing import Any

from evalcache.canonical import as_name
from evalcache.owner.differences import between, request_fields
from evalcache.runs.answers import Answer
from evalcache.runs.comparison import Comparison
from evalcache.runs.score_statistics import paired_difference, values_by_metric
from evalcache.runs.scores import Scores


def diff_answers(comparison: Comparison, second: int = 1) -> dict[str, Any]:
    """Compare the models, prompts and answers of the first run and of the run at `second`."""
    old_answers, new_answers = comparison.answers[0], comparison.answers[second]
    pairs = comparison.pairs_with_first(second)
    models = dict.fromkeys((old.model, new.model) for old, new in pairs)
    # Two runs that share no request can still be compared by model, if each has just one.
    if not pairs and _has_one_model(old_answers) and _has_one_model(new_answers):
        models = {(old_answers[0].model, new_answers[0].model): None}
    changed = [(old, new) for old, new in pairs if not old.has_same_output(new)]
    return {
        "first": comparison.runs[0].id,
        "second": comparison.runs[second].id,
        "paired": len(pairs),
        "changed": len(changed),
        "only_first": len(old_answers) - len(pairs),
        "only_second": len(new_answers) - len(pairs),
        "models": [
            {
                "first": old.name,
                "second": new.name,
                "differences": _differences(old.fields, new.fields),
            }
            for old, new in models
            if old.id != new.id
        ],
        "prompts": [
            _changed_prompt(old, new)
            for old, new in pairs
            if old.encoded_request != new.encoded_request
        ],
        "answers": [_changed_answer(old, new) for old, new in changed],
    }


def diff_scores(old: Scores, new: Scores) -> dict[str, Any] | None:
    """Compare two runs' scores question by question. Return None if they share no question."""
    shared = [question for question in old if question in new]
    if not shared:
        return None
    new_values = values_by_metric(new)
    metrics = []
    for (task, metric), old_values in values_by_metric(old).items():
        if difference := paired_difference(old_values, new_values.get((task, metric), {})):
            metrics.append({"task": task, "metric": metric, **difference._asdict()})
    return {
        "questions": len(shared),
        "only_first": len(old) - len(shared),
        "only_second": len(new) - len(shared),
        "metrics": metrics,
        "flips": [
            {
                "task": question.task,
                "id": new[question].id,
                "question": "\n".join(question.texts),
                "metric": metric,
                "first": value,
                "second": new[question].metrics[metric],
            }
            for question in shared
            for metric, value in sorted(old[question].metrics.items())
            if new[question].metrics.get(metric, value) != value
        ],
    }


def _has_one_model(answers: list[Answer]) -> bool:
    return len({answer.model for answer in answers}) == 1


def _changed_prompt(old: Answer, new: Answer) -> dict[str, Any]:
    differences = _differences(request_fields(old.request), request_fields(new.request))
    return _which_request(old, new) | {"differences": differences}


def _changed_answer(old: Answer, new: Answer) -> dict[str, Any]:
    first, second = old.response, new.response
    outputs = {"first": first.refusal or first.output, "second": second.refusal or second.output}
    return _which_request(old, new) | outputs


def _differences(first: dict[str, Any], second: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"field": name, "first": a, "second": b} for name, a, b in between(first, second)]


def _which_request(old: Answer, new: Answer) -> dict[str, Any]:
    request = new.request
    return {
        "task": as_name(request["task"]),
        "query": request["query"],
        "draw": new.response.draw,
        "first_key": old.response.key.hex(),
        "second_key": new.response.key.hex(),
    }
