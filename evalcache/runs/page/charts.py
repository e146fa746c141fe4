"""Builds the page's Scores view: a chart for each task and metric.

A chart has a row for each run, or for each group of runs that differ only in `--repeat`.
"""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from evalcache.runs.comparison import Comparison
from evalcache.runs.page.repeats import group_repeats
from evalcache.runs.score_statistics import (
    Interval,
    MetricValues,
    PairedDifference,
    interval_of_mean,
    paired_difference,
    values_by_metric,
)

_MOST_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Axis:
    """A scale whose ends are round numbers."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
        """Return an axis that covers these values, in steps of 1, 2 or 5 times a power of ten."""
        low, high = min(values), max(values)
        if math.isclose(low, high, abs_tol=1e-12):
            margin = abs(low) / 10 or 0.1
            low, high = low - margin, high + margin
        unit = 10 ** math.floor(math.log10((high - low) / _MOST_STEPS))
        step = next(unit * n for n in (1, 2, 5, 10, 20) if unit * n * _MOST_STEPS >= high - low)
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        return cls([number * step for number in range(first, last + 1)])

    def at(self, value: float) -> str:
        """Return a value's place, as a percentage of the chart's width."""
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


@dataclasses.dataclass(frozen=True)
class Row:
    """The score of one run, or of a group of repeats."""

    # The indices of its runs in the comparison.
    runs: list[int]
    questions: int
    score: float
    interval: Interval | None
    # Each repeat's own score, and their standard deviation. A single run has neither.
    repeats: list[float]
    deviation: float | None
    # The difference from the chart's first row, if this is another and they share a question.
    change: PairedDifference | None


@dataclasses.dataclass(frozen=True)
class Chart:
    """One metric of one task, with an axis for the scores and one for their differences."""

    task: str
    metric: str
    rows: list[Row]
    score_axis: Axis
    change_axis: Axis


def build_charts(comparison: Comparison) -> list[Chart]:
    """Return a chart for each task and metric that any run has scores for, sorted by task."""
    runs = [values_by_metric(scores) for scores in comparison.scores]
    groups = group_repeats(comparison)
    names = dict.fromkeys(name for run in runs for name in run)
    charts = []
    for task, metric in sorted(names, key=lambda name: name[0]):
        values = {n: run[task, metric] for n, run in enumerate(runs) if (task, metric) in run}
        scored = [{run: values[run] for run in group if run in values} for group in groups]
        charts.append(_chart(task, metric, [group for group in scored if group]))
    return charts


def _chart(task: str, metric: str, groups: list[dict[int, MetricValues]]) -> Chart:
    """Make a chart. Each group has the values of one row's runs, under their indices."""
    baseline = _mean_by_question(list(groups[0].values()))
    rows = [_row(groups[0], None), *(_row(group, baseline) for group in groups[1:])]
    scores, changes = [], [0.0]
    for row in rows:
        scores += [row.score, *row.repeats, *(row.interval or ())]
        if row.change:
            changes += [row.change.difference, *(row.change.interval or ())]
    return Chart(task, metric, rows, Axis.around(scores), Axis.around(changes))


def _row(group: dict[int, MetricValues], baseline: MetricValues | None) -> Row:
    means = _mean_by_question(list(group.values()))
    repeats = []
    if len(group) > 1:
        repeats = [statistics.fmean(values.values()) for values in group.values()]
    return Row(
        runs=list(group),
        questions=len(means),
        score=statistics.fmean(means.values()),
        interval=interval_of_mean(list(means.values())),
        repeats=repeats,
        deviation=statistics.stdev(repeats) if repeats else None,
        change=paired_difference(baseline, means) if baseline else None,
    )


def _mean_by_question(repeats: list[MetricValues]) -> MetricValues:
    values = defaultdict(list)
    for repeat in repeats:
        for question, value in repeat.items():
            values[question].append(value)
    return {question: statistics.fmean(own) for question, own in values.items()}
