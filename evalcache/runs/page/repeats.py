"""Finds the runs that differ only in `--repeat`, and so are samples of one evaluation."""

from typing import NamedTuple

from evalcache.runs.comparison import Comparison


class _Asked(NamedTuple):
    model_id: str
    task: str
    request: bytes


def group_repeats(comparison: Comparison) -> list[list[int]]:
    """Group the runs that are repeats of each other, by their indices. Most groups have one run."""
    runs = comparison.runs
    groups: list[list[int]] = []
    for index, run in enumerate(runs):
        for group in groups:
            # A rerun of a repeat has that repeat's answers, so it is no further sample.
            is_new = all(runs[member].repeat != run.repeat for member in group)
            if is_new and _are_same_evaluation(comparison, group[0], index):
                group.append(index)
                break
        else:
            groups.append([index])
    return groups


def _are_same_evaluation(comparison: Comparison, first: int, second: int) -> bool:
    old, new = _requests_of(comparison, first), _requests_of(comparison, second)
    if old == new:
        return True
    # A judge's prompt or a later turn holds a sampled answer, so it differs between repeats. The
    # same command, with the same models and some equal requests in each task, shows that case.
    runs = comparison.runs
    return (
        runs[first].record.get("command") == runs[second].record.get("command")
        and {each.model_id for each in old} == {each.model_id for each in new}
        and {each.task for each in old & new} == {each.task for each in old | new}
    )


def _requests_of(comparison: Comparison, run: int) -> set[_Asked]:
    answers = comparison.answers[run]
    return {_Asked(answer.model.id, answer.task, answer.encoded_request) for answer in answers}
