"""Reads several runs, and holds them side by side: their answers, and their scores if any."""

import dataclasses
from collections.abc import Sequence

from evalcache.errors import InputError
from evalcache.runs import score_files
from evalcache.runs.answers import Answer, answers_of, without_shots
from evalcache.runs.pairing import Line, line_up
from evalcache.runs.recorded import RecordedRun
from evalcache.runs.score_files import Scores
from evalcache.terminal import plural


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`answers`, `scores` and each line have one member for each run."""

    runs: Sequence[RecordedRun]
    answers: list[list[Answer]]
    lines: list[Line]
    scores: list[Scores]
    warnings: list[str]


def compare(
    runs: Sequence[RecordedRun], task: str | None = None, score_paths: Sequence[str] = ()
) -> Comparison:
    """Compare runs. `score_paths` take the place of the score files that their records name."""
    if score_paths and len(score_paths) != len(runs):
        raise InputError(
            f"--scores has {plural(len(score_paths), 'path')} for {plural(len(runs), 'run')}. "
            "Give one file or folder for each run, in the same order."
        )
    warnings: list[str] = []
    answers = [answers_of(run, task) for run in runs]
    if task is not None and not any(answers):
        known = sorted(set().union(*map(_tasks_of, runs)))
        raise InputError(f"No run has the task {task}. They have: {', '.join(known[:20])}")
    by_task = [score_files.read_path(path, warnings) for path in score_paths]
    by_task = by_task or [score_files.read_noted(run, warnings) for run in runs]
    if task is not None:
        others = set().union(*map(_tasks_of, runs)) - {without_shots(task)}
        by_task = [score_files.without_tasks(results, others) for results in by_task]
    scores = score_files.by_question(by_task, named_by_user=bool(score_paths))
    lines = line_up(answers)
    scores[1:] = [_following_edits(scores, lines, run) for run in range(1, len(runs))]
    return Comparison(runs, answers, lines, scores, warnings)


def _following_edits(scores: Sequence[Scores], lines: Sequence[Line], run: int) -> Scores:
    """Give a run's scored questions the first run's names, where their prompts were paired.

    lighteval logs the prompt and not the data set's row, so an edited template renames them all.
    """
    first, own = scores[0], scores[run]
    unpaired = {
        (question.task, prompt): question
        for question, scored in first.items()
        if not (question in own or scored.has_row)
        for prompt in scored.prompts
    }
    if not unpaired:
        return own
    before = {
        str(new.request["query"]): str(old.request["query"])
        for line in lines
        if (old := line[0]) and (new := line[run])
    }
    renamed: Scores = {}
    for question, scored in own.items():
        olds = (unpaired.get((question.task, before.get(prompt, ""))) for prompt in scored.prompts)
        free = (old for old in olds if old and old not in renamed)
        renamed[question if question in first else next(free, question)] = scored
    return renamed


def _tasks_of(run: RecordedRun) -> set[str]:
    return {without_shots(task["name"]) for each in run.record["models"] for task in each["tasks"]}
