"""One list of requests on its way through the cache."""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from evalcache.canonical import decode, hasher, store_and_load
from evalcache.engine import journal, recheck
from evalcache.engine.allocation import gc_paused
from evalcache.engine.ranks import ALONE, Ranks
from evalcache.engine.reasons import Reason, find_reasons
from evalcache.engine.report import plural
from evalcache.engine.settings import Settings
from evalcache.errors import (
    EncodingError,
    EvalcacheError,
    ReplayMissError,
    ResponseError,
    StoreError,
)
from evalcache.keys import Entry, ModelIdentity, Request, make_entries
from evalcache.store import layout, notes
from evalcache.store.shelf import Shelf, describe_request

# The runs that have found their store writable.
_writing: set[tuple[str, ...]] = set()


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the engine must know about one kind of response."""

    kind: str = ""
    failed: Callable[[Any], bool] = lambda response: response is None
    is_deterministic: Callable[[int], bool] = lambda index: False
    # The part of a response that a recheck compares.
    essence: Callable[[Any], Any] = lambda response: response


class Plan:
    """Looks requests up when made. Then: `start`, `commit` each chunk of `pending`, `results`.

    `places` name the requests' rows in their data, to explain misses. With several ranks, all of
    them must make the same calls.
    """

    def __init__(
        self,
        settings: Settings,
        model: ModelIdentity,
        requests: Iterable[Request],
        rules: Rules,
        *,
        places: Iterable[Any] | None = None,
        ranks: Ranks = ALONE,
        drawn: Counter[bytes] | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.ranks = ranks
        self.drawn = Counter(drawn)
        self.entries: list[Entry] = []
        self._rules = rules
        self._uses_store = not (settings.off or model.doubt)
        self._shelves: dict[str, Shelf] = {}
        self._computed: dict[int, Any] = {}

        def key_requests() -> bytes:
            with gc_paused():
                self.entries = make_entries(model.id, requests, self.drawn, places)
            return hasher("plan").update(b"".join([e.key for e in self.entries])).digest()

        if len(set(ranks.each(key_requests))) > 1:
            raise EvalcacheError(
                "The ranks of this run hold different requests, so their answers would be mixed "
                "up. Give every rank the same data, order and seeds."
            )
        self._payloads, self.rechecks = ranks.lead(self._look_up)
        self.misses = [index for index, payload in enumerate(self._payloads) if payload is None]

    @property
    def pending(self) -> list[int]:
        """Rechecks come first, so that a swapped model's answers are not stored."""
        return self.rechecks + self.misses

    def start(self) -> None:
        """Count the requests, and raise now whatever would stop the misses from being stored."""
        if not self.ranks.is_leader:
            journal.note(self.settings, {"follower": True})
        self.ranks.lead(self._start)

    def commit(self, indices: Sequence[int], reply: Callable[[], Sequence[Any]]) -> None:
        """Take the values that `reply` gives for one chunk, and store all but failures."""
        self._computed |= self.ranks.lead(lambda: self._settle(indices, reply()))

    def results(self, build: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """One response for each request, in order. A fresh one is as it would be read back."""
        with gc_paused():
            return [
                build(self._computed[index] if payload is None else decode(payload))
                for index, payload in enumerate(self._payloads)
            ]

    def _by_task(self, indices: Iterable[int]) -> dict[str, list[int]]:
        tasks = defaultdict(list)
        for index in indices:
            tasks[self.entries[index].task].append(index)
        return tasks

    def _look_up(self) -> tuple[list[bytes | None], list[int]]:
        found: dict[bytes, bytes] = {}
        if self._uses_store:
            self._files = files = layout.open_store(self.settings.store)
            for task, indices in self._by_task(range(len(self.entries))).items():
                shelf = self._shelves[task] = Shelf(files, self.model, task)
                with layout.in_use(files), gc_paused():
                    stored = shelf.read([self.entries[index] for index in indices])
                found.update(stored)
                if shelf.damaged and len(stored) < len(indices):
                    journal.warn(
                        self.settings,
                        f"Damage in {plural(len(shelf.damaged), 'file')}, such as "
                        f"{min(shelf.damaged)}. No damaged row is served. To clear it, run: "
                        + layout.command(files, "verify --fix"),
                    )
        payloads = [found.get(entry.key) for entry in self.entries]
        if not self.settings.recheck:
            return payloads, []
        hits = [i for i, p in enumerate(payloads) if p and self._rules.is_deterministic(i)]
        return payloads, recheck.choose(self.settings, self.model, self._rules.kind, hits)

    def _start(self) -> None:
        recheck.spend(self.settings, self.model, self._rules.kind, len(self.rechecks))
        missed, reasons = self._by_task(self.misses), self._reasons()
        for task, indices in self._by_task(range(len(self.entries))).items():
            total, misses = len(indices), missed.get(task, ())
            counts = {"requests": total, "hits": total - len(misses), "misses": len(misses)}
            explained = [(self.entries[index], reasons[index]) for index in misses if reasons]
            journal.count(self.settings, self.model, task, counts, explained)
        if self.model.doubt and not self.settings.off:
            journal.warn(
                self.settings,
                f"Not caching {self.model.name}: {self.model.doubt}. "
                "To vouch for it, name its state with: --model-version NAME",
            )
        if self.misses and self.settings.replay:
            first = self.misses[0]
            raise ReplayMissError(
                f"{len(self.misses):,} of {plural(len(self.entries), 'request')} for "
                f"{self.model.name} are not in {self.settings.store}. The first is "
                f"{describe_request(self.entries[first].request)}: {reasons[first].text}. "
                "To compute them, run without --replay."
            )
        if self.misses and self._uses_store:
            self._require_writable(self._shelves[next(iter(missed))])
            if reused := len(self.entries) - len(self.misses):
                journal.say(f"reusing {plural(reused, 'response')}, computing {len(self.misses):,}")

    def _reasons(self) -> dict[int, Reason]:
        if not self.misses or not (self.settings.journals or self.settings.replay):
            return {}
        if not self._uses_store:
            reason = "cache off" if self.settings.off else "model cannot be identified"
            return dict.fromkeys(self.misses, Reason(reason))
        try:
            with gc_paused():
                return find_reasons(
                    self._files, self.model, self._shelves, self.entries, self.misses
                )
        except (OSError, StoreError):  # Another model's files may be closed to us.
            return dict.fromkeys(self.misses, Reason("not stored, and its neighbours unreadable"))

    def _require_writable(self, shelf: Shelf) -> None:
        run = (self.settings.store, *self.settings.journals)
        if run in _writing:
            return  # If the store fails from here on, the run must still finish.
        try:
            shelf.check_writable()
        except OSError as error:
            raise StoreError(
                f"{plural(len(self.misses), 'response')} must be computed, but the store "
                f"{self.settings.store} cannot be written: {error.strerror or error}. "
                "Name another with: evalcache run --store STORE -- COMMAND"
            ) from error
        _writing.add(run)

    def _settle(self, indices: Sequence[int], values: Sequence[Any]) -> dict[int, Any]:
        if len(values) != len(indices):
            raise ResponseError(
                f"{self.model.name} returned {plural(len(values), 'response')} for "
                f"{plural(len(indices), 'request')}. They cannot be matched up, so none was "
                "stored. Make it return one for each request, in order."
            )
        settled = dict(zip(indices, values, strict=True))
        failures: set[int] = set()
        payloads: dict[int, bytes] = {}
        for index, value in settled.items():
            try:
                payloads[index], settled[index] = store_and_load(value)
            except EncodingError as error:
                # The work is paid for, so the run goes on with it.
                if self._uses_store:
                    journal.warn(self.settings, f"Some responses were not stored: {error}")
            if self._rules.failed(settled[index]):
                failures.add(index)
                payloads.pop(index, None)
        if self._payloads[indices[0]] is not None:
            self._compare({i: settled[i] for i in indices if i not in failures}, len(failures))
            return {}
        for task, members in self._by_task(indices).items():
            good = {index: payloads[index] for index in members if index in payloads}
            failed = [self.entries[index].key for index in members if index in failures]
            adopted = self._write(task, good, failed) if self._uses_store else None
            settled.update({index: decode(payload) for index, payload in (adopted or {}).items()})
            stored = 0 if adopted is None else len(good) - len(adopted)
            journal.count(
                self.settings, self.model, task, {"stored": stored, "failed": len(failed)}
            )
        return settled

    def _compare(self, fresh: dict[int, Any], failures: int) -> None:
        if failures:
            journal.warn(self.settings, "Some hits were not rechecked, as their calls failed.")
        for task, members in self._by_task(fresh).items():
            journal.count(self.settings, self.model, task, {"rechecked": len(members)})
        essence = self._rules.essence
        compared = [
            (self.entries[i].request, essence(decode(self._payloads[i] or b"")), essence(value))
            for i, value in fresh.items()
        ]
        recheck.require_agreement(self.settings, self.model, compared)

    def _write(
        self, task: str, payloads: dict[int, bytes], failed: list[bytes]
    ) -> dict[int, bytes] | None:
        """Returns the payloads that another writer stored first, or None if the store failed."""
        if failed:
            with contextlib.suppress(OSError, StoreError):
                notes.note_failures(self._files, layout.shelf_folder(self.model.id, task), failed)
        entries = {index: self.entries[index] for index in payloads}
        try:
            earlier = self._shelves[task].write(list(entries.values()), list(payloads.values()))
        except (OSError, StoreError) as error:
            reason = getattr(error, "strerror", None) or error
            journal.warn(
                self.settings,
                f"Cannot write to {self.settings.store}: {reason}. "
                "The run goes on, but responses that were not stored will be computed again.",
            )
            return None
        return {index: earlier[e.key] for index, e in entries.items() if e.key in earlier}
