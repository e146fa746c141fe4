"""Spreads the files over all cores, or over a Ray cluster.

A worker reads its own file. Only a file that it cannot see, or one so large that the others would
wait for it, is read here and handed out in blocks.
"""

import contextlib
import functools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple, TypeVar

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.found import Found
from evalcache.leaks.matching.scan import Scanner
from evalcache.run.terminal import byte_progress

T = TypeVar("T")

# Starting processes would take longer than reading this much.
_BYTES_IN_PROCESS = 2 << 20
_BLOCKS_FOR_WORKER, _FILES_FOR_WORKER = 2, 16
# One reader keeps about this many workers busy.
_WORKERS_FOR_READER = 8
_UNEVEN = 1.25
# In a worker: what all its tasks share, and on Ray the reference that it came by.
_on_worker: dict[str, Any] = {}


class Workers(NamedTuple):
    # Starts `work(shared, task)`, and returns a function that waits for its result.
    submit: Callable[[Callable[[Any, Any], Any], Any], Callable[[], Any]]
    size: int

    def map(
        self, work: Callable[[Any, T], Any], tasks: Iterable[T], ahead: int = _FILES_FOR_WORKER
    ) -> Iterator[tuple[T, Any]]:
        """In the order of the tasks, with so many under way for each worker."""
        running: deque[tuple[T, Callable[[], Any]]] = deque()
        for task in tasks:
            running.append((task, self.submit(work, task)))
            if len(running) > ahead * self.size:
                yield running[0][0], running.popleft()[1]()
        yield from ((task, wait()) for task, wait in running)


def scan_all(
    scanner: Scanner, sources: Sequence[Source], workers: Workers
) -> Iterator[tuple[Source, Found]]:
    total = sum(source.stamp.size for source in sources)
    largest = _UNEVEN * total / min(workers.size, _WORKERS_FOR_READER) if workers.size else -1
    whole = workers.map(Scanner.scan_file, (s for s in sources if s.stamp.size <= largest))
    with byte_progress("scanning", total) as advance:
        for source in sources:
            if source.stamp.size <= largest and (found := next(whole)[1]):
                advance(source.stamp.size)
            else:
                found, blocks = Found(), scanner.reader.blocks(source)
                for block, more in workers.map(Scanner.scan, blocks, _BLOCKS_FOR_WORKER):
                    found.extend(more)
                    advance(block.size)
            yield source, found


@contextlib.contextmanager
def on_cores(shared: Any, sources: Sequence[Source], jobs: int | None) -> Iterator[Workers]:
    count = jobs or _cores()
    if count == 1 or sum(source.stamp.size for source in sources) < _BYTES_IN_PROCESS:
        yield Workers(lambda work, task: functools.partial(work, shared, task), 0)
        return
    pool = ProcessPoolExecutor(count, initializer=_start, initargs=(shared,))
    try:
        yield Workers(lambda work, task: pool.submit(_run, work, task).result, count)
    except BrokenProcessPool as error:
        raise EvalcacheError(
            "A worker was killed, perhaps for lack of memory. Use fewer with: --jobs N"
        ) from error
    except BaseException:
        # A file may take hours, and before Python 3.14 a pool has no public way to stop.
        for process in list(pool._processes.values()):
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(shared: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the scan.
    _on_worker["shared"] = shared


def _run(work: Callable[[Any, Any], Any], task: Any) -> Any:
    return work(_on_worker["shared"], task)


def _run_on_ray(reference: list[Any], work: Callable[[Any, Any], Any], task: Any) -> Any:
    import ray

    # A worker serves many tasks, and unpacks the index for the first alone.
    if _on_worker.get("reference") != reference[0]:
        _on_worker.update(reference=reference[0], shared=ray.get(reference[0]))
    try:
        return _run(work, task)
    except EvalcacheError as error:
        return error


@contextlib.contextmanager
def on_ray(shared: Any, address: str) -> Iterator[Workers]:
    try:
        import ray
    except ImportError as error:
        raise EvalcacheError("--ray needs the extra `ray`. Run: pip install ray") from error
    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise EvalcacheError(f"Cannot reach Ray at {address}: {error}") from error

    def wait(started: Any) -> Any:
        try:
            result = ray.get(started)
        except ray.exceptions.RayError as error:
            raise EvalcacheError(
                f"The scan failed on Ray: {str(error).strip().splitlines()[-1]}. Every node "
                "needs this version of evalcache."
            ) from error
        if isinstance(result, EvalcacheError):
            raise result
        return result

    try:
        reference, run = ray.put(shared), ray.remote(_run_on_ray)
        yield Workers(
            lambda work, task: functools.partial(wait, run.remote([reference], work, task)),
            max(1, int(ray.cluster_resources().get("CPU", 1))),
        )
    finally:
        ray.shutdown()
