"""Computes the 95% interval of a mean score, and the paired difference between two runs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from evalcache.runs.scores import QuestionId, Scores

# The two-sided 95% points of the normal distribution, and of Student's t for 1 to 9 degrees of
# freedom.
_Z = 1.95996
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)

# One metric's value for each question.
MetricValues = dict[QuestionId, float]


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


class PairedDifference(NamedTuple):
    """How one metric differs between two runs, on the questions that both have.

    The names of the fields are those of `evalcache diff --json`.
    """

    questions: int
    # Each run's mean, and the second less the first.
    first: float
    second: float
    difference: float
    # It is None if there is only one question.
    interval: Interval | None
    # The numbers of questions whose score rose and fell.
    better: int
    worse: int


def values_by_metric(scores: Scores) -> dict[tuple[str, str], MetricValues]:
    """Return a run's values under each pair of a task and a metric."""
    values: dict[tuple[str, str], MetricValues] = defaultdict(dict)
    for question, scored in scores.items():
        for metric, value in scored.metrics.items():
            values[question.task, metric][question] = value
    return dict(values)


def interval_of_mean(values: Sequence[float]) -> Interval | None:
    """Return the interval of a mean score, or None if there are too few values for one.

    Scores of 0 and 1 get Wilson's interval, as Student's has no width at a perfect score.
    """
    if set(values) <= {0, 1}:
        return _wilson_interval(values)
    return _student_interval(values)


def paired_difference(first: MetricValues, second: MetricValues) -> PairedDifference | None:
    """Compare a metric on the questions that both runs have. Return None if there are none."""
    pairs = [(value, second[question]) for question, value in first.items() if question in second]
    if not pairs:
        return None
    changes = [after - before for before, after in pairs]
    return PairedDifference(
        questions=len(pairs),
        first=statistics.fmean(before for before, _ in pairs),
        second=statistics.fmean(after for _, after in pairs),
        difference=statistics.fmean(changes),
        interval=_student_interval(changes),
        better=sum(change > 0 for change in changes),
        worse=sum(change < 0 for change in changes),
    )


def critical_t(degrees: int) -> float:
    """Return the two-sided 95% point of Student's t, for this many degrees of freedom."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    # Past the table, this series is right to three digits.
    return _Z + 2.37227 / degrees + 2.8225 / degrees**2 + 2.556 / degrees**3


def _wilson_interval(values: Sequence[float]) -> Interval:
    count, share = len(values), statistics.fmean(values)
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    margin = _Z * math.sqrt(count * share * (1 - share) + _Z**2 / 4) / (count + _Z**2)
    return Interval(max(0.0, middle - margin), min(1.0, middle + margin))


def _student_interval(values: Sequence[float]) -> Interval | None:
    count = len(values)
    if count < 2:
        return None
    mean = statistics.fmean(values)
    margin = critical_t(count - 1) * statistics.stdev(values) / math.sqrt(count)
    return Interval(mean - margin, mean + margin)
