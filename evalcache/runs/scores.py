"""The statistics of scores: a mean over questions, a paired difference, and their 95% intervals."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.runs.score_files import Question, Scores

# Student's t for 95%, by degrees of freedom. From 10 on, a series gives it to three digits.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)
_Z = 1.95996

# One metric's value for each question.
Values = dict[Question, float]


def by_metric(scores: Scores) -> dict[tuple[str, str], Values]:
    """Return the values of each task and metric."""
    values: dict[tuple[str, str], Values] = defaultdict(dict)
    for question, scored in scores.items():
        for metric, value in scored.metrics.items():
            values[question.task, metric][question] = value
    return dict(values)


def interval_of_mean(values: Sequence[float]) -> list[float] | None:
    """Use Wilson's interval for right and wrong, as Student's has no width at a perfect score."""
    if not set(values) <= {0, 1}:
        return _student(values)
    count, share = len(values), statistics.fmean(values)
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    reach = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, middle - reach), min(1.0, middle + reach)]


def paired_difference(
    first: Mapping[Question, float], second: Mapping[Question, float]
) -> dict[str, Any] | None:
    """Compare a metric on the questions that both runs have. Return None if there are none."""
    pairs = [(value, second[question]) for question, value in first.items() if question in second]
    if not pairs:
        return None
    changes = [after - before for before, after in pairs]
    return {
        "questions": len(pairs),
        "first": statistics.fmean(before for before, _ in pairs),
        "second": statistics.fmean(after for _, after in pairs),
        "difference": statistics.fmean(changes),
        "interval": _student(changes),
        "better": sum(change > 0 for change in changes),
        "worse": sum(change < 0 for change in changes),
    }


def _student(values: Sequence[float]) -> list[float] | None:
    if (count := len(values)) < 2:
        return None
    mean = statistics.fmean(values)
    reach = _t(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return [mean - reach, mean + reach]


def _t(degrees: int) -> float:
    if degrees <= len(_T):
        return _T[degrees - 1]
    return _Z + 2.37227 / degrees + 2.8225 / degrees**2 + 2.556 / degrees**3
