"""Printing. Stored text is never markup and never an escape code."""

import contextlib
import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evalcache.store.files import Files

_AGES = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))


@contextlib.contextmanager
def existing_store(given: str | None) -> Iterator["Files"]:
    from evalcache.config import store_location
    from evalcache.store import layout

    files = layout.open_existing_store(store_location(given))
    with layout.in_use(files):
        yield files


def print_json(value: Any) -> None:
    from evalcache.canonical import jsonable

    print(json.dumps(jsonable(value), indent=2))


def line(text: str = "") -> None:
    from evalcache.hooks.stderr import printable

    print(printable(text))


def wrapped(text: str, first: str, rest: str | None = None) -> None:
    """Fold text to the terminal, with a prefix on each line."""
    from evalcache.hooks.stderr import printable

    options: dict[str, Any] = {"drop_whitespace": False, "break_on_hyphens": False}
    rest = " " * len(first) if rest is None else rest
    width = max(shutil.get_terminal_size().columns, len(first) + 20)
    lines = textwrap.wrap(
        printable(text), width, initial_indent=first, subsequent_indent=rest, **options
    )
    print(*lines or [first.rstrip()], sep="\n")


def age(seconds: float) -> str:
    unit, length = next((pair for pair in _AGES if seconds >= pair[1]), _AGES[-1])
    return f"{max(0, int(seconds // length))}{unit}"
