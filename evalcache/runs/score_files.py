"""Reads each run's per-sample results, and names their questions alike in all the runs."""

import re
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs.results import Result, read_results
from evalcache.runs.recorded import RecordedRun

_TIME = r"\d{4}-\d\d-\d\dT[\d.:+-]+"
_FILE_NAME = re.compile(rf"(?:samples|details)_(.+?)(?:\|\d+)?_{_TIME}|{_TIME}_(.+)_\w+")

ByTask = dict[str, list[Result]]


class Question(NamedTuple):
    """A scored question, named by its content."""

    task: str
    texts: tuple[str, ...]


class Scored(NamedTuple):
    """A question's scores in one run, and the prompts that the harness made of it."""

    id: str
    metrics: dict[str, float]
    prompts: tuple[str, ...]
    # Whether the data set's own row names the question, so that no template can rename it.
    has_row: bool


Scores = dict[Question, Scored]


def read_path(path: str, warnings: list[str]) -> ByTask:
    """Read a file or a folder that the user named."""
    tasks: ByTask = {}
    for file, results in read_results(path, warnings).items():
        if tasks.setdefault(task := _task_of(file), results) is not results:
            raise InputError(f"{path} holds several runs of {task}. Give one's file or folder.")
    return tasks


def read_noted(run: RecordedRun, warnings: list[str]) -> ByTask:
    """Read the files that a run's record names. The answers can be shown without them."""
    files = defaultdict(list)
    for file in run.record.get("score_files", ()):
        files[_task_of(file)].append(file)
    tasks: ByTask = {}
    problems = []
    for task, noted in files.items():
        # Inspect removes the log of an attempt that it has retried.
        file, *others = [file for file in noted if Path(file).exists()] or noted[:1]
        if others:
            problems.append(f"It evaluated {task} more than once.")
            continue
        try:
            tasks |= read_path(file, warnings)
        except InputError as error:
            problems.append(str(error).removesuffix(" Check the path."))
    if problems:
        warnings.append(
            f"Run {run.name} lacks the scores of {len(problems)} of its {len(files)} tasks. "
            f"{problems[0]} To name the files, add: --scores"
        )
    return tasks


def plain_task(name: str) -> str:
    """Spell a task's name as Inspect does in the name of a log, so that the two can be matched."""
    return re.sub(r"[\W_]+", "-", name.rpartition("/")[2]).lower()


def plain_text(text: str) -> str:
    """Undo what a spreadsheet or a copy and paste does to spaces and accents."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def without_tasks(results: ByTask, tasks: Collection[str]) -> ByTask:
    dropped = set(map(plain_task, tasks))
    return {task: own for task, own in results.items() if plain_task(task) not in dropped}


def by_question(runs: Sequence[ByTask], *, named_by_user: bool) -> list[Scores]:
    if named_by_user and all(len(tasks) == 1 for tasks in runs):
        # One file for each run is taken for one task, whatever the files are called.
        [name] = runs[0]
        runs = [{name: results} for tasks in runs for results in tasks.values()]
    grouped = [_grouped(tasks, ()) for tasks in runs]
    # Rows that share their text may differ in a number, and are then no repeats.
    vague = {
        q for run in grouped for q, results in run.items() if len({r.doc for r in results}) > 1
    }
    if vague:
        grouped = [_grouped(tasks, vague) for tasks in runs]
    return [{question: _scored(results) for question, results in run.items()} for run in grouped]


def _task_of(file: str) -> str:
    """A harness names each file by its task and its time."""
    name = PurePath(file).stem
    match = _FILE_NAME.fullmatch(name)
    return (match[1] or match[2]) if match else name


def _grouped(tasks: ByTask, vague: Collection[Question]) -> dict[Question, list[Result]]:
    questions = defaultdict(list)
    for task, results in tasks.items():
        for result in results:
            texts = result.texts or [result.doc or result.id]
            if not (result.prompts or result.doc):  # It is a table's row, and not a harness's.
                texts = list(map(plain_text, texts))
            by_text = Question(task, tuple(dict.fromkeys(texts)))
            questions[Question(task, (result.doc,)) if by_text in vague else by_text].append(result)
    return questions


def _scored(repeats: list[Result]) -> Scored:
    """Average a question's repeats. They are not independent, so they count as one."""
    names = dict.fromkeys(name for result in repeats for name in result.metrics)
    means = {n: statistics.fmean([r.metrics[n] for r in repeats if n in r.metrics]) for n in names}
    prompts = dict.fromkeys(prompt for result in repeats for prompt in result.prompts)
    return Scored(repeats[0].id, means, tuple(prompts), bool(repeats[0].doc))
