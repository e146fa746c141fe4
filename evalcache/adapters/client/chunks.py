"""Cuts a plan's misses into backend calls, each of which is a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import chain

from evalcache.adapters.client.plan import Plan
from evalcache.keys import Entry

LOCAL_CHUNK = 256
ENGINE_CHUNK = 4096
_API_CHUNK = 64
# A chunk ends with its slowest call, so it should fill the pool of workers several times.
_CALLS_PER_WORKER = 4


def api_chunk(workers: int) -> int:
    return max(_API_CHUNK, _CALLS_PER_WORKER * workers)


def local_chunk(batch: object, size: int = LOCAL_CHUNK) -> int:
    """Whole batches, so that chunking leaves each batch as it was."""
    return -(-size // batch) * batch if type(batch) is int and batch > 0 else size


def make_chunks(
    plan: Plan,
    default_size: int,
    group: Callable[[int], Hashable] = lambda index: None,
    length: Callable[[int], int] = lambda index: 0,
) -> list[list[int]]:
    """Chunks of like length whose requests share a `group`, longest first. Size 0 is no limit."""
    chosen = plan.run.checkpoint_every
    size = default_size if chosen is None else chosen
    entries, rechecks = plan.entries, set(plan.rechecks)
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index in plan.pending:
        groups[index in rechecks, group(index)].append(index)

    chunks: list[list[int]] = []
    for members in groups.values():
        members.sort(key=length, reverse=True)
        members.sort(key=lambda index: str(entries[index].task))  # Each in a chunk costs a file.
        chunks.append([])
        for piece in _pieces(entries, members, max(size, _API_CHUNK)):
            if 0 < size <= len(chunks[-1]):
                chunks.append([])
            chunks[-1] += piece
    return [sorted(chunk) for chunk in chunks]


def _pieces(entries: list[Entry], members: list[int], most: int) -> Iterable[Sequence[int]]:
    """Repeats of a request stay in one call, or a backend that seeds each would give copies.

    Only more than `most` are cut up, to have checkpoints.
    """
    if not any(entries[index].draw for index in members):
        return zip(members)
    repeats = defaultdict(list)
    for index in members:
        repeats[entries[index].request].append(index)
    return chain.from_iterable(
        zip(same) if len(same) > most else [same] for same in repeats.values()
    )
