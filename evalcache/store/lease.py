"""A lease is the lock for a file system that has no flock.

It is a file that names its holder, who keeps renewing its modification time. The file has the
format of filelock's `SoftFileLease`, so a job that locks with that class waits for ours too.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_SECONDS = 0.02


class _State(NamedTuple):
    record: bytes
    modified: int


# This remembers since when each lease has been unchanged. It outlives an attempt, because a caller
# that never waits must also see a lease run out.
_unchanged_since: dict[Path, tuple[_State, float]] = {}


@contextlib.contextmanager
def leased(path: Path, seconds: float, timeout: float) -> Iterator[None]:
    """Hold the lease at `path`, which runs out if nobody renews it for `seconds`."""
    record, holder = _new_record(seconds), os.getpid()
    deadline = time.monotonic() + timeout
    while not _take(path, record, seconds):
        if time.monotonic() >= deadline:
            raise TimeoutError(f"another job holds {path}")
        time.sleep(_POLL_SECONDS)
    done = threading.Event()
    try:
        # Python 3.12 starts no thread in an exit handler, and the last write must still happen.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_renew, args=(path, record, seconds, done), daemon=True).start()
        yield
    finally:
        if os.getpid() == holder:  # A forked child must not release its parent's lease.
            done.set()
            _release(path, record, seconds)


def _take(path: Path, record: bytes, seconds: float) -> bool:
    """Try once to take the lease, and clear away an abandoned one if that is necessary."""
    if _create(path, record):
        return True
    state = _read(path)
    if state is None or not _is_abandoned(path, state, seconds):
        return False
    # Waiters take turns, or the slower of two would delete the lease that the faster just took.
    # The turn is itself a lease, because a waiter can die too.
    turn = path.with_name(f"{path.name}.break")
    if not _take(turn, record, seconds):
        return False
    try:
        if _read(path) == state:
            path.unlink(missing_ok=True)
    finally:
        _release(turn, record, seconds)
    return _create(path, record)


def _create(path: Path, record: bytes) -> bool:
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(record)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    _unchanged_since.pop(path, None)
    return True


def _read(path: Path) -> _State | None:
    """Return the state of the lease, or None if it is gone or cannot be read just now."""
    # NFS may answer a plain stat from its cache, but it asks the server when a file is opened.
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _State(file.read(), os.fstat(file.fileno()).st_mtime_ns)
    return None


def _renew(path: Path, record: bytes, seconds: float, done: threading.Event) -> None:
    while not done.wait(seconds / 6):
        with contextlib.suppress(OSError):  # Several more tries come before the lease runs out.
            if path.read_bytes() == record:
                os.utime(path)


def _release(path: Path, record: bytes, seconds: float) -> None:
    # A failure is retried, because a lease that names a live process would keep the others out.
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if path.read_bytes() == record:
                path.unlink()
            return
        except FileNotFoundError:
            return
        except OSError:
            time.sleep(_POLL_SECONDS)


def _is_abandoned(path: Path, state: _State, seconds: float) -> bool:
    lines = state.record.decode(errors="replace").splitlines()
    fields = dict(line.split("=", 1) for line in lines if "=" in line)
    if fields.get("host") == _host() and fields.get("pid", "").isdecimal():
        with contextlib.suppress(psutil.AccessDenied):
            started = _started(int(fields["pid"]))
            if started is None:
                return True
            if started == fields.get("started"):  # A suspended holder lives, but cannot renew.
                return False
    # The waiter goes by its own clock, because the clock of the holder's machine may differ.
    last, since = _unchanged_since.get(path, (None, 0.0))
    if last != state:
        _unchanged_since[path] = state, time.monotonic()
        return False
    return time.monotonic() - since >= seconds


def _new_record(seconds: float) -> bytes:
    fields = {
        "pid": os.getpid(),
        "host": _host(),
        "mode": "lease",
        "token": secrets.token_hex(16),
        "duration": float(seconds),
        "started": _started(os.getpid()),
    }
    return "".join(["filelock/2\n", *(f"{k}={v}\n" for k, v in fields.items())]).encode()


def _host() -> str:
    """Name the place in which a process id has its meaning. Containers can share a host name."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    with contextlib.suppress(OSError):
        parts.append(str(Path("/proc/self/ns/pid").stat().st_ino))
    return "/".join(parts)


def _started(pid: int) -> str | None:
    """Return when a process started, as ids are reused. Return None if it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return f"{process.create_time() - psutil.boot_time():.2f}"
    return None
