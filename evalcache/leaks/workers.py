"""Spreads the files over all cores, or over a Ray cluster.

A worker reads its own file. Only a file that it cannot see, or one so large that the others would
wait for it, is read here and handed out in blocks.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.found import Found
from evalcache.leaks.matching.scan import Scanner
from evalcache.terminal import byte_progress
from evalcache.workers import Workers, cores, processes

# Starting processes would take longer than reading this much.
_BYTES_IN_PROCESS = 2 << 20
_BLOCKS_FOR_WORKER = 2
# One reader keeps about this many workers busy.
_WORKERS_FOR_READER = 8
_UNEVEN = 1.25
# In a worker on Ray: what all its tasks share, and the reference that it came by.
_on_worker: dict[str, Any] = {}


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


def on_cores(
    shared: Any, sources: Sequence[Source], jobs: int | None
) -> contextlib.AbstractContextManager[Workers]:
    is_small = sum(source.stamp.size for source in sources) < _BYTES_IN_PROCESS
    return processes(shared, 1 if is_small else jobs or cores(), "Use fewer with: --jobs N")


def _run_on_ray(reference: list[Any], work: Callable[[Any, Any], Any], task: Any) -> Any:
    import ray

    # A worker serves many tasks, and unpacks the index for the first alone.
    if _on_worker.get("reference") != reference[0]:
        _on_worker.update(reference=reference[0], shared=ray.get(reference[0]))
    try:
        return work(_on_worker["shared"], task)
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
