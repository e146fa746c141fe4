"""Groups per-sample results by question, so that a question has the same id in every run."""

import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from evalcache.leaks.inputs.results import Result
from evalcache.runs.score_files import ResultsByTask


class QuestionId(NamedTuple):
    """Identifies a scored question by its content, since its number may differ between runs."""

    task: str
    texts: tuple[str, ...]


class ScoredQuestion(NamedTuple):
    """A question's scores in one run, and the prompts that the harness made of it."""

    # The id that the harness or the table gave it.
    id: str
    metrics: dict[str, float]
    prompts: tuple[str, ...]
    # Whether the harness logged the data set's own row. Then no template can change its QuestionId.
    has_row: bool


# All the scores of one run.
Scores = dict[QuestionId, ScoredQuestion]


def scores_by_question(runs: Sequence[ResultsByTask], *, named_by_user: bool) -> list[Scores]:
    """Return each run's scores. A question that was scored several times gets their mean.

    `named_by_user` says that the files were given with `--scores`, and so may have any names.
    """
    if named_by_user and all(len(tasks) == 1 for tasks in runs):
        # One file for each run is taken for one task, whatever the files are called.
        [name] = runs[0]
        runs = [{name: results} for tasks in runs for results in tasks.values()]
    grouped = [_group_by_question(tasks, ambiguous=()) for tasks in runs]
    # Rows with the same text may differ in a number, and are then different questions.
    ambiguous = {
        question
        for run in grouped
        for question, results in run.items()
        if len({result.doc for result in results}) > 1
    }
    if ambiguous:
        grouped = [_group_by_question(tasks, ambiguous) for tasks in runs]
    return [{question: _average(results) for question, results in run.items()} for run in grouped]


def normalise_text(text: str) -> str:
    """Undo what a spreadsheet or a copy and paste does to spaces and accents."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def _group_by_question(
    tasks: ResultsByTask, ambiguous: Collection[QuestionId]
) -> dict[QuestionId, list[Result]]:
    """Group results by their texts, or by their whole row where the texts are `ambiguous`."""
    questions = defaultdict(list)
    for task, results in tasks.items():
        for result in results:
            texts = result.texts or [result.doc or result.id]
            is_from_table = not (result.prompts or result.doc)
            if is_from_table:
                texts = list(map(normalise_text, texts))
            question = QuestionId(task, tuple(dict.fromkeys(texts)))
            if question in ambiguous:
                question = QuestionId(task, (result.doc,))
            questions[question].append(result)
    return questions


def _average(samples: list[Result]) -> ScoredQuestion:
    """Average a question's samples. They are not independent, so they count as one."""
    values = defaultdict(list)
    for result in samples:
        for metric, value in result.metrics.items():
            values[metric].append(value)
    means = {metric: statistics.fmean(own) for metric, own in values.items()}
    prompts = dict.fromkeys(prompt for result in samples for prompt in result.prompts)
    return ScoredQuestion(samples[0].id, means, tuple(prompts), has_row=bool(samples[0].doc))
