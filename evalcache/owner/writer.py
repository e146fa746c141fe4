"""Gets paid answers into a store, whatever fails on the way and whoever else writes there."""

import contextlib
import dataclasses
import functools
import secrets
import shlex
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evalcache.errors import StoreError
from evalcache.identity.served import ServerFingerprint
from evalcache.identity.servers import Server
from evalcache.keys import Entry, ModelIdentity, entry_key
from evalcache.owner.served import is_still_served
from evalcache.store import last_use, layout
from evalcache.store.files import LocalFiles
from evalcache.store.partition import Partitions
from evalcache.store.rows import PREFIX_SIZE, Row, about_of, checksum, make_rows, time_in
from evalcache.terminal import plural

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

# With the write itself, a kill of the owner loses two seconds at most.
COMMIT_SECONDS = 1.5
# An answer that loses a race is stored under a random draw from here up, which no counter reaches.
# Two jobs with one seed give the same samples, so a later run must not take both as its own.
FIRST_SPARE_DRAW = 10**12
_MOST_WAITING_BYTES = 8 << 20
_NOTE_SECONDS = 10
_FAILURES = (OSError, StoreError, MemoryError)


@dataclasses.dataclass(eq=False)
class Batch:
    """One model's answers to one task, on their way to the store."""

    model: ModelIdentity
    task: str
    answers: list[tuple[Entry, bytes]]
    history: Mapping[str, Any]
    # The server that gave them and what it was found to be, if that is still to be checked.
    server: tuple[Server, ServerFingerprint] | None

    @property
    def folder(self) -> str:
        return layout.partition_folder(self.model.id, self.task)

    @functools.cached_property
    def rows(self) -> list[Row]:
        """They are dated at the first attempt, so that a later attempt knows them as its own."""
        return make_rows(self.model, self.answers, **self.history)


