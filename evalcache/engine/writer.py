"""Gets paid answers into a store, whatever fails on the way.

Those that have to wait are also kept in the run's journal folder. If their process is killed, as
a pool's workers are, the process that began the run stores them.
"""

import contextlib
import io
import os
import secrets
import shlex
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from evalcache.canonical import as_name, decode
from evalcache.engine.fingerprints import ServerFingerprint
from evalcache.engine.served import is_still_served
from evalcache.errors import StoreError
from evalcache.identity.servers import Server
from evalcache.run.state import Run
from evalcache.run.terminal import plural
from evalcache.store import layout
from evalcache.store.files import LocalFiles
from evalcache.store.partition import Partitions
from evalcache.store.rows import Row

# With the write itself, a kill of the whole run loses two seconds at most.
COMMIT_SECONDS = 1.5
_FAILURES = (OSError, StoreError, MemoryError)


class Batch(NamedTuple):
    store: str
    folder: str
    about: bytes
    rows: list[Row]
    # The server that gave them and what it was found to be, if that is still to be checked.
    server: tuple[Server, ServerFingerprint] | None = None


class Writer:
    def __init__(self, run: Run, store: Partitions) -> None:
        self._run, self._store = run, store
        self._waiting: list[Batch] = []
        self._payloads: dict[bytes, bytes] = {}
        self._rescued: dict[bytes, bytes] = {}
        self._failed: dict[str, list[bytes]] = {}
        self._copies: list[Path] = []
        self._copy: io.FileIO | None = None
        self._timer: threading.Timer | None = None
        self._failure: Exception | None = None
        self._fails_slowly = False
        self._queueing, self._flushing = threading.RLock(), threading.Lock()

    def unwritten(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        with self._queueing:
            return (
                {k: self._payloads[k] for k in keys if k in self._payloads}
                if self._payloads
                else {}
            )

    def write(self, batch: Batch) -> dict[bytes, bytes]:
        """Returns the payloads that another writer stored first."""
        if not self._is_genuine(batch):
            return {}
        batch = batch._replace(server=None)
        if not (self._failure and self._fails_slowly):  # Or each chunk would wait as long again.
            with contextlib.suppress(*_FAILURES):
                return self._attempt(batch)
        return self.write_soon(batch)

    def write_soon(self, batch: Batch) -> dict[bytes, bytes]:
        with self._queueing:
            earlier = self.unwritten(row.key for row in batch.rows)
            batch = batch._replace(rows=[row for row in batch.rows if row.key not in earlier])
            self._payloads |= {row.key: row.payload for row in batch.rows}
            self._waiting.append(batch)
            self._keep_a_copy(batch)
            is_full = 0 < (self._run.checkpoint_every or 0) <= len(self._payloads)
            self._flush_within(0 if is_full and not self._failure else COMMIT_SECONDS)
        return earlier

    def note_failures(self, folder: str, keys: Iterable[bytes]) -> None:
        with self._queueing:
            self._failed.setdefault(folder, []).extend(keys)
            self._flush_within(COMMIT_SECONDS)

    def flush(self, *, at_end: bool = False) -> None:
        with self._flushing:
            with self._queueing:
                batches, self._waiting = _combined(self._waiting), []
                if self._copy:
                    with contextlib.suppress(OSError):  # NFS reports a full disk only now.
                        self._copy.close()
                copies, self._copies, self._copy = self._copies, [], None
                failed, self._failed = self._failed, {}
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            for folder, keys in failed.items():
                with self._store.lock:
                    self._store[folder].note_failures(keys)
            left = self._try([b._replace(server=None) for b in batches if self._is_genuine(b)])
            for seconds in layout.RETRY_SECONDS if at_end else ():
                if left and not isinstance(self._failure, TimeoutError):
                    time.sleep(seconds)
                    left = self._try(left)
            if left and at_end:
                self._rescue(left)
                self._rescued |= {row.key: row.payload for batch in left for row in batch.rows}
                left = []
            with self._queueing:
                self._waiting[:0] = left
                self._payloads = {row.key: row.payload for b in self._waiting for row in b.rows}
                self._payloads |= self._rescued
                if left:
                    self._copies += copies
                    self._flush_within(5 * COMMIT_SECONDS)
            for path in () if left else copies:
                with contextlib.suppress(OSError):
                    path.unlink()

    def _is_genuine(self, batch: Batch) -> bool:
        return not batch.server or is_still_served(self._run, *batch.server)

    def _try(self, batches: list[Batch]) -> list[Batch]:
        """Returns those that are still not stored."""
        left = []
        for batch in batches:
            try:
                earlier = self._attempt(batch)
            except _FAILURES:
                left.append(batch)
                continue
            if any(earlier.get(row.key, row.payload) != row.payload for row in batch.rows):
                self._run.warn(
                    "Another job stored its responses to some of the same requests first. This "
                    "run used its own, and a rerun will use the stored ones."
                )
        self._failure = self._failure if left else None
        return left

    def _attempt(self, batch: Batch) -> dict[bytes, bytes]:
        start = time.monotonic()
        try:
            with self._store.lock:
                earlier = self._store[batch.folder].write(batch.rows, batch.about)
        except _FAILURES as error:
            self._failure = error
            is_slow = time.monotonic() - start > COMMIT_SECONDS
            self._fails_slowly = is_slow or isinstance(error, TimeoutError)
            self._run.warn(
                f"Cannot write to {batch.store}: {getattr(error, 'strerror', None) or error}. "
                "The run goes on, keeps its responses and tries again."
            )
            raise
        about, new = decode(batch.about), [row for row in batch.rows if row.key not in earlier]
        if new:
            origin = decode(new[0].origin)
            model = {"name": as_name(origin["model_name"]), "id": about["model_id"]}
            model["verified"] = origin["verified"]
            self._run.count(model, as_name(about["task"]), {"stored": len(new)})
        return earlier

    def _rescue(self, batches: list[Batch]) -> None:
        store = batches[0].store
        what = f"{plural(sum(len(b.rows) for b in batches), 'response')} could not go into {store}"
        for home in (Path.cwd, tempfile.gettempdir):
            with contextlib.suppress(*_FAILURES):
                folder = str(Path(home(), f"evalcache-rescued-{secrets.token_hex(4)}"))
                spare = Partitions(LocalFiles(folder))
                for batch in batches:
                    spare[batch.folder].write(batch.rows, batch.about)
                command = f"evalcache merge {shlex.quote(folder)} --store {shlex.quote(store)}"
                self._run.warn(f"{what}, and went into {folder}. To bring them in, run: {command}")
                return
        self._run.warn(f"{what} or any other place, and will be computed again.")

    def _keep_a_copy(self, batch: Batch) -> None:
        for folder in self._run.journals[-1:]:
            origin = None
            if batch.server:  # Leave the API key out: this file outlives the process.
                server, found = batch.server
                origin = [[server.root, server.model, server.adapters], found]
                origin += [server.virtual_host, server.applies_template]
            data = msgspec.msgpack.encode([os.fsencode(batch.store), *batch[1:4], origin])
            with contextlib.suppress(OSError):
                if self._copy is None:
                    path = Path(folder, f"{os.getpid()}-{secrets.token_hex(4)}.unwritten")
                    self._copy = io.FileIO(path, "a")
                    self._copies.append(path)
                self._copy.write(len(data).to_bytes(8, "big") + data)

    def _flush_within(self, seconds: float) -> None:
        if self._timer is None or (seconds < self._timer.interval and not self._failure):
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(seconds, self.flush)
            self._timer.daemon = True
            self._timer.start()


def left_behind(run: Run) -> Iterator[Batch]:
    """The answers that the run's other processes have not stored."""
    for path in Path(run.journals[-1]).glob("*.unwritten"):
        if not path.name.startswith(f"{os.getpid()}-"):
            # A kill may have cut the last batch short.
            with contextlib.suppress(OSError, msgspec.DecodeError), path.open("rb") as file:
                while size := int.from_bytes(file.read(8), "big"):
                    store, folder, about, rows, origin = msgspec.msgpack.decode(file.read(size))
                    server = None
                    if origin:
                        (root, model, adapters), found, *details = origin
                        at = Server(root, model, tuple(adapters), *details).after_disclosure()
                        server = at, ServerFingerprint(*found)
                    yield Batch(
                        os.fsdecode(store), folder, about, list(map(Row._make, rows)), server
                    )
                path.unlink()


def _combined(batches: Iterable[Batch]) -> list[Batch]:
    """Return one for each partition, but keep apart those whose server is to be checked."""
    folders: dict[tuple[str, bool], Batch] = {}
    for batch in batches:
        group = batch.folder, batch.server is None
        folders.setdefault(group, batch._replace(rows=[])).rows.extend(batch.rows)
    return list(folders.values())
