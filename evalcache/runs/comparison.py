"""Reads several runs side by side: their answers, and their scores if they have any."""

import dataclasses
from collections.abc import Sequence

from evalcache.errors import InputError
from evalcache.runs import score_files
from evalcache.runs.answers import Answer, load_answers, without_shots
from evalcache.runs.pairing import PairedAnswers, pair_answers
from evalcache.runs.recorded import RecordedRun
from evalcache.runs.scores import QuestionId, Scores, scores_by_question
from evalcache.terminal import plural

_TASKS_NAMED = 20


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Several runs, with their answers paired by request and their scores keyed by question.

    `answers`, `scores` and each member of `paired` have one item for each of `runs`, in order.
    """

    runs: Sequence[RecordedRun]
    answers: list[list[Answer]]
    paired: list[PairedAnswers]
    scores: list[Scores]
    # What went wrong in reading the scores, in sentences for the user.
    warnings: list[str]

    def pairs_with_first(self, run: int) -> list[tuple[Answer, Answer]]:
        """Return both answers to each request that the first run shares with the run at `run`."""
        both = ((answers[0], answers[run]) for answers in self.paired)
        return [(old, new) for old, new in both if old and new]


def compare(
    runs: Sequence[RecordedRun], task: str | None = None, score_paths: Sequence[str] = ()
) -> Comparison:
    """Load and pair the runs' answers and scores. `task` selects one task.

    `score_paths` has a file or folder for each run, in place of those that its record names.
    """
    if score_paths and len(score_paths) != len(runs):
        raise InputError(
            f"--scores has {plural(len(score_paths), 'path')} for {plural(len(runs), 'run')}. "
            "Give one file or folder for each run, in the same order."
        )
    answers = load_answers(runs, task)
    if task is not None and not any(answers):
        known = ", ".join(sorted(_task_names(runs))[:_TASKS_NAMED])
        raise InputError(f"No run has the task {task}. They have: {known}")
    warnings: list[str] = []
    scores = _read_scores(runs, task, score_paths, warnings)
    comparison = Comparison(runs, answers, pair_answers(answers), scores, warnings)
    for run in range(1, len(runs)):
        comparison.scores[run] = _with_ids_of_first_run(comparison, run)
    return comparison


def _read_scores(
    runs: Sequence[RecordedRun], task: str | None, paths: Sequence[str], warnings: list[str]
) -> list[Scores]:
    if paths:
        results = [score_files.read_path(path, warnings) for path in paths]
    else:
        results = [score_files.read_recorded(run, warnings) for run in runs]
    if task is not None:
        other_tasks = _task_names(runs) - {without_shots(task)}
        results = [score_files.without_tasks(each, other_tasks) for each in results]
    return scores_by_question(results, named_by_user=bool(paths))


def _with_ids_of_first_run(comparison: Comparison, run: int) -> Scores:
    """Return a run's scores, with each reworded question under the id it has in the first run.

    lighteval logs the prompt and not the data set's row, so an edited template changes every id.
    The paired requests show which old prompt each new one stands for.
    """
    first, own = comparison.scores[0], comparison.scores[run]
    unpaired: dict[tuple[str, str], QuestionId] = {}
    for question, scored in first.items():
        if question not in own and not scored.has_row:
            unpaired |= {(question.task, prompt): question for prompt in scored.prompts}
    if not unpaired:
        return own
    old_prompts = {
        str(new.request["query"]): str(old.request["query"])
        for old, new in comparison.pairs_with_first(run)
    }
    renamed: Scores = {}
    for question, scored in own.items():
        chosen = question
        if question not in first:
            found = (unpaired.get((question.task, old_prompts.get(p, ""))) for p in scored.prompts)
            chosen = next((old for old in found if old and old not in renamed), question)
        renamed[chosen] = scored
    return renamed


def _task_names(runs: Sequence[RecordedRun]) -> set[str]:
    models = (model for run in runs for model in run.record["models"])
    return {without_shots(task["name"]) for model in models for task in model["tasks"]}
