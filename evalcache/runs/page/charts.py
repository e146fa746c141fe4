"""The Scores: a chart for each task and metric, with a row for each run or group of repeats."""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from evalcache.runs.comparison import Comparison
from evalcache.runs.repeats import groups_of
from evalcache.runs.scores import Values, by_metric, interval_of_mean, paired_difference

_MOST_STEPS = 5


@dataclasses.dataclass(frozen=True)
class Axis:
    """A scale whose ends are round numbers."""

    ticks: list[float]

    @classmethod
    def around(cls, values: Sequence[float]) -> "Axis":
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

    runs: list[int]
    questions: int
    score: float
    interval: list[float] | None
    # Each repeat's own score, and their standard deviation. One run has neither.
    repeats: list[float]
    deviation: float | None
    # The paired difference from the chart's first row.
    change: dict[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Chart:
    task: str
    metric: str
    rows: list[Row]
    score_axis: Axis
    change_axis: Axis


def charts_of(comparison: Comparison) -> list[Chart]:
    values = [by_metric(scores) for scores in comparison.scores]
    groups = groups_of(comparison)
    names = dict.fromkeys(name for run in values for name in run)
    charts = []
    for name in sorted(names, key=lambda name: name[0]):
        scored = [{run: values[run][name] for run in g if name in values[run]} for g in groups]
        charts.append(_chart(*name, list(filter(None, scored))))
    return charts


def _chart(task: str, metric: str, groups: list[dict[int, Values]]) -> Chart:
    rows: list[Row] = []
    means = [_mean_by_question(list(group.values())) for group in groups]
    for group, own in zip(groups, means, strict=True):
        repeats = [statistics.fmean(v.values()) for v in group.values()] if len(group) > 1 else []
        rows.append(
            Row(
                runs=list(group),
                questions=len(own),
                score=statistics.fmean(own.values()),
                interval=interval_of_mean(list(own.values())),
                repeats=repeats,
                deviation=statistics.stdev(repeats) if repeats else None,
                change=paired_difference(means[0], own) if rows else None,
            )
        )
    scores = [x for row in rows for x in (row.score, *row.repeats, *(row.interval or ()))]
    changes = [row.change for row in rows if row.change]
    ends = [x for change in changes for x in (change["difference"], *(change["interval"] or ()))]
    return Chart(task, metric, rows, Axis.around(scores), Axis.around([0, *ends]))


def _mean_by_question(repeats: list[Values]) -> Values:
    if len(repeats) == 1:
        return repeats[0]
    values = defaultdict(list)
    for repeat in repeats:
        for question, value in repeat.items():
            values[question].append(value)
    return {question: statistics.fmean(own) for question, own in values.items()}
