"""Small facts that all the processes of a run share, through files in the run's folder."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from evalcache.canonical import digest
from evalcache.run.state import Run


class Agreement:
    """A text that the first process to need it decides, once for the whole run."""

    def __init__(self, run: Run, *subject: str, with_outer_runs: bool = False) -> None:
        self._path = _path(run.journals[0 if with_outer_runs else -1], "agreed", subject)
        self._text: str | None = None

    def get(self) -> str | None:
        """Return None while nobody has decided."""
        if self._text is None:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:  # noqa: PTH123
                text, end, _ = file.read().decode(errors="replace").partition("\0")
                self._text = text if end else None  # Without its end, it is still being written.
        return self._text

    def decide(self, make: Callable[[], str | None]) -> str | None:
        """Return what is agreed, calling `make` if nothing is. Its None leaves the matter open."""
        if self.get() is not None:
            return self._text
        with contextlib.ExitStack() as stack:
            # A process on another machine has no such folder, and decides for itself.
            with contextlib.suppress(OSError):
                if os.path.isdir(os.path.dirname(self._path)):  # noqa: PTH112, PTH120
                    stack.enter_context(FileLock(f"{self._path}.lock"))
            if self.get() is None and (text := make()) is not None:
                self._text = text
                with contextlib.suppress(OSError), open(self._path, "wb") as file:  # noqa: PTH123
                    file.write(f"{text}\0".encode(errors="replace"))
        return self._text


class SharedLog:
    """Bytes that any process of the run, or of a run around it, can add to."""

    def __init__(self, run: Run, *subject: str) -> None:
        self._path = _path(run.journals[0], "log", subject)

    def append(self, entry: bytes) -> None:
        # A process on another machine has no such folder. Its entries are lost to the others.
        with contextlib.suppress(OSError), open(self._path, "ab") as file:  # noqa: PTH123
            file.write(entry)

    def read(self) -> bytes:
        return Path(self._path).read_bytes() if self.size() else b""

    def size(self) -> int:
        try:
            return os.stat(self._path).st_size  # noqa: PTH116
        except OSError:
            return 0


def _path(folder: str, kind: str, subject: tuple[str, ...]) -> str:
    return f"{folder}/{kind}-{digest(kind, list(subject))[:32]}"
