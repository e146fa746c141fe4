"""Runs the scan on all cores, or on a Ray cluster. Only a few blocks are under way at a time."""

import contextlib
import functools
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.leaks.matching.scan import Found, Job, Scanner
from evalcache.leaks.options import Options

_BLOCKS_FOR_WORKER = 2
# Starting processes would take longer than this many blocks.
_BLOCKS_IN_PROCESS = 4

# Starts a job, and returns a function that waits for its result.
Submit = Callable[[Job], Callable[[], Found]]
# In a worker: its scanner, and on Ray the reference that it came by.
_on_worker: dict[str, Any] = {}


class Workers:
    def __init__(self, scanner: Scanner, options: Options, stack: contextlib.ExitStack) -> None:
        self._scanner = scanner
        self._stack = stack
        self._count = options.jobs or _cores()
        self._submit: Submit | None = None
        if options.ray:
            self._submit, self._count = _on_ray(scanner, options.ray, stack)

    def scan(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Found]]:
        """In the order of the jobs."""
        left = iter(jobs)
        if not self._submit:
            for job in itertools.islice(left, _BLOCKS_IN_PROCESS if self._count > 1 else None):
                yield job, self._scanner.scan(job)
        running: deque[tuple[Job, Callable[[], Found]]] = deque()
        try:
            for job in left:
                self._submit = self._submit or self._on_cores()
                running.append((job, self._submit(job)))
                if len(running) > _BLOCKS_FOR_WORKER * self._count:
                    yield running[0][0], running.popleft()[1]()
            yield from ((job, wait()) for job, wait in running)
        except BrokenProcessPool as error:
            raise EvalcacheError(
                "A worker was killed, perhaps for lack of memory. Use fewer with: --jobs N"
            ) from error

    def _on_cores(self) -> Submit:
        pool = ProcessPoolExecutor(self._count, initializer=_start, initargs=(self._scanner,))
        self._stack.callback(pool.shutdown, cancel_futures=True)
        return lambda job: pool.submit(_scan, job).result


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _start(scanner: Scanner) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends the scan.
    _on_worker["scanner"] = scanner


def _scan(job: Job) -> Found:
    scanner: Scanner = _on_worker["scanner"]
    return scanner.scan(job)


def _scan_on_ray(reference: list[Any], job: Job) -> Found | EvalcacheError:
    import ray

    # A worker serves many blocks, and unpacks the index for the first alone.
    if _on_worker.get("reference") != reference[0]:
        _on_worker.update(reference=reference[0], scanner=ray.get(reference[0]))
    try:
        return _scan(job)
    except EvalcacheError as error:
        return error


def _on_ray(scanner: Scanner, address: str, stack: contextlib.ExitStack) -> tuple[Submit, int]:
    try:
        import ray
    except ImportError as error:
        raise EvalcacheError("--ray needs the extra `ray`. Run: pip install ray") from error
    try:
        ray.init(address, logging_level="ERROR", log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise EvalcacheError(f"Cannot reach Ray at {address}: {error}") from error
    stack.callback(ray.shutdown)
    reference, task = ray.put(scanner), ray.remote(_scan_on_ray)

    def wait(result: Any) -> Found:
        try:
            found: Found | EvalcacheError = ray.get(result)
        except ray.exceptions.RayError as error:
            raise EvalcacheError(
                f"The scan failed on Ray: {str(error).strip().splitlines()[-1]}. Every node "
                "needs this version of evalcache."
            ) from error
        if isinstance(found, EvalcacheError):
            raise found
        return found

    cores = max(1, int(ray.cluster_resources().get("CPU", 1)))
    return lambda job: functools.partial(wait, task.remote([reference], job)), cores
