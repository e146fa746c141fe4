"""Scans the training files on all cores, or on a Ray cluster.

A worker reads a whole file by itself. The main process reads a file and hands it out in blocks only
if the workers cannot see it, or if it is so large that the others would wait for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.matching.corpus import CorpusResult
from evalcache.leaks.matching.scan import Scanner
from evalcache.leaks.matching.scan_result import ScanResult
from evalcache.leaks.options import Options
from evalcache.terminal import byte_progress
from evalcache.workers import Workers, cores, processes

# Starting processes would take longer than reading this much.
BYTES_IN_PROCESS = 2 << 20
_BLOCKS_PER_WORKER = 2
# A process that reads a file and hands out its blocks keeps about this many workers busy.
_WORKERS_PER_READER = 8
# A file is handed out in blocks if it is larger than this many times a worker's fair share.
_MAX_IMBALANCE = 1.25
# In a Ray worker, this holds the object that all tasks share, and Ray's reference to it.
_on_worker: dict[str, Any] = {}


def scan_corpus(scanner: Scanner, sources: Sequence[Source], options: Options) -> CorpusResult:
    """Scan every training file, and return all that was found."""
    starting: contextlib.AbstractContextManager[Workers]
    if options.ray:
        starting = _ray_workers(scanner, options.ray)
    else:
        starting = local_workers(scanner, sources, options.jobs)
    corpus_result = CorpusResult()
    with starting as workers:
        for source, found in _scan_files(scanner, sources, workers):
            corpus_result.add(source, found)
    return corpus_result


def _scan_files(
    scanner: Scanner, sources: Sequence[Source], workers: Workers
) -> Iterator[tuple[Source, ScanResult]]:
    total = sum(source.stamp.size for source in sources)

    def is_read_by_a_worker(source: Source) -> bool:
        if not workers.size:
            return False
        return source.stamp.size <= _MAX_IMBALANCE * total / min(workers.size, _WORKERS_PER_READER)

    whole_files = workers.map(Scanner.scan_file, filter(is_read_by_a_worker, sources))
    with byte_progress("scanning", total) as advance:
        for source in sources:
            found = None
            if is_read_by_a_worker(source):
                _, found = next(whole_files)
            if found is not None:
                advance(source.stamp.size)
            else:
                found, blocks = ScanResult(), scanner.reader.blocks(source)
                for block, more in workers.map(Scanner.scan, blocks, _BLOCKS_PER_WORKER):
                    found.extend(more)
                    advance(block.size)
            yield source, found


def local_workers(
    shared: Any, sources: Sequence[Source], jobs: int | None
) -> contextlib.AbstractContextManager[Workers]:
    """Start `jobs` processes, or one per core. Small inputs are handled in this process."""
    is_small = sum(source.stamp.size for source in sources) < BYTES_IN_PROCESS
    return processes(shared, 1 if is_small else jobs or cores(), "Use fewer with: --jobs N")


def _run_on_ray(reference: list[Any], work: Callable[[Any, Any], Any], task: Any) -> Any:
    """Run one task in a Ray worker.

    The reference comes in a list, as Ray would resolve a bare one for every task. Our own errors
    are returned, so that Ray does not wrap their message in a traceback.
    """
    import ray

    # A worker serves many tasks, and unpacks the index for the first alone.
    if _on_worker.get("reference") != reference[0]:
        _on_worker.update(reference=reference[0], shared=ray.get(reference[0]))
    try:
        return work(_on_worker["shared"], task)
    except EvalcacheError as error:
        return error


@contextlib.contextmanager
def _ray_workers(shared: Any, address: str) -> Iterator[Workers]:
    """Connect to a Ray cluster, and yield workers that each hold `shared`."""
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
