"""Finds the runs that differ only in `--repeat`, and so are samples of one evaluation."""

from evalcache.runs.comparison import Comparison


def groups_of(comparison: Comparison) -> list[list[int]]:
    """Return the places of the runs in each group. Most groups have one run."""
    runs = comparison.runs
    groups: list[list[int]] = []
    for place, run in enumerate(runs):
        for group in groups:
            # A rerun of a repeat has that repeat's answers, so it is no further sample.
            is_new = all(runs[member].repeat != run.repeat for member in group)
            if is_new and _are_alike(comparison, group[0], place):
                group.append(place)
                break
        else:
            groups.append([place])
    return groups


def _are_alike(comparison: Comparison, *places: int) -> bool:
    first, second = (comparison.runs[place].record for place in places)
    old, new = (
        {(answer.model.id, answer.task, answer.content) for answer in comparison.answers[place]}
        for place in places
    )
    if old == new:
        return True
    # A judge's prompt or a later turn holds a sampled answer, so it differs between repeats. The
    # same command, with the same models and some equal requests in each task, shows that case.
    models = [{model for model, _, _ in side} for side in (old, new)]
    tasks = [{task for _, task, _ in side} for side in (old & new, old | new)]
    is_same_command = first.get("command") == second.get("command")
    return is_same_command and models[0] == models[1] and tasks[0] == tasks[1]
