"""Whether the files that a server names are those that it loaded."""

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


class Start(NamedTuple):
    time: float
    # Where its relative paths begin, if we know.
    folder: str | None


def start_of(process: Any) -> Start:
    return Start(process.create_time() + _boot_time_error() + _TICK, process.cwd())


def unchanged_since(name: str, start: Start) -> Path | None:
    """The path, if we can read it and nothing has happened to it since the server started."""
    path = Path(start.folder or "", name)
    with contextlib.suppress(OSError):
        if path.is_absolute() and max(_changes(path)) < start.time:
            return path
    return None


def is_file(name: str, start: Start) -> bool:
    return os.path.isfile(Path(start.folder or "", name))  # noqa: PTH113


def stamps(names: Iterable[str], start: Start) -> list[float]:
    """Return when each last changed. A server that maps its weights changes with them."""
    with contextlib.suppress(OSError):
        return [max(_changes(path)) for path in _present(names, start)]
    return []


def template_prints_date(names: Iterable[str], start: Start | None) -> bool:
    """Whether one of these checkpoint folders has a chat template that prints the date."""
    for folder in _present(names, start or Start(0, None)):
        for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
            with contextlib.suppress(OSError):
                if b"strftime_now" in (folder / name).read_bytes():
                    return True
    return False


def _present(names: Iterable[str], start: Start) -> list[Path]:
    paths = (Path(start.folder or "", name) for name in names)
    return [path for path in paths if path.is_absolute() and os.path.exists(path)]  # noqa: PTH110


def _changes(path: Path) -> Iterator[float]:
    parts = [path, *model_files(path)] if path.is_dir() else shards_of(path)
    for each in parts:
        yield from (each.lstat().st_ctime, each.stat().st_ctime)
    for parent in {*path.parents, *path.resolve().parents}:
        # A parent changes whenever it gains a file. Only being moved or relinked counts.
        stat = parent.lstat()
        if parent.is_symlink() or stat.st_ctime_ns != stat.st_mtime_ns:
            yield stat.st_ctime


def shards_of(path: Path) -> list[Path]:
    """A GGUF file may be the first of several."""
    start, found, _ = path.name.partition("-00001-of-")
    return (
        sorted(p for p in path.parent.iterdir() if p.name.startswith(f"{start}-0"))
        if found
        else [path]
    )


def _boot_time_error() -> float:
    """Linux gives its boot time in whole seconds, and so makes a process up to one too old."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return 0
    return min(1, time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - float(psutil.boot_time()))
