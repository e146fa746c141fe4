"""Whether the files that a server names are those that it loaded."""

import contextlib
import ipaddress
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from evalcache.identity.files import model_files

# A start time is rounded down by up to this, and no server loads its weights so soon.
_TICK = 0.02


class Start(NamedTuple):
    time: float
    # Where its relative paths begin, if we know.
    folder: str | None


def start_of_listener(url: str, weights: str) -> Start | None:
    """That of the process on this machine which serves there, and is no mere tunnel."""
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    with contextlib.suppress(psutil.Error, OSError):
        if not _is_this_machine(parts.hostname or ""):
            return None
        for connection in psutil.net_connections("tcp"):
            if (
                connection.status == psutil.CONN_LISTEN
                and connection.laddr[1:] == (port,)
                and connection.pid
            ):
                process = psutil.Process(connection.pid)
                if any(weights in (word, word.partition("=")[2]) for word in process.cmdline()):
                    return Start(process.create_time() + _boot_time_error() + _TICK, process.cwd())
    return None


def unchanged_since(name: str, start: Start) -> Path | None:
    """The path, if we can read it and nothing has happened to it since the server started."""
    path = Path(start.folder or "", name)
    with contextlib.suppress(OSError):
        if path.is_absolute() and max(_changes(path)) < start.time:
            return path
    return None


def is_here(name: str, start: Start) -> bool:
    return (path := Path(start.folder or "", name)).is_absolute() and os.path.exists(path)  # noqa: PTH110


def stamps(names: Iterable[str], start: Start) -> list[float]:
    """When each last changed. A server that maps its weights changes with them."""
    with contextlib.suppress(OSError):
        return [max(_changes(Path(start.folder or "", n))) for n in names if is_here(n, start)]
    return []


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


def _is_this_machine(host: str) -> bool:
    own = {address.address for each in psutil.net_if_addrs().values() for address in each}
    with contextlib.suppress(ValueError):
        return host in own or ipaddress.ip_address(host).is_loopback or host == "0.0.0.0"
    return host in ("localhost", os.uname().nodename if hasattr(os, "uname") else "")


def _boot_time_error() -> float:
    """Linux gives its boot time in whole seconds, and so makes a process up to one too old."""
    if not hasattr(time, "CLOCK_BOOTTIME"):
        return 0
    return min(1, time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - float(psutil.boot_time()))
