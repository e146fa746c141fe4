"""Says which run a call belongs to, among this process's sessions and those of its parent."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from evalcache.errors import NoOwnerError
from evalcache.hooks import environment, messages, start
from evalcache.hooks.run import Run, from_json

_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process", "loky.process_executor")

# The runs that this process has begun and not ended, and whether the main thread began each.
_open: dict[Run, bool] = {}
# The run that this process began last. A fork finds the owner by it, even once it has ended.
_last: list[Run] = []
# The environment from before the first of the open runs.
_before: dict[str, str | None] = {}
_changing = threading.Lock()
_own: ContextVar[Run | None] = ContextVar("evalcache_run", default=None)


def current() -> Run | None:
    """Return the run that this code is inside of, else the process's latest, else its parent's."""
    if not (open_runs := list(_open)):
        return _of_parent()
    own = _own.get()
    return own if own in open_runs else latest_of(open_runs)


def latest_of(open_runs: Sequence[Run]) -> Run:
    """Return the run for a thread or a worker that could be working for any of these."""
    latest = open_runs[-1]
    beside = [run for run in open_runs if run.id not in latest.enclosing]
    if latest.replay or all(run.model_version == latest.model_version for run in beside):
        return latest
    latest.warn(
        "Sessions with different model versions overlap, so calls from a thread or worker that is "
        "inside none of them are not cached. Run a thread with contextvars.copy_context().run."
    )
    return latest.ask(messages.WithoutCache())


def enclosing() -> Run | None:
    """Return the run that a new one is part of. Those of two worker threads stand side by side."""
    if (own := _own.get()) in _open:
        return own
    of_main_thread = [run for run, is_of_main_thread in list(_open.items()) if is_of_main_thread]
    return of_main_thread[-1] if of_main_thread else _of_parent()


def _of_parent() -> Run | None:
    settings = _before[start.VARIABLE] if _before else os.environ.get(start.VARIABLE)
    if not (settings := settings or start.inherited_settings):
        return None
    started_in = from_json(settings)
    if not started_in.is_session and os.getppid() == started_in.opened_by:
        return started_in  # No process stands between this one and `evalcache run`.
    try:
        return started_in.ask(messages.WhichRun(os.getpid(), _pool_s_process()))
    except NoOwnerError:  # The next message says so, where it matters.
        return started_in


def _pool_s_process() -> int | None:
    """Return the process whose pool this one works in. Such a worker does only what it is told."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    if not (multiprocessing and (parent := multiprocessing.parent_process())):
        return None
    main_loop = getattr(multiprocessing.current_process(), "_target", None)
    is_worker = getattr(main_loop, "__module__", "").endswith(_POOL_MODULES)
    return int(parent.pid) if is_worker else None


@contextlib.contextmanager
def entered(run: Run) -> Iterator[None]:
    """Make this the run of the block, and of the processes that it starts."""
    outer = _own.get()
    with _changing:
        _open[run] = threading.current_thread() is threading.main_thread()
        _last[:] = [run]
        _export()
    _own.set(run)
    try:
        yield
    finally:
        _own.set(outer)
        with _changing:
            _open.pop(run, None)  # A fork that leaves the block has forgotten it already.
            _export()


def _export() -> None:
    """Set the environment by the runs that are left, as threads can end theirs in any order."""
    if not _before:
        _before.update({name: os.environ.get(name) for name in (start.VARIABLE, "PYTHONPATH")})
    variables = dict(_before)
    if _open:
        variables |= environment.for_python(list(_open)[-1], _before["PYTHONPATH"])
    else:
        _before.clear()
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    inherited = from_json(start.inherited_settings) if start.inherited_settings else None
    environment.show_native_code(list(_open)[-1] if _open else inherited)


def _after_fork() -> None:
    """Leave the sessions to the parent. The fork learns from the owner which one is open."""
    global _changing
    _changing = threading.Lock()
    if _last:
        start.inherited_settings = _last.pop().as_json
    _open.clear()
    _before.clear()


os.register_at_fork(after_in_child=_after_fork)
