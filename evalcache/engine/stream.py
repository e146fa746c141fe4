"""Requests that arrive one at a time, each perhaps built from the answer to the last."""

import atexit
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from evalcache.canonical import decode
from evalcache.engine import journal, recheck
from evalcache.engine.access import Access
from evalcache.engine.draws import Asker, Draws
from evalcache.engine.settings import Settings
from evalcache.keys import Entry, ModelIdentity, redrawn
from evalcache.store.indexed import IndexedShelf

COMMIT_SECONDS = 2.0
# Failed calls and `rm` leave gaps between a request's stored draws.
_WIDEST_GAP = 8
# Reasons are put off while finding them takes more than this share of the run.
_SHARE_FOR_REASONS = 0.05
_ASKER = "asked_by"

_streams: dict[Hashable, "Stream"] = {}
# Also those that were dropped from the above while a call of theirs was under way.
_unfinished: set["Stream"] = set()


@dataclasses.dataclass(frozen=True)
class Ticket:
    entry: Entry
    asker: Asker
    # Frees its draw for whoever asks the same next.
    give_back: Callable[[], None]
    stored: dict[str, Any] | None
    is_recheck: bool


@dataclasses.dataclass
class _Pending:
    hits: int = 0
    misses: list[Entry] = dataclasses.field(default_factory=list)
    answers: dict[bytes, tuple[Entry, bytes]] = dataclasses.field(default_factory=dict)
    failed: list[bytes] = dataclasses.field(default_factory=list)


