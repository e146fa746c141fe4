"""Cuts a plan's misses into chunks. Each is one call to the backend, and is stored when it ends."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

from evalcache.adapters.client.plan import Plan
from evalcache.keys import Entry

# The default sizes, in requests: for a local model, for an engine such as vLLM, and for an API.
LOCAL_CHUNK = 256
ENGINE_CHUNK = 4096
_API_CHUNK = 64
# A chunk ends with its slowest call, so it should fill the pool of workers several times.
_CALLS_PER_WORKER = 4


def api_chunk(workers: int) -> int:
    """Return the chunk size for an API client that makes `workers` calls at once."""
    return max(_API_CHUNK, _CALLS_PER_WORKER * workers)


def local_chunk(batch: object, size: int = LOCAL_CHUNK) -> int:
    """Round `size` up to whole batches, so that no chunk but the last ends in a short batch.

    `batch` is the backend's batch size. It is ignored unless it is a positive integer, since it may
    be "auto" or None.
    """
    if type(batch) is int and batch > 0:
        return math.ceil(size / batch) * batch
    return size


def make_chunks(
    plan: Plan,
    default_size: int,
    group: Callable[[int], Hashable] = lambda index: None,
    length: Callable[[int], int] = lambda index: 0,
) -> list[list[int]]:
    """Cut a plan's pending requests into chunks, and return the indices in each.

    The requests of a chunk have the same `group`. Within a group they go by task, and then by
    `length` with the longest first. Rechecks get chunks of their own. --checkpoint-every overrides
    `default_size`, and a size of 0 means no limit.
    """
    chosen = plan.run.checkpoint_every
    size = default_size if chosen is None else chosen
    entries, rechecks = plan.entries, set(plan.rechecks)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in plan.pending:
        groups[index in rechecks, group(index)].append(index)

    chunks: list[list[int]] = []
    for members in groups.values():
        members.sort(key=length, reverse=True)
        # Each task in a chunk is stored as a file of its own, so keep tasks together.
        members.sort(key=lambda index: str(entries[index].task))
        chunks.append([])
        for piece in _unsplittable_pieces(entries, members, max(size, _API_CHUNK)):
            if 0 < size <= len(chunks[-1]):
                chunks.append([])
            chunks[-1] += piece
    return [sorted(chunk) for chunk in chunks]


def _unsplittable_pieces(
    entries: list[Entry], members: list[int], most: int
) -> Iterator[list[int]]:
    """Yield the lists of requests that must not be split between chunks.

    Repeats of a request stay in one call, or a backend that seeds each call would give copies. More
    than `most` repeats are split all the same, so that a kill does not lose them all.
    """
    if not any(entries[index].draw for index in members):
        yield from ([index] for index in members)
        return
    by_request = defaultdict(list)
    for index in members:
        by_request[entries[index].request].append(index)
    for repeats in by_request.values():
        if len(repeats) > most:
            yield from ([index] for index in repeats)
        else:
            yield repeats
