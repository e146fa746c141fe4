"""A pool of worker processes that returns its results in the order of the tasks.

Open one with `processes`. A large object that every task needs is sent to each worker only once.
"""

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

_TASKS_PER_WORKER = 16
# In a worker process, this holds the object that all of its tasks share.
_on_worker: dict[str, Any] = {}


class Workers(NamedTuple):
    """A handle on running workers, which are local processes or a cluster's."""

    # This starts `work(shared, task)`, and returns a function that waits for the result.
    submit: Callable[[Callable[[Any, Any], Any], Any], Callable[[], Any]]
    # The number of workers. It is 0 if the work is done in this process.
    size: int

    def map(
        self, work: Callable[[Any, T], Any], tasks: Iterable[T], ahead: int = _TASKS_PER_WORKER
    ) -> Iterator[tuple[T, Any]]:
        """Yield each task with the result of `work(shared, task)`, in the order of the tasks.

        Only `ahead` tasks per worker are submitted in advance, so `tasks` may be a long stream.
        """
        running: deque[tuple[T, Callable[[], Any]]] = deque()
        for task in tasks:
            running.append((task, self.submit(work, task)))
            if len(running) > ahead * self.size:
                oldest, wait = running.popleft()
                yield oldest, wait()
        for task, wait in running:
            yield task, wait()


@contextlib.contextmanager
def processes(shared: Any, count: int, if_killed: str) -> Iterator[Workers]:
    """Start `count` worker processes that each hold `shared`, and stop them on exit.

    With a count of one, the work is done in this process. `if_killed` is the advice that ends the
    error message if a worker dies.
    """
    if count == 1:
        yield Workers(lambda work, task: functools.partial(work, shared, task), 0)
        return
    pool = ProcessPoolExecutor(count, initializer=_init_worker, initargs=(shared,))
    try:
        yield Workers(lambda work, task: pool.submit(_run_task, work, task).result, count)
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
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _init_worker(shared: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent kills its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _on_worker["shared"] = shared


def _end_with_parent() -> None:
    """Exit when the parent does. A pool's workers would wait for ever for a killed parent."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_task(work: Callable[[Any, Any], Any], task: Any) -> Any:
    return work(_on_worker["shared"], task)
