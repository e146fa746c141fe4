"""Which evaluation, and which of its samples, a call of a model belongs to."""

import dataclasses
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.inspect_ai import identity
from evalcache.engine import journal
from evalcache.engine.draws import Draws
from evalcache.engine.exits import explained
from evalcache.engine.settings import Settings, current
from evalcache.engine.stream import Ticket, commit_streams
from evalcache.errors import EvalcacheError
from evalcache.keys import ModelIdentity


@dataclasses.dataclass
class Known:
    """A provider, as a run found it at its first call."""

    api: Any
    lock: Any
    identity: ModelIdentity | None = None
    has_answered: bool = False


@dataclasses.dataclass
class Run:
    """One `eval` or one `score`. Its models are taken to stay as they are."""

    # By the id of the provider.
    models: dict[int, Known] = dataclasses.field(default_factory=dict)
    draws: dict[Hashable, Draws] = dataclasses.field(default_factory=dict)
    samples: dict[Hashable, "Sample"] = dataclasses.field(default_factory=dict)
    error: EvalcacheError | None = None
    is_one_call: bool = False

    def end(self) -> None:
        for known in self.models.values():
            if known.has_answered:
                identity.has_answered(known.api)


@dataclasses.dataclass
class Sample:
    task: str = ""
    id: Any = None
    epoch: int | None = None
    draws: Draws = dataclasses.field(default_factory=Draws)
    # How often it has asked each request.
    asked: Counter[bytes] = dataclasses.field(default_factory=Counter)
    tickets: list[Ticket] = dataclasses.field(default_factory=list)
    attempt: Any = None
    had_failure: bool = False

    def retry(self, attempt: Any) -> None:
        """After a failed call it gets its answers again. Else an answer may be what it died of."""
        if self.had_failure:
            for ticket in self.tickets:
                ticket.give_back()
            self.asked.clear()
        self.tickets, self.attempt, self.had_failure = [], attempt, False


_run: ContextVar[Run | None] = ContextVar("evalcache_run", default=None)
_rescored: ContextVar[Sample | None] = ContextVar("evalcache_rescored", default=None)
# By session: the calls that a script makes on its own, and the scoring of each log.
_loose: dict[Hashable, Sample] = {}
_scorings: dict[Hashable, Run] = {}


def locate(settings: Settings) -> tuple[Run, Sample]:
    from inspect_ai.log._samples import sample_active

    run, active = _run.get(), sample_active()
    if run and (sample := _rescored.get()):
        return run, sample
    if not (run and active):
        return run or Run(is_one_call=True), _loose.setdefault(tuple(settings.journals), Sample())
    sample = _sample(run, active.eval_id, active.task, active.sample.id, active.epoch)
    if sample.attempt != active.id:
        sample.retry(active.id)
    return run, sample


def _sample(run: Run, evaluation: str, task: str, name: Any, epoch: int) -> Sample:
    draws = run.draws.setdefault(evaluation, Draws())
    return run.samples.setdefault((evaluation, name, epoch), Sample(task, name, epoch, draws))


def fatal(error: EvalcacheError) -> EvalcacheError:
    """Inspect would log our error as one sample's and go on to a score. It must end the run."""
    if run := _run.get():
        run.error = run.error or error
    return error


async def evaluate(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    return await _within(Run(), None, real, commit=True)


async def rescore(real: Callable[[], Awaitable[Any]], given: dict[str, Any]) -> Any:
    """Inspect scores a log sample by sample, and a sample that comes again starts a new pass."""
    spec, logged = given["log_header"].eval, given["sample"]
    name = (*getattr(current(), "journals", ()), spec.eval_id)
    if name not in _scorings or (spec.eval_id, logged.id, logged.epoch) in _scorings[name].samples:
        _scorings[name] = Run()
    sample = _sample(_scorings[name], spec.eval_id, spec.task, logged.id, logged.epoch)
    return await _within(_scorings[name], sample, real, commit=False)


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
