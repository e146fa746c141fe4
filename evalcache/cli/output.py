"""Helps the commands to open a store, and to print text, tables and JSON on stdout.

Prompts and answers may hold anything. So text is printed with its control characters escaped, and
is never read as markup.
"""

import contextlib
import json
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalcache.store.files import Files

_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60}


@contextlib.contextmanager
def existing_store(given: str | None) -> Iterator["Files"]:
    """Open the store that --store names, or the default one, without creating it.

    A failure of the file system inside the block becomes a StoreError that says what to do.
    """
    from evalcache.config import store_location
    from evalcache.store import layout

    files = layout.open_existing_store(store_location(given))
    with layout.in_use(files):
        yield files


def print_json(value: Any) -> None:
    """Print a value as strict JSON, in which bytes are base64 and NaN is a string."""
    from evalcache.canonical import jsonable

    print(json.dumps(jsonable(value), indent=2))


def line(text: str = "") -> None:
    """Print one line, however long it is."""
    from evalcache.hooks.stderr import printable

    print(printable(text))


def wrapped(text: str, first: str, rest: str | None = None) -> None:
    """Print text folded to the terminal's width.

    `first` goes before the first line, and `rest`, or else as many spaces, before each other line.
    """
    from evalcache.hooks.stderr import printable

    options: dict[str, Any] = {"drop_whitespace": False, "break_on_hyphens": False}
    rest = " " * len(first) if rest is None else rest
    width = max(shutil.get_terminal_size().columns, len(first) + 20)
    lines = textwrap.wrap(
        printable(text), width, initial_indent=first, subsequent_indent=rest, **options
    )
    print(*lines or [first.rstrip()], sep="\n")


def table(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print an indented table. Its `texts` columns come first, and then its `numbers` columns."""
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    from evalcache.hooks.stderr import printable

    grid = Table(
        *(Column(title, overflow="fold") for title in texts),
        *(Column(title, justify="right", no_wrap=True) for title in numbers),
        box=None,
        pad_edge=False,
    )
    for cells in rows:
        grid.add_row(*(Text(printable(cell)) for cell in cells))
    Console().print(Padding(grid, (0, 0, 0, 2), expand=False))


def age(seconds: float) -> str:
    """Return a length of time in its largest whole unit, such as "3d" or "25s"."""
    for unit, length in _SECONDS_PER_UNIT.items():
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(0, int(seconds))}s"
