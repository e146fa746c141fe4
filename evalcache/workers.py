"""Spreads work over the machine's cores, and takes its results in order."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

from evalcache.errors import EvalcacheError

T = TypeVar("T")

_TASKS_FOR_WORKER = 16
# In a worker: what all its tasks share.
_on_worker: dict[str, Any] = {}


class Workers(NamedTuple):
    # Starts `work(shared, task)`, and returns a function that waits for its result.
    submit: Callable[[Callable[[Any, Any], Any], Any], Callable[[], Any]]
    size: int

    def map(
        self, work: Callable[[Any, T], Any], tasks: Iterable[T], ahead: int = _TASKS_FOR_WORKER
    ) -> Iterator[tuple[T, Any]]:
        """In the order of the tasks, with so many under way for each worker."""
        running: deque[tuple[T, Callable[[], Any]]] = deque()
        for task in tasks:
            running.append((task, self.submit(work, task)))
            if len(running) > ahead * self.size:
                yield running[0][0], running.popleft()[1]()
        yield from ((task, wait()) for task, wait in running)


@contextlib.contextmanager
def processes(shared: Any, count: int, if_killed: str) -> Iterator[Workers]:
    """With a count of one, the work is done in this process."""
    if count == 1:
        yield Workers(lambda work, task: functools.partial(work, shared, task), 0)
        return
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(shared,))
    try:
        yield Workers(lambda work, task: pool.submit(_run, work, task).result, count)
    except BrokenProcessPool as error:
        raise EvalcacheError(
            f"A worker was killed, perhaps for lack of memory. {if_killed}"
        ) from error
    except BaseException:
        # A task may take hours, and before Python 3.14 a pool has no public way to stop.
        for process in list(pool._processes.values()):
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(shared: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the work.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _on_worker["shared"] = shared


def _end_with_parent() -> None:
    """A pool's workers would wait for ever for a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(work: Callable[[Any, Any], Any], task: Any) -> Any:
    return work(_on_worker["shared"], task)
