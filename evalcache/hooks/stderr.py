"""Writes evalcache's messages to stderr."""

import contextlib
import sys

from evalcache.hooks import credentials


def say(message: str) -> None:
    """Print one line under evalcache's name, with no credential or control character."""
    message = credentials.mask(message)
    with contextlib.suppress(OSError):  # A closed pipe or a full log must not end the run.
        # One write keeps the lines of several ranks from running into each other.
        print(f"evalcache: {printable(message)}\n", end="", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a prompt cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
