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
Advance = Callable[[int], None]


def plural(number: int, noun: str) -> str:
    """Return a count with its noun, as in "1 miss" or "2,000 misses"."""
    ending = "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{'' if number == 1 else ending}"


def as_dollars(amount: float) -> str:
    """Spell an amount with cents, or with two significant digits if it is below ten cents."""
    if not 0 < amount < 0.1:
        return f"${amount:,.2f}"
    return f"${amount:.{1 - math.floor(math.log10(amount))}f}"


def progress(done: int, total: int) -> contextlib.AbstractContextManager[Advance]:
    """Show the progress of a run's requests. A job's log gets a line for each chunk."""
    return _bar("evalcache", done, total, unit="done", log_seconds=0)


def counting(noun: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    """Show the progress of a command's work. Work that is soon over shows nothing."""
    return _bar(noun, 0, total, unit=noun, log_seconds=_LOG_SECONDS)


def byte_progress(doing: str, total: int) -> contextlib.AbstractContextManager[Advance]:
    """Show the progress through some files, on a terminal only."""
    return _bar(doing, 0, total, unit="bytes", log_seconds=math.inf)


def tracked(items: Iterable[T], total: int, noun: str = "files") -> Iterator[T]:
    """Yield the items, and count each as progress."""
    with counting(noun, total) as advance:
        for item in items:
            yield item
            advance(1)


@contextlib.contextmanager
def _bar(label: str, done: int, total: int, *, unit: str, log_seconds: float) -> Iterator[Advance]:
    """Yield a function that advances a bar. A log cannot redraw one, so it gets lines instead."""
    from rich.console import Console
    from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

    console = Console(stderr=True)
    count = DownloadColumn() if unit == "bytes" else MofNCompleteColumn()
    # No thread redraws it, since a thread that holds a lock must not be forked into a worker.
    bar = Progress(
        *Progress.get_default_columns(),
        count,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(label, total=total, completed=done)
    pause = _BAR_SECONDS if console.is_terminal else log_seconds
    due = time.monotonic() + pause

    def advance(step: int) -> None:
        nonlocal done, due
        done += step
        if (now := time.monotonic()) < due:
            return
        due = now + pause
        if console.is_terminal:
            bar.start()
            bar.update(task, completed=done, refresh=True)
        else:
            say(f"{done:,} of {total:,} {unit}")

    if console.is_terminal and not log_seconds:  # A model's first chunk may take minutes.
        bar.start()
    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()
