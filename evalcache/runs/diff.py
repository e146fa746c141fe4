"""What differs between two runs, as `evalcache diff --json` prints it."""

from typing import Any

from evalcache.canonical import as_name
from evalcache.owner.differences import between, request_fields
from evalcache.runs.answers import Answer
from evalcache.runs.comparison import Comparison
from evalcache.runs.score_files import Scores
from evalcache.runs.scores import by_metric, paired_difference


def of_answers(comparison: Comparison, second: int = 1) -> dict[str, Any]:
    """Compare the models, prompts and answers of the first run and of the run at `second`."""
    left, right = comparison.answers[0], comparison.answers[second]
    pairs = [(old, new) for line in comparison.lines if (old := line[0]) and (new := line[second])]
    models = dict.fromkeys((old.model, new.model) for old, new in pairs)
    if not pairs and all(len({answer.model for answer in side}) == 1 for side in (left, right)):
        models = {(left[0].model, right[0].model): None}
    changed = [(old, new) for old, new in pairs if not old.says_the_same_as(new)]
    return {
        "first": comparison.runs[0].id,
        "second": comparison.runs[second].id,
        "paired": len(pairs),
        "changed": len(changed),
        "only_first": len(left) - len(pairs),
        "only_second": len(right) - len(pairs),
        "models": [
            {"first": old.name, "second": new.name, "differences": _sides(old.fields, new.fields)}
            for old, new in models
            if old.id != new.id
        ],
        "prompts": [
            _about(old, new)
            | {"differences": _sides(request_fields(old.request), request_fields(new.request))}
            for old, new in pairs
            if old.content != new.content
        ],
        "answers": [
            _about(old, new) | {"first": old.refusal or old.said, "second": new.refusal or new.said}
            for old, new in changed
        ],
    }


def of_scores(old: Scores, new: Scores) -> dict[str, Any] | None:
    """Compare two runs' scores question by question. Return None if they share no question."""
    shared = [question for question in old if question in new]
    if not shared:
        return None
    before, after = by_metric(old), by_metric(new)
    return {
        "questions": len(shared),
        "only_first": len(old) - len(shared),
        "only_second": len(new) - len(shared),
        "metrics": [
            {"task": task, "metric": metric, **difference}
            for (task, metric), values in before.items()
            if (difference := paired_difference(values, after.get((task, metric), {})))
        ],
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


def _sides(first: dict[str, Any], second: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"field": name, "first": a, "second": b} for name, a, b in between(first, second)]


def _about(old: Answer, new: Answer) -> dict[str, Any]:
    return {
        "task": as_name(new.request["task"]),
        "query": new.request["query"],
        "draw": new.draw,
        "first_key": old.key,
        "second_key": new.key,
    }
