"""Cuts a plan's misses into backend calls, each of which is a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Hashable

from evalcache.engine.plan import Plan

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
    # Repeats of a request stay in one call: a backend that seeds each call would else give
    # them all the same sample. Only very many are cut up, to have checkpoints.
    groups: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(dict)
    rechecks = set(plan.rechecks)
    has_repeats = any(plan.entries[index].draw for index in plan.pending)
    for index in plan.pending:
        request = plan.entries[index].request if has_repeats else index
        groups[index in rechecks, group(index)].setdefault(request, []).append(index)

    chunks: list[list[int]] = []
    for members in groups.values():
        chunks.append([])
        # By task first, because each task in a chunk costs a file.
        for repeats in sorted(
            members.values(), key=lambda same: (str(plan.entries[same[0]].task), -length(same[0]))
        ):
            for piece in (
                [[i] for i in repeats] if len(repeats) > max(size, _API_CHUNK) else [repeats]
            ):
                if 0 < size <= len(chunks[-1]):
                    chunks.append([])
                chunks[-1] += piece
    return [sorted(chunk) for chunk in chunks]