class Writer:
    """The one writer of a run's store. It keeps what it cannot write, and tries again."""

    def __init__(self, state: "RunState", store: Partitions) -> None:
        self._state, self._store = state, store
        self._waiting: list[Batch] = []
        # The payloads of the batches that wait, and of those that went to a rescue store.
        self._payloads: dict[bytes, bytes] = {}
        self._rescued: dict[bytes, bytes] = {}
        self._failed: dict[str, list[bytes]] = {}
        self._abouts: dict[str, bytes] = {}
        self._waiting_bytes = 0
        self._hits: last_use.LastUse = {}
        self._next_note_at = 0.0
        self._timer: threading.Timer | None = None
        self._failure: Exception | None = None
        self._fails_slowly = False
        self._queueing, self._flushing = threading.RLock(), threading.RLock()

    def unwritten(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        """Return the payloads of those of these keys that still wait to be written."""
        with self._queueing:
            waiting = self._payloads
            return {key: waiting[key] for key in keys if key in waiting} if waiting else {}

    def write(self, batch: Batch) -> dict[bytes, bytes]:
        """Store a batch now if that works. Return the payloads to use instead, by key."""
        if not self._from_unchanged_servers([batch]):
            return {}
        if not (self._failure and self._fails_slowly):  # Or each chunk would wait as long again.
            with contextlib.suppress(*_FAILURES):
                return self._attempt([batch], may_adopt=True)
        self.write_soon(batch)
        return {}

    def write_soon(self, batch: Batch) -> None:
        """Queue a batch, to be written with others within `COMMIT_SECONDS`."""
        with self._queueing:
            self._payloads |= {entry.key: payload for entry, payload in batch.answers}
            self._waiting.append(batch)
            is_full = 0 < (self._state.run.checkpoint_every or 0) <= len(self._payloads)
            self._flush_within(0 if is_full and not self._failure else COMMIT_SECONDS)
            self._waiting_bytes += sum(len(e.request) + len(data) for e, data in batch.answers)
        # The caller waits for this write, or large requests would pile up faster than they go.
        if self._waiting_bytes > _MOST_WAITING_BYTES and not self._failure:
            self.flush()

    def note_hits(self, keys: Iterable[bytes]) -> None:
        """Note the use of rows where no record of a run will, so that `rm` takes them last."""
        with self._queueing:
            self._hits |= dict.fromkeys((key[:PREFIX_SIZE] for key in keys), time.time())

    def _write_hits(self) -> None:
        """Write a note at once, and then only now and then, as a loop flushes after each call."""
        with self._queueing:
            if (wait := self._next_note_at - time.monotonic()) > 0 and not self._state.has_ended:
                self._flush_within(wait)
                return
            hits, self._hits = self._hits, {}
            self._next_note_at = time.monotonic() + _NOTE_SECONDS
        with contextlib.suppress(*_FAILURES):  # The store may be read-only.
            last_use.write_note(self._store.files, secrets.token_hex(8), hits)

    def note_failures(self, folder: str, keys: Iterable[bytes]) -> None:
        """Note keys whose calls have failed, so that the next run can give that as its reason."""
        with self._queueing:
            self._failed.setdefault(folder, []).extend(keys)
            self._flush_within(COMMIT_SECONDS)

    def flush(self, *, is_last: bool = False) -> None:
        """Write all that waits. If the last try fails, the rest goes to a rescue store."""
        with self._flushing:
            with self._queueing:
                batches, self._waiting, self._waiting_bytes = self._waiting, [], 0
                failed, self._failed = self._failed, {}
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            for folder, keys in failed.items():
                with self._store.lock:
                    self._store[folder].note_failures(keys)
            left = self._try(self._from_unchanged_servers(batches))
            if self._hits:
                self._write_hits()
            if is_last:
                left = self._try_for_the_last_time(left)
            with self._queueing:
                self._waiting[:0] = left
                answers = (answer for batch in self._waiting for answer in batch.answers)
                self._payloads = self._rescued | {entry.key: payload for entry, payload in answers}
                if left:
                    self._flush_within(5 * COMMIT_SECONDS)

    def _from_unchanged_servers(self, batches: list[Batch]) -> list[Batch]:
        """Return those whose server still has the model that it had. Each is looked at once."""
        verdicts: dict[str, bool] = {}
        for batch in batches:
            if batch.server and (name := batch.model.id + batch.server[0].root) not in verdicts:
                verdicts[name] = is_still_served(self._state, *batch.server)
        genuine = [b for b in batches if not b.server or verdicts[b.model.id + b.server[0].root]]
        for batch in genuine:
            batch.server = None
        return genuine

    def _try(self, batches: list[Batch]) -> list[Batch]:
        """Return those that are still not stored."""
        left = []
        for members in _by_folder(batches):
            try:
                self._attempt(members, may_adopt=False)
            except _FAILURES:
                left += members
        self._failure = self._failure if left else None
        return left

    def _try_for_the_last_time(self, left: list[Batch]) -> list[Batch]:
        for seconds in layout.RETRY_SECONDS:
            if left and not isinstance(self._failure, TimeoutError):
                time.sleep(seconds)
                left = self._try(left)
        if left:
            self._rescue(left)
            self._rescued |= {entry.key: data for batch in left for entry, data in batch.answers}
        return []

    def _attempt(self, batches: list[Batch], *, may_adopt: bool) -> dict[bytes, bytes]:
        """Store the batches of one partition, or raise and leave them fit for another attempt."""
        start = time.monotonic()
        try:
            with self._store.lock:
                taken = self._publish(batches)
                if taken and self._move_losers(batches, taken, may_adopt=may_adopt):
                    taken = self._publish(batches)
        except _FAILURES as error:
            self._failure = error
            is_slow = time.monotonic() - start > COMMIT_SECONDS
            self._fails_slowly = is_slow or isinstance(error, TimeoutError)
            self._state.warn(
                f"Cannot write to {self._store.files.location}: "
                f"{getattr(error, 'strerror', None) or error}. "
                "The run goes on, keeps its responses and tries again."
            )
            raise
        adopted: dict[bytes, bytes] = {}
        for batch in batches:
            lost = [row for row in batch.rows if id(row) in taken]
            adopted |= {row.key: taken[id(row)] for row in lost}
            uses = [row.key + checksum(row.key, taken[id(row)]) for row in lost]
            self._state.use(batch.folder, uses, instead_of=[row.key + row.checksum for row in lost])
            if stored := len(batch.rows) - len(lost):
                self._state.count(batch.model, batch.task, {"stored": stored})
        return adopted

    def _publish(self, batches: list[Batch]) -> dict[int, bytes]:
        """Write the rows. Return the winning payload of each that lost its key, by `id(row)`."""
        first: dict[bytes, Row] = {}
        rows = [row for batch in batches for row in batch.rows]
        for row in rows:
            first.setdefault(row.key, row)
        partition = self._store[batches[0].folder]
        earlier = partition.write(first.values(), self._about(batches[0]))
        if earlier:
            # An attempt that seemed to fail may have got through. A row's time shows whose it is.
            own_times = {key: time_in(first[key].origin) for key in earlier}
            times = partition.stored_since(earlier, min(own_times.values()))
            earlier = {
                key: data for key, data in earlier.items() if times.get(key) != own_times[key]
            }
        return {
            id(row): earlier.get(row.key, first[row.key].payload)
            for row in rows
            if row.key in earlier or row is not first[row.key]
        }

    def _move_losers(
        self, batches: list[Batch], taken: dict[int, bytes], *, may_adopt: bool
    ) -> bool:
        """Give a spare draw to each row that has lost its key, unless the winner will do."""
        has_moved = False
        for batch in batches:
            for at, ((entry, payload), row) in enumerate(
                zip(batch.answers, batch.rows, strict=True)
            ):
                if id(row) not in taken:
                    continue
                if entry.is_own_sample or not (may_adopt or taken[id(row)] == payload):
                    batch.rows[at], has_moved = self._moved(batch, entry, row), True
        return has_moved

    def _moved(self, batch: Batch, entry: Entry, row: Row) -> Row:
        draw = FIRST_SPARE_DRAW + secrets.randbelow(9 * FIRST_SPARE_DRAW)
        key = entry_key(batch.model.id, entry.request, draw)
        spare = row._replace(key=key, checksum=checksum(key, row.payload), draw=draw)
        self._state.draws.moved[entry.key] = draw
        self._state.note({"moved": [entry.key.hex(), draw]})
        self._state.use(batch.folder, [key + spare.checksum], instead_of=[row.key + row.checksum])
        return spare

    def _about(self, batch: Batch) -> bytes:
        if batch.folder not in self._abouts:
            self._abouts[batch.folder] = about_of(batch.model, batch.task)
        return self._abouts[batch.folder]

    def _rescue(self, batches: list[Batch]) -> None:
        store = self._store.files.location
        what = f"{plural(sum(len(b.rows) for b in batches), 'response')} could not go into {store}"
        for home in (Path.cwd, tempfile.gettempdir):
            with contextlib.suppress(*_FAILURES):
                folder = str(Path(home(), f"evalcache-rescued-{secrets.token_hex(4)}"))
                spare = Partitions(LocalFiles(folder))
                for members in _by_folder(batches):
                    rows = {row.key: row for batch in reversed(members) for row in batch.rows}
                    spare[members[0].folder].write(rows.values(), self._about(members[0]))
                command = f"evalcache merge {shlex.quote(folder)} --store {shlex.quote(store)}"
                self._state.warn(
                    f"{what}, and went into {folder}. To bring them in, run: {command}"
                )
                return
        self._state.warn(f"{what} or any other place, and will be computed again.")

    def _flush_within(self, seconds: float) -> None:
        if self._timer is None or (seconds < self._timer.interval and not self._failure):
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(seconds, self.flush)
            self._timer.daemon = True
            with contextlib.suppress(RuntimeError):  # Python is shutting down, and will flush.
                self._timer.start()


def _by_folder(batches: Iterable[Batch]) -> Iterable[list[Batch]]:
    folders = defaultdict(list)
    for batch in batches:
        folders[batch.folder].append(batch)
    return folders.values()
