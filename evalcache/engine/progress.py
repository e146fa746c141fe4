"""Progress bars, on stderr."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from evalcache.engine.plan import Plan

T = TypeVar("T")


@contextlib.contextmanager
def progress(plans: Sequence["Plan"]) -> Iterator[Callable[[int], None]]:
    """One bar for all the chunks. Yields a function that advances it by so many requests."""
    if not plans[0].ranks.is_leader:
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


@contextlib.contextmanager
def byte_progress(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances it. Shown only on a terminal."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    # No thread to redraw it: one that holds a lock must not be forked into the workers.
    options = {"auto_refresh": False, "transient": True, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(doing, total=total)
        yield lambda size: bar.update(task, advance=size, refresh=True)
