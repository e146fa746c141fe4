"""Where a store's bytes live. Names are relative to the store and use forward slashes."""

import contextlib
import os
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from filelock import FileLock

LOCK_TIMEOUT_SECONDS = 60
SEGMENT_SUFFIX = ".parquet"

Build = Callable[[Collection[str]], bytes | None]


class FileInfo(NamedTuple):
    size: int
    modified: float


class Files(Protocol):
    location: str

    def children(self, folder: str) -> list[str]:
        """The names in a folder, or none if there is no such folder."""

    def listing(self, folder: str) -> dict[str, FileInfo]: ...

    def open(self, name: str) -> Any:
        """A file that pyarrow can seek in. Raises FileNotFoundError if it is gone."""

    def publish(self, folder: str, build: Build) -> str | None:
        """Add the segment that `build` makes, given the folder's names, and return its name.

        No other writer adds one between that listing and ours. `build` may be called again.
        """

    def put(self, name: str, data: bytes) -> None:
        """Write a small file whose loss would cost no response."""

    def move(self, name: str, to: str) -> None: ...

    def delete(self, name: str) -> None: ...

    def exclusive(
        self, folder: str, *, needed: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        """Keeps other upkeep, though not readers or writers, out of a folder, if locks exist."""

    def check_writable(self, folder: str) -> None:
        """Raise OSError if `publish` could not work."""


class LocalFiles:
    """A folder on a local or shared file system."""

    def __init__(self, location: str) -> None:
        self.location = location
        self._root = Path(location)

    def children(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(self._root / folder))  # noqa: PTH208
        except FileNotFoundError:
            return []

    def listing(self, folder: str) -> dict[str, FileInfo]:
        found = {}
        for name in self.children(folder):
            with contextlib.suppress(FileNotFoundError):
                stat = (self._root / folder / name).lstat()
                found[name] = FileInfo(stat.st_size, stat.st_mtime)
        return found

    def open(self, name: str) -> Any:
        return pa.OSFile(os.fsencode(f"{self.location}/{name}"))

    def publish(self, folder: str, build: Build) -> str | None:
        path = self._root / folder
        with self._lock(path):
            data = build(self.children(folder))
            if data is None:
                return None
            name = secrets.token_hex(16) + SEGMENT_SUFFIX
            temporary = path / f".{name}.tmp"
            try:
                with temporary.open("xb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())
                temporary.rename(path / name)
            except BaseException:
                temporary.unlink(missing_ok=True)
                raise
        _sync_folder(path)
        return name

    def put(self, name: str, data: bytes) -> None:
        (self._root / name).parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).write_bytes(data)

    def move(self, name: str, to: str) -> None:
        target = self._root / to
        target.parent.mkdir(parents=True, exist_ok=True)
        (self._root / name).replace(target)

    def delete(self, name: str) -> None:
        (self._root / name).unlink(missing_ok=True)

    def exclusive(
        self, folder: str, *, needed: bool = True
    ) -> contextlib.AbstractContextManager[Any]:
        return (
            self._lock(self._root / folder, ".upkeep.lock") if needed else contextlib.nullcontext()
        )

    def check_writable(self, folder: str) -> None:
        path = self._root / folder
        with self._lock(path):
            probe = path / f".{secrets.token_hex(8)}.tmp"
            try:
                probe.write_bytes(b"\0")
            finally:
                probe.unlink(missing_ok=True)

    @staticmethod
    def _lock(folder: Path, name: str = ".lock") -> FileLock:
        folder.mkdir(parents=True, exist_ok=True)
        # The folder's mode came from the umask, so whoever may write there may also lock.
        mode = folder.stat().st_mode & 0o666
        return FileLock(folder / name, timeout=LOCK_TIMEOUT_SECONDS, mode=mode)


def _sync_folder(path: Path) -> None:
    # Some network file systems cannot sync a folder. The rename has happened all the same.
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
