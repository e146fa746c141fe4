"""Reads the per-sample results that a harness wrote for a run, and sorts them by task."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PurePath

from evalcache.errors import InputError
from evalcache.leaks.inputs.results import Result, read_sample_scores
from evalcache.runs.recorded import RecordedRun

_TIME = r"\d{4}-\d\d-\d\dT[\d.:+-]+"
# lm-eval writes samples_TASK_TIME, lighteval details_TASK|SHOTS_TIME, and Inspect TIME_TASK_ID.
_FILE_NAME = re.compile(rf"(?:samples|details)_(.+?)(?:\|\d+)?_{_TIME}|{_TIME}_(.+)_\w+")

ResultsByTask = dict[str, list[Result]]


def read_path(path: str, warnings: list[str]) -> ResultsByTask:
    """Read the results in a file or a folder, which may hold only one run of each task."""
    tasks: ResultsByTask = {}
    for file, results in read_sample_scores(path, warnings).items():
        task = _task_of(file)
        if task in tasks:
            raise InputError(f"{path} holds several runs of {task}. Give one's file or folder.")
        tasks[task] = results
    return tasks


def read_recorded(run: RecordedRun, warnings: list[str]) -> ResultsByTask:
    """Read the files that a run's record names.

    One that is gone or unreadable only adds a warning, as the answers can be shown without it.
    """
    files_by_task = defaultdict(list)
    for file in run.record.get("score_files", ()):
        files_by_task[_task_of(file)].append(file)
    tasks: ResultsByTask = {}
    problems = []
    for task, files in files_by_task.items():
        # Inspect removes the log of an attempt that it has retried.
        present = [file for file in files if Path(file).exists()]
        if len(present) > 1:
            problems.append(f"It evaluated {task} more than once.")
            continue
        try:
            tasks |= read_path((present or files)[0], warnings)
        except InputError as error:
            problems.append(str(error).removesuffix(" Check the path."))
    if problems:
        warnings.append(
            f"Run {run.name} lacks the scores of {len(problems)} of its {len(files_by_task)} "
            f"tasks. {problems[0]} To name the files, add: --scores"
        )
    return tasks


def normalise_task(name: str) -> str:
    """Spell a task's name as Inspect does in the name of a log, so that the two can be matched."""
    return re.sub(r"[\W_]+", "-", name.rpartition("/")[2]).lower()


def without_tasks(results: ResultsByTask, tasks: Collection[str]) -> ResultsByTask:
    """Return the results of all other tasks than these, however a file's name spells them."""
    dropped = set(map(normalise_task, tasks))
    return {task: own for task, own in results.items() if normalise_task(task) not in dropped}


def _task_of(file: str) -> str:
    """Return the task in a file's name, or the whole stem if no harness named the file."""
    name = PurePath(file).stem
    match = _FILE_NAME.fullmatch(name)
    return (match[1] or match[2]) if match else name
