"""Messages and progress bars, on stderr."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe or a full log must not end the run.
        # In one write, or the lines of several ranks run into each other.
        print(f"evalcache: {printable(message)}\n", end="", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a prompt cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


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
