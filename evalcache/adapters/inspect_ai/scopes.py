"""Which evaluation, and which of its samples, a call of a model belongs to."""

import contextlib
import dataclasses
import logging
import tempfile
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters import score_files
from evalcache.adapters.inspect_ai.draws import Asker, Draws
from evalcache.canonical import digest
from evalcache.errors import EvalcacheError
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import Stamp
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.hooks.stopping import end_of_dry_run
from evalcache.keys import ModelIdentity


@dataclasses.dataclass
class Provider:
    """A provider, as a run last found it."""

    api: Any
    lock: Any
    identity: ModelIdentity | None = None
    # What its identity was made from, where a look at that is cheap.
    outline: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_answered: bool = False


@dataclasses.dataclass
class Evaluation:
    """One `eval`, one `score`, or one call outside both."""

    draws: Draws = dataclasses.field(default_factory=Draws)
    # By the id of the provider.
    models: dict[int, Provider] = dataclasses.field(default_factory=dict)
    error: EvalcacheError | None = None


@dataclasses.dataclass
class Task:
    """One task. It outlives an evaluation that fails, since `eval_set` retries it in the next."""

    name: str = ""
    # The content of each sample of its whole data set, by id.
    data: dict[Any, str] = dataclasses.field(default_factory=dict)
    samples: dict[Hashable, "Sample"] = dataclasses.field(default_factory=dict)

    def holds(self, asker: Asker) -> bool:
        return self.data.get(asker.sample) == asker.content


@dataclasses.dataclass
class Sample:
    """One sample in one epoch, and what it has asked so far."""

    task: Task
    id: Any = None
    content: str = ""
    epoch: int | None = None
    # How often it has asked each request in each branch, and how to free the draws that it got.
    asked: Counter[Hashable] = dataclasses.field(default_factory=Counter)
    answered: list[Callable[[], None]] = dataclasses.field(default_factory=list)
    attempt: Any = None
    had_failure: bool = False

    def retry(self, attempt: Any) -> None:
        """Begin another attempt. It gets its answers again only if a failed call ended the last."""
        if self.had_failure:
            for give_back in self.answered:
                give_back()
            self.asked.clear()
        self.answered, self.attempt, self.had_failure = [], attempt, False


_evaluation: ContextVar[Evaluation | None] = ContextVar("evalcache_evaluation", default=None)
_task: ContextVar[Task | None] = ContextVar("evalcache_task", default=None)
_rescored: ContextVar[Sample | None] = ContextVar("evalcache_rescored", default=None)


class _RunScope:
    """What outlives an evaluation: unfinished tasks, the scoring of each log, a script's calls."""

    def __init__(self) -> None:
        self.tasks: dict[str, Task] = {}
        self.scorings: dict[str, tuple[Evaluation, Task]] = {}
        self.draws, self.sample = Draws(), Sample(Task(data={None: ""}))


_scope_of_run: weakref.WeakKeyDictionary[Run, _RunScope] = weakref.WeakKeyDictionary()


def locate(run: Run) -> tuple[Evaluation, Sample]:
    """Return the evaluation and the sample that the present call belongs to."""
    from inspect_ai.log._samples import sample_active

    evaluation, task, active = _evaluation.get(), _task.get(), sample_active()
    if evaluation and (sample := _rescored.get()):
        return evaluation, sample
    if not (evaluation and task and active):
        scope = _run_scope(run)
        return evaluation or Evaluation(scope.draws), scope.sample
    sample = _sample(task, active.sample, active.epoch)
    if sample.attempt != active.id:
        sample.retry(active.id)
    return evaluation, sample


def _sample(task: Task, row: Any, epoch: int) -> Sample:
    if (row.id, epoch) not in task.samples:
        content = task.data.get(row.id) or _content(row)
        task.samples[row.id, epoch] = Sample(task, row.id, content, epoch)
    return task.samples[row.id, epoch]


def _content(row: Any) -> str:
    texts = [row.input] if isinstance(row.input, str) else [message.text for message in row.input]
    return digest("row", texts)[:16]


def _run_scope(run: Run | None) -> _RunScope:
    assert run
    return _scope_of_run.get(run) or _scope_of_run.setdefault(run, _RunScope())


def not_stored(run: Run) -> BaseException:
    """Return the exception with which a dry run's miss ends its sample, or else the script."""
    return LookupError("not stored") if _task.get() else end_of_dry_run(run)


def fatal(error: EvalcacheError) -> EvalcacheError:
    """Inspect would log our error as one sample's and go on to a score. It must end the run."""
    if evaluation := _evaluation.get():
        evaluation.error = evaluation.error or error
    return error


async def evaluate(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Run one `eval`, and put the run's receipt into its logs."""
    import anyio
    from inspect_ai.log import write_eval_log_async

    run = current()
    assert run
    if run.dry_run:
        with _leaving_nothing(given):
            await _within(Evaluation(), None, real, commit=True)
        raise end_of_dry_run(run)
    logs = await _within(Evaluation(), None, real, commit=True)
    await anyio.to_thread.run_sync(score_files.note, [log.location for log in logs if log.location])
    stamped = {"evalcache": await anyio.to_thread.run_sync(run.ask, Stamp())}
    for log in (log for log in logs if log.location and stamped["evalcache"]["receipt"]):
        log.eval.metadata = (log.eval.metadata or {}) | stamped
        await write_eval_log_async(log, header_only=True)
    return logs


@contextlib.contextmanager
def _leaving_nothing(given: dict[str, Any]) -> Iterator[None]:
    """Let each sample of a dry run go as far as its stored answers, with no log or output."""
    from inspect_ai.util._display import init_display_type

    with contextlib.ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        init_display_type("none")
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="evalcache-"))
        given.update(log_dir=folder, fail_on_error=False, retry_on_error=0, debug_errors=False)
        given.update({"score_on_error": False} if "score_on_error" in given else {})
        yield


async def run_task(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Run one task, and note its data, so that calls can be traced to their samples."""
    options = given["options"]
    spec = options.logger.eval
    task = _run_scope(current()).tasks.setdefault(spec.task_id, Task(spec.task))
    task.data |= {row.id: _content(row) for row in options.task.dataset}
    token = _task.set(task)
    try:
        log = await real()
    finally:
        _task.reset(token)
    if log.status == "success":
        _run_scope(current()).tasks.pop(spec.task_id, None)
    return log


async def rescore(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Score one sample of a log. A sample that comes again starts a new pass over the log."""
    spec, row = given["log_header"].eval, given["sample"]
    name, scorings = spec.eval_id, _run_scope(current()).scorings
    if name not in scorings or (row.id, row.epoch) in scorings[name][1].samples:
        scorings[name] = Evaluation(), Task(spec.task)
    evaluation, task = scorings[name]
    return await _within(evaluation, _sample(task, row, row.epoch), real, commit=False)


async def _within(
    evaluation: Evaluation,
    sample: Sample | None,
    real: Callable[[], Awaitable[Any]],
    *,
    commit: bool,
) -> Any:
    import anyio

    tokens = _evaluation.set(evaluation), _rescored.set(sample)
    try:
        result = await real()
    finally:
        _evaluation.reset(tokens[0])
        _rescored.reset(tokens[1])
        if commit and (run := current()):
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(run.flush)
    if evaluation.error:
        if run := current():
            run.note({"error": str(evaluation.error)})
        with explained():
            raise evaluation.error
    return result
