"""Checks whether the files that a server names are still those that it loaded.

A server reports only the path of its weights. The files there show what it serves only if they have
not changed since it started.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from evalcache.identity.files import model_files

# A start time is rounded down by up to this, and no server loads its weights so soon.
_TICK = 0.02


class ServerStart(NamedTuple):
    """When and where a server's process started."""

    time: float
    # Its working directory, if that is known.
    folder: str | None

    def resolve(self, name: str) -> Path:
        """Return the path that the server means. It stays relative if `folder` is not known."""
        return Path(self.folder or "", name)


def start_of(process: Any) -> ServerStart:
    """Return the start time and the working directory of a psutil.Process."""
    return ServerStart(process.create_time() + _boot_time_error() + _TICK, process.cwd())


def unchanged_since(name: str, start: ServerStart) -> Path | None:
    """Return a name's path, or None if that is unreadable or has changed since the start."""
    path = start.resolve(name)
    with contextlib.suppress(OSError):
        if path.is_absolute() and max(_change_times_of(path)) < start.time:
            return path
    return None


def is_file(name: str, start: ServerStart) -> bool:
    """Return whether a word of the server's command line names a file."""
    # Path.is_file raises an error for a word that is too long to be a path.
    return os.path.isfile(start.resolve(name))  # noqa: PTH113


def change_times(names: Iterable[str], start: ServerStart) -> list[float]:
    """Return when each of these files and folders last changed, leaving out any that is absent.

    A server that has mapped its weights into memory changes its answers when their files change.
    """
    with contextlib.suppress(OSError):
        return [max(_change_times_of(path)) for path in _existing_paths(names, start)]
    return []


def template_prints_date(names: Iterable[str], start: ServerStart | None) -> bool:
    """Return whether one of these checkpoint folders has a chat template that prints the date."""
    for folder in _existing_paths(names, start or ServerStart(0, None)):
        for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
            with contextlib.suppress(OSError):
                if b"strftime_now" in (folder / name).read_bytes():
                    return True
    return False


def _existing_paths(names: Iterable[str], start: ServerStart) -> list[Path]:
    paths = map(start.resolve, names)
    return [path for path in paths if path.is_absolute() and os.path.exists(path)]  # noqa: PTH110


def _change_times_of(path: Path) -> Iterator[float]:
    """Yield the times at which a checkpoint's files changed, or its path came to lead to them."""
    parts = [path, *model_files(path)] if path.is_dir() else shards_of(path)
    for each in parts:
        yield from (each.lstat().st_ctime, each.stat().st_ctime)
    for parent in {*path.parents, *path.resolve().parents}:
        # A parent changes whenever it gains a file. Only being moved or relinked counts.
        stat = parent.lstat()
        if parent.is_symlink() or stat.st_ctime_ns != stat.st_mtime_ns:
            yield stat.st_ctime


def shards_of(path: Path) -> list[Path]:
    """Return all the shards of a GGUF file that is the first of several, and else just the path."""
    prefix, is_first_shard, _ = path.name.partition("-00001-of-")
    if not is_first_shard:
        return [path]
    return sorted(each for each in path.parent.iterdir() if each.name.startswith(f"{prefix}-0"))


def _boot_time_error() -> float:
    """Return how much too early psutil dates a process, as Linux rounds its boot time down."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return 0
    return min(1, time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - float(psutil.boot_time()))
