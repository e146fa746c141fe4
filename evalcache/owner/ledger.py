"""What a run has done so far: its counts, its events and the responses that it has used."""

import copy
import json
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from evalcache.canonical import as_name
from evalcache.hooks.messages import Event
from evalcache.keys import ModelIdentity
from evalcache.store.failures import FailedCall
from evalcache.store.runs import Used

# A loop notes these again and again, and one of each is enough.
_NOTED_ONCE = frozenset({"checkpoint", "completed", "versions", "vouched"})
_MOST_PATHS = 200


class Ledger:
    """One run's account. It is all in memory, where a full disk cannot cut it short."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        # One event for each model and task, to which all their counts are added.
        self._tallies: dict[tuple[str, Any, Any], Event] = {}
        self._calls: dict[tuple[str, str, str], Event] = {}
        self._noted_once: set[str] = set()
        self._used: Used = {}
        self._failures: list[FailedCall] = []
        # The keys of the misses for which there is neither an answer nor a failure to replay.
        self._unanswered: set[bytes] = set()
        self._lock = threading.RLock()

    def note(self, event: Event) -> None:
        """Add an event, from which the report and the record are later made."""
        with self._lock:
            if not _NOTED_ONCE.isdisjoint(event):
                if (text := json.dumps(event)) in self._noted_once:
                    return
                self._noted_once.add(text)
            self._events.append(event)

    def count(
        self, model: ModelIdentity, task: Any, counts: Mapping[str, int], saved: Mapping[str, float]
    ) -> None:
        """Add to the counts of a model and a task, and to what their hits have saved."""
        with self._lock:
            if not (tally := self._tallies.get(subject := (model.id, model.name, task))):
                tally = {"model": model.in_brief, "task": as_name(task), "counts": {}, "saved": {}}
                self._events.append(self._tallies.setdefault(subject, tally))
            for totals, numbers in ((tally["counts"], counts), (tally["saved"], saved)):
                for name, number in numbers.items():
                    # A stranger's store may say that an answer took for ever.
                    is_finite = isinstance(number, int) or math.isfinite(number)
                    totals[name] = totals.get(name, 0) + (number if is_finite else 0)

    def count_call(self, kind: str, host: str, path: str, *, is_shown: bool) -> None:
        """Count a request that went past the cache. `kind` names its list in the report."""
        with self._lock:
            if len(self._calls) >= _MOST_PATHS and (kind, host, path) not in self._calls:
                path = "/*"
            if not (event := self._calls.get((kind, host, path))):
                event = {"list": kind, "host": host, "path": path, "calls": 0, "is_shown": False}
                self._events.append(self._calls.setdefault((kind, host, path), event))
            event["calls"] += 1
            event["is_shown"] |= is_shown

    def use(self, folder: str, uses: Iterable[bytes], instead_of: Iterable[bytes] = ()) -> None:
        """Add responses to the receipt. Each is given as its key, followed by its checksum."""
        with self._lock:
            used = self._used.setdefault(folder, set())
            used.difference_update(instead_of)
            used.update(uses)

    def add_misses(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._unanswered.update(keys)

    def add_answers(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            self._unanswered.difference_update(keys)

    def add_failure(self, key: bytes, call: FailedCall) -> None:
        """Record the failed call of a miss, which a replay can then repeat."""
        with self._lock:
            self._failures.append(call)
            if call.payload:
                self._unanswered.discard(key)

    def failures(self) -> list[FailedCall]:
        with self._lock:
            return self._failures[:]

    @property
    def unanswered(self) -> int:
        """The number of requests that a replay would miss."""
        return len(self._unanswered)

    def events(self, having: str = "") -> list[Event]:
        """Return all the events, or those that have a field."""
        with self._lock:
            found = [event for event in self._events if not having or having in event]
            return [copy.deepcopy(event) if "saved" in event else event for event in found]

    def used(self) -> Used:
        with self._lock:
            return {folder: set(uses) for folder, uses in self._used.items() if uses}
