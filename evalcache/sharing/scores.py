"""Compares two runs' scores question by question."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from evalcache.errors import InputError
from evalcache.leaks.inputs.results import Result, read_results

_TIME = r"\d{4}-\d\d-\d\dT[\d.:+-]+"
# Student's t for 95%, by degrees of freedom. From 10 on, a series gives it to three digits.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)

# By task and question: each repeat's result.
_Questions = dict[tuple[str, tuple[str, ...]], list[Result]]


def compare(first: str, second: str, warnings: list[str]) -> dict[str, Any]:
    files = [_by_task(path, warnings) for path in (first, second)]
    if len(files[0]) == len(files[1]) == 1:  # Whatever the two are called.
        files[1] = dict(zip(files[0], files[1].values(), strict=True))
    old, new = _told_apart(*map(_questions, files))
    shared = [question for question in old if question in new]
    if not shared:
        raise InputError(f"{first} and {second} have no question in common.")
    scores = defaultdict(list)
    flips = []
    for question in shared:
        before, after = _means(old[question]), _means(new[question])
        for metric in sorted(before.keys() & after.keys()):
            scores[question[0], metric].append((before[metric], after[metric]))
            if before[metric] != after[metric]:
                about = {
                    "task": question[0],
                    "id": new[question][0].id,
                    "question": "\n".join(question[1]),
                }
                flips.append(
                    about | {"metric": metric, "first": before[metric], "second": after[metric]}
                )
    return {
        "questions": len(shared),
        "only_first": len(old) - len(shared),
        "only_second": len(new) - len(shared),
        "metrics": [
            {"task": t, "metric": m, **_difference(pairs)} for (t, m), pairs in scores.items()
        ],
        "flips": flips,
    }


def _by_task(path: str, warnings: list[str]) -> dict[str, list[Result]]:
    """A harness names each file by its task and its time."""
    tasks: dict[str, list[Result]] = {}
    for file, results in read_results(path, warnings).items():
        name = PurePath(file).stem
        match = re.fullmatch(rf"(?:samples|details)_(.+?)(?:\|\d+)?_{_TIME}|{_TIME}_(.+)_\w+", name)
        task = (match[1] or match[2]) if match else name
        if tasks.setdefault(task, results) is not results:
            raise InputError(f"{path} holds several runs of {task}. Give one's file or folder.")
    return tasks


def _questions(tasks: dict[str, list[Result]]) -> _Questions:
    questions: _Questions = defaultdict(list)
    for task, results in tasks.items():
        for result in results:
            questions[task, tuple(dict.fromkeys(result.texts or [result.doc or result.id]))].append(
                result
            )
    return questions


def _told_apart(*runs: _Questions) -> Iterator[_Questions]:
    """Rows that share their text may differ in a number, and are then no repeats."""
    vague = {q for run in runs for q, results in run.items() if len({r.doc for r in results}) > 1}
    for run in runs:
        questions: _Questions = defaultdict(list)
        for (task, texts), results in run.items():
            for result in results:
                questions[task, (result.doc,) if (task, texts) in vague else texts].append(result)
        yield questions


def _means(repeats: list[Result]) -> dict[str, float]:
    """Repeats of a question are not independent, so they count as one."""
    names = {name for result in repeats for name in result.metrics}
    return {n: statistics.fmean(r.metrics[n] for r in repeats if n in r.metrics) for n in names}


def _difference(pairs: list[tuple[float, float]]) -> dict[str, Any]:
    changes = [after - before for before, after in pairs]
    mean, count = statistics.fmean(changes), len(changes)
    reach = _t(count - 1) * statistics.stdev(changes) / math.sqrt(count) if count > 1 else None
    return {
        "questions": count,
        "first": statistics.fmean(before for before, _ in pairs),
        "second": statistics.fmean(after for _, after in pairs),
        "difference": mean,
        "interval": None if reach is None else [mean - reach, mean + reach],
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def _t(degrees: int) -> float:
    if degrees <= len(_T):
        return _T[degrees - 1]
    return 1.95996 + 2.37227 / degrees + 2.8225 / degrees**2 + 2.556 / degrees**3
