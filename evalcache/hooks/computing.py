"""Tells whether an HTTP call is made by a cached model, to compute a miss.

Such a call must reach the server: from the cache, a new sample would be a copy of an old one. It
has also been counted already. The mark follows the model's work into the threads that it starts,
and into the jobs that it gives to a ThreadPoolExecutor.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.hooks import start


class Caller(enum.Enum):
    """On whose behalf an HTTP call is made."""

    # The call is cached.
    PROGRAM = enum.auto()
    # The call passes untouched.
    MODEL = enum.auto()
    EVALCACHE = enum.auto()
    # A model is at work, and we cannot tell whether this thread works for it. If so, a stored
    # sample would be a copy. So its call gets none, though it is counted and stored.
    UNKNOWN_THREAD = enum.auto()
    # A model was at work when this process began. Its call is not cached, but a guard counts it.
    PROCESS_OF_MODEL = enum.auto()


_marked: ContextVar[Caller | None] = ContextVar("evalcache_caller", default=None)
# This list has an item for each block in which a model is at work now.
_blocks: list[None] = []
_thread = threading.local()


def caller() -> Caller:
    """Return on whose behalf this code runs."""
    marked = _marked.get()
    if marked is Caller.EVALCACHE or (marked is Caller.MODEL and _blocks):
        return marked
    if start.started_by_a_model:
        return Caller.PROCESS_OF_MODEL
    is_main_thread = threading.current_thread() is threading.main_thread()
    if _blocks and not (is_main_thread or hasattr(_thread, "asks_models")):
        return Caller.UNKNOWN_THREAD
    return Caller.PROGRAM


@contextlib.contextmanager
def computing(*, processes: bool = True) -> Iterator[None]:
    """Mark the block in which a model works, and the threads and processes that it starts."""
    _follow_work_into_threads()
    _thread.asks_models = True
    _blocks.append(None)
    if processes:
        os.environ[start.COMPUTING] = "1"
    try:
        with _marked_as(Caller.MODEL):
            yield
    finally:
        del _blocks[-1:]
        if not _blocks:
            with contextlib.suppress(KeyError):
                del os.environ[start.COMPUTING]


def own_call() -> contextlib.AbstractContextManager[None]:
    """Mark a call that evalcache itself makes, so that the hooks leave it alone."""
    return _marked_as(Caller.EVALCACHE)


@contextlib.contextmanager
def _marked_as(mark: Caller | None) -> Iterator[None]:
    token = _marked.set(mark)
    try:
        yield
    finally:
        _marked.reset(token)


def _run_marked(mark: Caller | None, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _marked_as(mark):
        return work(*args, **kwargs)


@functools.cache
def _follow_work_into_threads() -> None:
    """Python copies context variables into tasks, but not into threads."""
    try:
        from concurrent.futures import ThreadPoolExecutor
    except RuntimeError:  # Once the main thread has ended, this cannot be imported or used.
        return
    real_start = threading.Thread.start
    real_submit: Callable[..., Any] = vars(ThreadPoolExecutor)["submit"]

    @functools.wraps(real_start)
    def start_thread(thread: Any) -> None:
        if caller() is Caller.MODEL:
            thread.run = functools.partial(_run_marked, Caller.MODEL, thread.run)
        real_start(thread)

    @functools.wraps(real_submit)
    def submit(pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Another's job clears the mark, as a model may have started the thread that takes it.
        mark = Caller.MODEL if caller() is Caller.MODEL else None
        return real_submit(pool, _run_marked, mark, work, *args, **kwargs)

    threading.Thread.start = start_thread  # type: ignore[assignment]
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def _after_fork() -> None:
    start.started_by_a_model |= caller() is Caller.MODEL
    _blocks.clear()


os.register_at_fork(after_in_child=_after_fork)
