"""Cuts a plan's misses into backend calls, each of which is a checkpoint."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar

from evalcache.engine.plan import Plan

LOCAL_CHUNK = 256
ENGINE_CHUNK = 4096
_API_CHUNK = 64
# A chunk ends with its slowest call, so it should fill the pool of workers several times.
_CALLS_PER_WORKER = 4
T = TypeVar("T")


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
    chosen = plan.settings.checkpoint_every
    size = default_size if chosen is None else chosen
    # Repeats of a request stay in one call: a backend that seeds each call would else give
    # them all the same sample.
    groups: dict[Hashable, dict[bytes, list[int]]] = defaultdict(dict)
    rechecks = set(plan.rechecks)
    for index in plan.pending:
        groups[index in rechecks, group(index)].setdefault(plan.entries[index].request, []).append(
            index
        )

    chunks: list[list[int]] = []
    for members in groups.values():
        chunks.append([])
        # By task first, because each task in a chunk costs a file.
        for repeats in sorted(
            members.values(), key=lambda same: (plan.entries[same[0]].task, -length(same[0]))
        ):
            if 0 < size <= len(chunks[-1]):
                chunks.append([])
            chunks[-1] += repeats
    return [sorted(chunk) for chunk in chunks]


@contextlib.contextmanager
def progress(plans: Sequence[Plan], *, shown: bool) -> Iterator[Callable[[int], None]]:
    """One bar for all the chunks. Yields a function that advances it by so many requests."""
    if not (shown and plans[0].ranks.is_leader):
        yield lambda count: None
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        total = sum(len(plan.entries) for plan in plans)
        done = total - sum(len(plan.pending) for plan in plans)
        task = bar.add_task("evalcache", total=total, completed=done)

        def advance(count: int) -> None:
            bar.advance(task, count)
            if not console.is_terminal:  # A job's log cannot redraw a bar.
                console.print(f"evalcache: {bar.tasks[0].completed:,.0f} of {total:,} done")

        yield advance


def tracked(items: Iterable[T], total: int) -> Iterator[T]:
    """A progress bar on stderr, if that is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    if console.is_terminal:
        items = track(items, "evalcache", total, console=console, transient=True)
    yield from items