class Stream:
    """One model and task. `ask`, then `answer` or `fail` a miss, or `compare` a recheck.

    Only `ask` and `commit` wait for the store. A response is a dict, and is used before it is
    stored, so it cannot give way to that of a job which stores the same key first.
    """

    def __init__(self, settings: Settings, model: ModelIdentity, task: str) -> None:
        self._settings = settings
        self._model = model
        self._task = task
        self._access = Access(settings, model, IndexedShelf)
        self._began = time.time()
        self._pending = _Pending()
        self._unexplained: list[Entry] = []
        self._explain_after = 0.0
        self._timer: threading.Timer | None = None
        self._using_store = threading.RLock()
        self._noting = threading.Lock()
        self._access.warn_of_doubt()

    @staticmethod
    def of(settings: Settings, model: ModelIdentity, task: str) -> "Stream":
        name = (settings.to_json(), model.id, model.name, model.doubt, task)
        return _streams.get(name) or _streams.setdefault(name, Stream(settings, model, task))

    @property
    def has_responses(self) -> bool:
        return self._access.is_on and bool(self._access.shelf(self._task).clues)

    def ask(
        self,
        first: Entry,
        asker: Asker,
        draws: Draws,
        is_in_data: Callable[[Asker], bool],
        *,
        is_deterministic: bool,
    ) -> Ticket:
        """`first` is the request as draw 0."""
        settings, model = self._settings, self._model
        with self._using_store:
            draw = draws.take(first.key, asker, lambda: self._askers(first), is_in_data)
            entry = redrawn(model.id, first, draw)
            stored = self._read([entry]).get(entry.key)
            is_recheck = bool(
                stored and is_deterministic and recheck.choose(settings, model, "", [0])
            )
            recheck.spend(settings, model, "", is_recheck)
            with self._noting:
                self._pending.hits += bool(stored)
                self._pending.misses += [] if stored else [entry]
                self._commit_within(COMMIT_SECONDS)
            if not stored and settings.replay:
                reason = self._access.reasons([entry], [0])[0]
                raise self._access.replay_miss("Some requests", entry, reason)
            if not stored:
                self._access.require_writable(self._task, "A response")
        response = decode(stored) if stored else None
        if response:
            response.pop(_ASKER, None)
        return Ticket(entry, asker, lambda: draws.give_back(first.key, draw), response, is_recheck)

    def answer(self, ticket: Ticket, response: dict[str, Any]) -> None:
        if payload := self._access.encode(response | {_ASKER: ticket.asker._asdict()})[0]:
            with self._noting:
                answers = self._pending.answers
                answers.setdefault(ticket.entry.key, (ticket.entry, payload))
                is_full = 0 < (self._settings.checkpoint_every or 0) <= len(answers)
                self._commit_within(0 if is_full else COMMIT_SECONDS)

    def fail(self, ticket: Ticket) -> None:
        with self._noting:
            self._pending.failed.append(ticket.entry.key)
            self._commit_within(COMMIT_SECONDS)

    def compare(self, ticket: Ticket, fresh: Any, essence: Callable[[Any], Any]) -> None:
        """Finish a recheck. `fresh` is None if its call failed."""
        pairs = [] if fresh is None else [(ticket.entry, essence(ticket.stored), essence(fresh))]
        recheck.conclude(self._settings, self._model, pairs, failures=fresh is None)

    def commit(self, *, at_end: bool = False) -> None:
        with self._using_store:
            with self._noting:
                pending, self._pending = self._pending, _Pending()
                if self._timer:
                    self._timer.cancel()
                self._timer = None
            if pending.answers:
                self._write(pending)
            misses = len(pending.misses)
            if total := pending.hits + misses:
                counts = {"requests": total, "hits": pending.hits, "misses": misses}
                journal.count(self._settings, self._model, self._task, counts)
            self._unexplained += pending.misses
            if self._unexplained and (pending.failed or at_end or self._may_explain()):
                self._explain()
            if pending.failed:  # Noted last, or each would be the reason for its own miss.
                self._access.write(self._task, [], [], pending.failed)

    def _commit_within(self, seconds: float) -> None:
        _unfinished.add(self)
        if self._timer is None or seconds < self._timer.interval:
            if self._timer:
                self._timer.cancel()
            self._timer = threading.Timer(seconds, self.commit)
            self._timer.daemon = True
            self._timer.start()

    def _read(self, entries: list[Entry]) -> dict[bytes, bytes]:
        unwritten = self._pending.answers if self._access.is_on else {}
        own = {entry.key: unwritten[entry.key][1] for entry in entries if entry.key in unwritten}
        return own | self._access.read(self._task, entries)

    def _askers(self, first: Entry) -> dict[int, Asker]:
        askers: dict[int, Asker] = {}
        start = 0
        while True:
            entries = [redrawn(self._model.id, first, start + n) for n in range(_WIDEST_GAP)]
            if not (found := self._read(entries)):
                return askers
            stored = (entry for entry in entries if entry.key in found)
            askers |= {entry.draw: Asker(**decode(found[entry.key])[_ASKER]) for entry in stored}
            start += _WIDEST_GAP

    def _write(self, pending: _Pending) -> None:
        entries = [entry for entry, _ in pending.answers.values()]
        payloads = [payload for _, payload in pending.answers.values()]
        if self._access.write(self._task, entries, payloads, []):
            journal.warn(
                self._settings,
                "Another job stored its responses to some of the same requests first. This run "
                "used its own, and a rerun will use the stored ones.",
            )

    def _may_explain(self) -> bool:
        return time.monotonic() >= self._explain_after

    def _explain(self) -> None:
        missed, self._unexplained = self._unexplained, []
        start = time.monotonic()
        reasons = self._access.reasons(missed, range(len(missed)), self._began)
        explained = [(missed[index], reason) for index, reason in reasons.items()]
        journal.count(self._settings, self._model, self._task, {}, explained)
        self._explain_after = start + (time.monotonic() - start) / _SHARE_FOR_REASONS


@atexit.register
def commit_streams() -> None:
    """Store and count all that is pending. Later requests see the store afresh."""
    _streams.clear()
    for stream in list(_unfinished):
        _unfinished.discard(stream)
        stream.commit(at_end=True)


if hasattr(os, "register_at_fork"):
    for _inherited in (_streams, _unfinished):
        os.register_at_fork(after_in_child=_inherited.clear)
