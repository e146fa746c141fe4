"""Spells counts and amounts for messages, and shows progress on stderr."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from evalcache.hooks.stderr import say

T = TypeVar("T")

# How often progress is shown on a terminal, and in a log.
_BAR_SECONDS, _LOG_SECONDS = 0.2, 10


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def as_dollars(amount: float) -> str:
    """Spell an amount with cents, or with two significant digits if it is below ten cents."""
    if not 0 < amount < 0.1:
        return f"${amount:,.2f}"
    return f"${amount:.{1 - math.floor(math.log10(amount))}f}"


@contextlib.contextmanager
def progress(done: int, total: int) -> Iterator[Callable[[int], None]]:
    """One bar for all the chunks. Yields a function that advances it by so many requests."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task("evalcache", total=total, completed=done)

        def advance(count: int) -> None:
            bar.advance(task, count)
            if not console.is_terminal:  # A job's log cannot redraw a bar.
                console.print(f"evalcache: {bar.tasks[0].completed:,.0f} of {total:,} done")

        yield advance


@contextlib.contextmanager
def counting(noun: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances it. Work that is soon over shows nothing."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True)
    task, done = bar.add_task(noun, total=total), 0
    pause = _BAR_SECONDS if console.is_terminal else _LOG_SECONDS
    due = time.monotonic() + pause

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if (now := time.monotonic()) >= due:
            due = now + pause
            if console.is_terminal:
                bar.start()
                bar.update(task, completed=done, refresh=True)
            else:
                say(f"{done:,} of {total:,} {noun}")

    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()


def tracked(items: Iterable[T], total: int, noun: str = "files") -> Iterator[T]:
    with counting(noun, total) as advance:
        for item in items:
            yield item
            advance(1)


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
