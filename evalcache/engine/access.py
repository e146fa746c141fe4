"""One model's use of the store during a run, where a failure must not cost the run its results."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

from evalcache.canonical import store_and_load
from evalcache.engine import journal
from evalcache.engine.allocation import gc_paused
from evalcache.engine.reasons import Reason, find_reasons
from evalcache.engine.report import plural
from evalcache.engine.settings import Settings
from evalcache.errors import EncodingError, ReplayMissError, StoreError
from evalcache.keys import Entry, ModelIdentity
from evalcache.store import layout, notes
from evalcache.store.files import Files
from evalcache.store.shelf import Shelf, describe_request

# The runs that have found their store writable.
_writing: set[tuple[str, ...]] = set()


class Access:
    def __init__(self, settings: Settings, model: ModelIdentity, kind: type[Shelf] = Shelf) -> None:
        self._settings = settings
        self._model = model
        self._kind = kind
        self._shelves: dict[str, Shelf] = {}
        self.is_on = not (settings.off or model.doubt)

    @functools.cached_property
    def _files(self) -> Files:
        return layout.open_store(self._settings.store)

    def shelf(self, task: str) -> Shelf:
        if task not in self._shelves:
            self._shelves[task] = self._kind(self._files, self._model, task)
        return self._shelves[task]

    def read(self, task: str, entries: Sequence[Entry]) -> dict[bytes, bytes]:
        if not self.is_on:
            return {}
        shelf = self.shelf(task)
        with layout.in_use(self._files):
            stored = shelf.read(entries)
        if shelf.damaged and len(stored) < len(entries):
            journal.warn(
                self._settings,
                f"Damage in {plural(len(shelf.damaged), 'file')}, such as "
                f"{min(shelf.damaged)}. No damaged row is served. To clear it, run: "
                + layout.command(self._files, "verify --fix"),
            )
        return stored

    def reasons(
        self, entries: Sequence[Entry], misses: Sequence[int], before: float = math.inf
    ) -> dict[int, Reason]:
        """Why each of these missed, by what was stored `before`. None if nobody would read it."""
        if not misses or not (self._settings.journals or self._settings.replay):
            return {}
        if not self.is_on:
            reason = "cache off" if self._settings.off else "model cannot be identified"
            return dict.fromkeys(misses, Reason(reason))
        try:
            with gc_paused():
                return find_reasons(
                    self._files, self._model, self._shelves, entries, misses, before
                )
        except (OSError, StoreError):  # Another model's files may be closed to us.
            return dict.fromkeys(misses, Reason("not stored, and its neighbours unreadable"))

    def warn_of_doubt(self) -> None:
        if self._model.doubt and not self._settings.off:
            journal.warn(
                self._settings,
                f"Not caching {self._model.name}: {self._model.doubt}. "
                "To vouch for it, name its state with: --model-version NAME",
            )

    def replay_miss(self, how_many: str, first: Entry, reason: Reason) -> ReplayMissError:
        return ReplayMissError(
            f"{how_many} for {self._model.name} are not in {self._settings.store}. The first is "
            f"{describe_request(first.request)}: {reason.text}. "
            "To compute them, run without --replay."
        )

    def require_writable(self, task: str, what: str) -> None:
        run = (self._settings.store, *self._settings.journals)
        if run in _writing or not self.is_on:
            return  # If the store fails from here on, the run must still finish.
        try:
            self.shelf(task).check_writable()
        except OSError as error:
            raise StoreError(
                f"{what} must be computed, but the store "
                f"{self._settings.store} cannot be written: {error.strerror or error}. "
                "Name another with: evalcache run --store STORE -- COMMAND"
            ) from error
        _writing.add(run)

    def encode(self, response: Any) -> tuple[bytes | None, Any]:
        """Its payload, if it can have one, and the response as it would be read back."""
        try:
            return store_and_load(response)
        except EncodingError as error:
            # The work is paid for, so the run goes on with it.
            if self.is_on:
                journal.warn(self._settings, f"Some responses were not stored: {error}")
            return None, response

    def write(
        self,
        task: str,
        entries: Sequence[Entry],
        payloads: Sequence[bytes],
        failed: Sequence[bytes],
    ) -> dict[bytes, bytes]:
        """Store and count responses. Returns the payloads that another writer stored first."""
        earlier: dict[bytes, bytes] = {}
        stored = 0
        if failed and self.is_on:
            with contextlib.suppress(OSError, StoreError):
                notes.note_failures(self._files, layout.shelf_folder(self._model.id, task), failed)
        if entries and self.is_on:
            try:
                earlier = self.shelf(task).write(entries, payloads)
                stored = len(entries) - len(earlier)
            except (OSError, StoreError) as error:
                reason = getattr(error, "strerror", None) or error
                journal.warn(
                    self._settings,
                    f"Cannot write to {self._settings.store}: {reason}. "
                    "The run goes on, but responses that were not stored will be computed again.",
                )
        journal.count(self._settings, self._model, task, {"stored": stored, "failed": len(failed)})
        return earlier
