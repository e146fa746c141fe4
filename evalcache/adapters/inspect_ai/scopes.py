"""Which evaluation, and which of its samples, a call of a model belongs to."""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.inspect_ai import identity
from evalcache.canonical import digest
from evalcache.engine import journal
from evalcache.engine.draws import Asker, Draws
from evalcache.engine.exits import explained
from evalcache.engine.settings import Settings, current
from evalcache.engine.stream import commit_streams
from evalcache.errors import EvalcacheError
from evalcache.keys import ModelIdentity


@dataclasses.dataclass
class Known:
    """A provider, as a run last found it."""

    api: Any
    lock: Any
    identity: ModelIdentity | None = None
    switches: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_answered: bool = False


@dataclasses.dataclass
class Run:
    """One `eval`, one `score`, or one call outside both."""

    draws: Draws = dataclasses.field(default_factory=Draws)
    # By the id of the provider.
    models: dict[int, Known] = dataclasses.field(default_factory=dict)
    error: EvalcacheError | None = None
    is_one_call: bool = False

    def end(self) -> None:
        for known in self.models.values():
            if known.has_answered:
                identity.has_answered(known.api)


@dataclasses.dataclass
class Task:
    """It outlives a run that fails, since `eval_set` retries it in the next."""

    name: str = ""
    # The content of each sample of its whole data set, by id.
    data: dict[Any, str] = dataclasses.field(default_factory=dict)
    samples: dict[Hashable, "Sample"] = dataclasses.field(default_factory=dict)

    def holds(self, asker: Asker) -> bool:
        return self.data.get(asker.sample) == asker.content


@dataclasses.dataclass
class Sample:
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
        """After a failed call it gets its answers again. Else an answer may be what it died of."""
        if self.had_failure:
            for give_back in self.answered:
                give_back()
            self.asked.clear()
        self.answered, self.attempt, self.had_failure = [], attempt, False


_run: ContextVar[Run | None] = ContextVar("evalcache_run", default=None)
_task: ContextVar[Task | None] = ContextVar("evalcache_task", default=None)
_rescored: ContextVar[Sample | None] = ContextVar("evalcache_rescored", default=None)
# By session: unfinished tasks, the scoring of each log, and the calls that a script makes itself.
_tasks: dict[Hashable, Task] = {}
_scorings: dict[Hashable, tuple[Run, Task]] = {}
_loose: dict[Hashable, tuple[Draws, Sample]] = {}


def locate(settings: Settings) -> tuple[Run, Sample]:
    from inspect_ai.log._samples import sample_active

    run, task, active = _run.get(), _task.get(), sample_active()
    if run and (sample := _rescored.get()):
        return run, sample
    if not (run and task and active):
        alone = Draws(), Sample(Task(data={None: ""}))
        draws, sample = _loose.setdefault(tuple(settings.journals), alone)
        return run or Run(draws, is_one_call=True), sample
    sample = _sample(task, active.sample, active.epoch)
    if sample.attempt != active.id:
        sample.retry(active.id)
    return run, sample


def _sample(task: Task, row: Any, epoch: int) -> Sample:
    if (row.id, epoch) not in task.samples:
        content = task.data.get(row.id) or _content(row)
        task.samples[row.id, epoch] = Sample(task, row.id, content, epoch)
    return task.samples[row.id, epoch]


def _content(row: Any) -> str:
    texts = [row.input] if isinstance(row.input, str) else [message.text for message in row.input]
    return digest("row", texts)[:16]


def _in_session(name: str) -> Hashable:
    return *getattr(current(), "journals", ()), name


def fatal(error: EvalcacheError) -> EvalcacheError:
    """Inspect would log our error as one sample's and go on to a score. It must end the run."""
    if run := _run.get():
        run.error = run.error or error
    return error


async def evaluate(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    return await _within(Run(), None, real, commit=True)


async def run_task(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    options = given["options"]
    spec = options.logger.eval
    task = _tasks.setdefault(_in_session(spec.task_id), Task(spec.task))
    task.data |= {row.id: _content(row) for row in options.task.dataset}
    token = _task.set(task)
    try:
        log = await real()
    finally:
        _task.reset(token)
    if log.status == "success":
        _tasks.pop(_in_session(spec.task_id), None)
    return log


async def rescore(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Inspect scores a log sample by sample, and a sample that comes again starts a new pass."""
    spec, row = given["log_header"].eval, given["sample"]
    name = _in_session(spec.eval_id)
    if name not in _scorings or (row.id, row.epoch) in _scorings[name][1].samples:
        _scorings[name] = Run(), Task(spec.task)
    run, task = _scorings[name]
    return await _within(run, _sample(task, row, row.epoch), real, commit=False)


async def _within(
    run: Run, sample: Sample | None, real: Callable[[], Awaitable[Any]], *, commit: bool
) -> Any:
    import anyio

    tokens = _run.set(run), _rescored.set(sample)
    try:
        result = await real()
    finally:
        _run.reset(tokens[0])
        _rescored.reset(tokens[1])
        if commit:
            run.end()
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(commit_streams)
    if run.error:
        if settings := current():
            journal.note(settings, {"error": str(run.error)})
        with explained():
            raise run.error
    return result
