"""Numbers identical requests across all the threads and processes of a run.

Each process appends what it takes and gives back to one file, and reads that up to its own entry.
All see the same order, so all give the same numbers, with no lock between them.
"""

import heapq
import io
import secrets
import struct
import tempfile
import threading
import weakref
from collections import defaultdict
from pathlib import Path

from evalcache.errors import EvalcacheError
from evalcache.run.state import Run

# The start of the request's key, who writes, and the draw that it gives back or else _TAKE.
_ENTRY = struct.Struct("16s8sq")
_TAKE = -1


class Draws:
    def __init__(self, run: Run) -> None:
        try:
            path = Path(run.journals[-1], "draws")
            self._file = io.FileIO(path, "a+")
        except OSError:
            run.warn(
                "A process cannot reach the run's folder, as on another machine, so it numbers "
                "identical requests by itself. Its samples may be copies of another's."
            )
            self._file = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._read = 0
        self._name = secrets.token_bytes(8)
        self._taken = defaultdict[bytes, int](int)
        self._free: dict[bytes, list[int]] = defaultdict(list)
        self._lock = threading.RLock()

    def take(self, key: bytes) -> int:
        """The lowest draw of this request that nobody has."""
        with self._lock:
            data = self._append(key, _TAKE)
            if self._file.tell() != self._read + len(data):  # More has been written since.
                self._file.seek(self._read)
                data = self._file.readall()
            whole = len(data) - len(data) % _ENTRY.size
            self._read += whole
            own = 0
            for request, writer, draw in _ENTRY.iter_unpack(data[:whole]):
                if draw != _TAKE:
                    heapq.heappush(self._free[request], draw)
                    continue
                if self._free.get(request):
                    taken = heapq.heappop(self._free[request])
                else:
                    taken = self._taken[request]
                    self._taken[request] += 1
                own = taken if writer == self._name else own
            return own

    def give_back(self, key: bytes, draw: int) -> None:
        with self._lock:
            self._append(key, draw)

    def _append(self, key: bytes, draw: int) -> bytes:
        try:
            self._file.write(entry := _ENTRY.pack(key, self._name, draw))
        except OSError as error:
            raise EvalcacheError(
                f"Cannot number a request in the temporary folder: {error.strerror}. "
                "Make room there, or name another in TMPDIR."
            ) from error
        return entry
