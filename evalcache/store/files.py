"""Where a store's bytes live. Names are relative to the store and use forward slashes."""

import contextlib
import errno
import io
import os
import secrets
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from evalcache.atomic import replacing

if sys.platform != "win32":
    import fcntl

T = TypeVar("T")

LOCK_TIMEOUT_SECONDS = 60
LEASE_SECONDS = 30
SEGMENT_SUFFIX = ".parquet"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

# Each name in a folder, with a mark that changes if the name comes to hold other bytes.
Versions = Mapping[str, str]
Build = Callable[[Versions], bytes | None]


class FileInfo(NamedTuple):
    """What a listing says of one file."""

    size: int
    modified: float
    version: str = ""


class Files(Protocol):
    """The operations that a store needs of its folder or bucket."""

    location: str
    # How long a caller who asks for one response at a time may go by an earlier listing.
    listing_seconds: float

    def versions(self, folder: str) -> Versions:
        """Return a folder's names, or none if there is no such folder."""

    def versions_at_once(self, folders: Collection[str]) -> Mapping[str, Versions]:
        """Return the names of many folders, if that is quicker than asking for each."""

    def listing(self, folder: str) -> dict[str, FileInfo]:
        """Return a folder's names with their sizes and times."""

    def open(self, name: str, version: str = "") -> Any:
        """Return a file that pyarrow can seek in. Raise FileNotFoundError if it is gone."""

    def each(self, read: Callable[[str], T], names: Collection[str]) -> list[T]:
        """Do the reading for each name, side by side where that saves waiting."""

    def publish(self, folder: str, build: Build) -> tuple[str, str] | None:
        """Add the segment that `build` makes of the folder's names, and return its name and
        version.

        No other writer adds one between that listing and ours. `build` may be called again, and
        returns None if there is nothing to add.
        """

    def may_merge(self, folder: str, name: str) -> bool:
        """Return whether a writer may delete this segment once its rows are in another."""

    def put(self, name: str, data: bytes) -> None:
        """Write a small file whose loss would cost no response."""

    def move(self, name: str, to: str) -> None: ...

    def delete(self, *names: str) -> None: ...

    def exclusive(
        self, folder: str, *, wait: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        """Keep other upkeep out of a folder, where locks exist. Readers and writers go on."""

    def check_writable(self, folder: str) -> None:
        """Raise OSError if `publish` could not work."""


class LocalFiles:
    """The `Files` of a folder on a local or shared file system."""

    listing_seconds = 0.0

    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def versions(self, folder: str) -> Versions:
        try:  # A segment's name is random, so it never comes back.
            return dict.fromkeys(os.listdir(f"{self.location}/{folder}"), "")  # noqa: PTH208
        except FileNotFoundError:
            return {}

    def versions_at_once(self, folders: Collection[str]) -> Mapping[str, Versions]:
        return {}

    def listing(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        for name in sorted(self.versions(folder)):
            with contextlib.suppress(FileNotFoundError):
                stat = (self._root / folder / name).lstat()
                found[name] = FileInfo(stat.st_size, stat.st_mtime)
        return found

    def open(self, name: str, version: str = "") -> Any:
        path = self._root / name
        try:
            return path.open("rb")
        except (IsADirectoryError, FileNotFoundError):
            if path.is_dir() or path.is_symlink():  # It is there, and holds no bytes.
                return io.BytesIO()
            raise

    def each(self, read: Callable[[str], T], names: Collection[str]) -> list[T]:
        return list(map(read, names))

    def publish(self, folder: str, build: Build) -> tuple[str, str] | None:
        path = self._root / folder
        with _locked(path / ".lock", LOCK_TIMEOUT_SECONDS):
            data = build(self.versions(folder))
            if data is None:
                return None
            name = secrets.token_hex(16) + SEGMENT_SUFFIX
            with replacing(path / name) as temporary, temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        _sync_folder(path)
        return name, ""

    def may_merge(self, folder: str, name: str) -> bool:
        return True

    def put(self, name: str, data: bytes) -> None:
        # `compact` clears the .tmp files under a lock, which this write does not hold.
        with replacing(self._root / name, suffix=".part") as temporary:
            temporary.write_bytes(data)

    def move(self, name: str, to: str) -> None:
        target = self._root / to
        target.parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).replace(target)

    def delete(self, *names: str) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)

    def exclusive(
        self, folder: str, *, wait: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        return _locked(self._root / folder / ".upkeep.lock", LOCK_TIMEOUT_SECONDS if wait else 0)

    def check_writable(self, folder: str) -> None:
        path = self._root / folder
        # A lock that is merely busy is no reason to stop: the write will wait for it.
        with contextlib.suppress(TimeoutError), _locked(path / ".lock", 0):
            probe = path / f".{secrets.token_hex(8)}.tmp"
            try:
                probe.write_bytes(b"\0")
            finally:
                probe.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(path: Path, timeout: float) -> Iterator[None]:
    """Hold a lock with flock, or with a lease where the file system has no flock."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with contextlib.suppress(PermissionError):  # Whoever may write in the folder may lock it.
            path.chmod(path.parent.stat().st_mode & 0o666 | 0o600)
    deadline = time.monotonic() + timeout
    with path.open("ab", buffering=0) as file:
        while (is_ours := _flock(file)) is False:
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another job holds {path}")
            time.sleep(0.02)
        if is_ours:
            try:
                yield
            finally:  # Closing it would not do, if a fork has a copy.
                fcntl.flock(file, fcntl.LOCK_UN)
            return
    from evalcache.store.lease import leased  # It imports psutil, which flock does not need.

    with leased(Path(f"{path}.lease"), LEASE_SECONDS, timeout):
        yield


def _flock(file: Any) -> bool | None:
    """Try to take the lock. Return None if the file system has no such locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in _NO_FLOCK:
            return None
        raise
    return True


def _sync_folder(path: Path) -> None:
    # Some network file systems cannot sync a folder. The rename has happened all the same.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
