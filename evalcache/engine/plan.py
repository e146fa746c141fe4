"""One list of requests on its way through the cache."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from evalcache.canonical import decode, hasher, store_and_load
from evalcache.engine import journal
from evalcache.engine.allocation import gc_paused
from evalcache.engine.ranks import ALONE, Ranks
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
from evalcache.store import layout
from evalcache.store.shelf import Shelf, describe_request


class Plan:
    """Looks requests up when made. Then: `start`, `commit` each chunk of `misses`, `results`.

    With several ranks, all of them must make the same calls.
    """

    def __init__(
        self,
        settings: Settings,
        model: ModelIdentity,
        requests: Iterable[Request],
        *,
        ranks: Ranks = ALONE,
        drawn: Counter[bytes] | None = None,
    ) -> None:
        self.settings = settings
        self.model = model
        self.ranks = ranks
        self.drawn = Counter(drawn)
        self._uses_store = not (settings.off or model.doubt)
        self._shelves: dict[str, Shelf] = {}
        self.entries: list[Entry] = []

        def key_requests() -> bytes:
            with gc_paused():
                self.entries = make_entries(model.id, requests, self.drawn)
            return hasher("plan").update(b"".join([e.key for e in self.entries])).digest()

        if len(set(ranks.each(key_requests))) > 1:
            raise EvalcacheError(
                "The ranks of this run hold different requests, so their answers would be mixed "
                "up. Give every rank the same data, order and seeds."
            )
        payloads = ranks.lead(self._look_up)
        self.misses = [index for index, payload in enumerate(payloads) if payload is None]
        self._payloads = payloads
        self._computed: dict[int, Any] = {}

    def start(self) -> None:
        """Count the requests, and raise now whatever would stop the misses from being stored."""
        if not self.ranks.is_leader:
            journal.note(self.settings, {"follower": True})
        self.ranks.lead(self._start)

    def commit(
        self,
        indices: Sequence[int],
        reply: Callable[[], Sequence[Any]],
        failed: Callable[[Any], bool],
    ) -> None:
        """Take the values that `reply` gives for these misses, and store all but failures."""
        settled = self.ranks.lead(lambda: self._settle(indices, reply(), failed))
        self._computed.update(zip(indices, settled, strict=True))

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

    def _look_up(self) -> list[bytes | None]:
        found: dict[bytes, bytes] = {}
        if self._uses_store:
            files = layout.open_store(self.settings.store)
            for task, indices in self._by_task(range(len(self.entries))).items():
                shelf = self._shelves[task] = Shelf(files, self.model, task)
                try:
                    with gc_paused():
                        stored = shelf.read([self.entries[index] for index in indices])
                except OSError as error:
                    raise layout.unusable(files, error) from error
                found.update(stored)
                if shelf.damaged and len(stored) < len(indices):
                    journal.warn(
                        self.settings,
                        f"Damage in {plural(len(shelf.damaged), 'file')}, such as "
                        f"{min(shelf.damaged)}. No damaged row is served. To clear it, run: "
                        + layout.fix_command(files),
                    )
        return [found.get(entry.key) for entry in self.entries]

    def _start(self) -> None:
        missed = self._by_task(self.misses)
        for task, indices in self._by_task(range(len(self.entries))).items():
            total, misses = len(indices), len(missed.get(task, ()))
            self._count(task, requests=total, hits=total - misses, misses=misses)
        if self.model.doubt and not self.settings.off:
            journal.warn(
                self.settings,
                f"Not caching {self.model.name}: {self.model.doubt}. "
                "To vouch for it, name its state with: --model-version NAME",
            )
        if self.misses and self.settings.replay:
            raise ReplayMissError(
                f"{len(self.misses):,} of {plural(len(self.entries), 'request')} for "
                f"{self.model.name} are not in {self.settings.store}. The first is "
                f"{describe_request(self.entries[self.misses[0]].request)}. "
                "To compute them, run without --replay."
            )
        if self.misses and self._uses_store:
            self._require_writable(self._shelves[next(iter(missed))])
            if reused := len(self.entries) - len(self.misses):
                journal.say(f"reusing {plural(reused, 'response')}, computing {len(self.misses):,}")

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
                "Name another with --store STORE, or run uncached with --off."
            ) from error
        _writing.add(run)

    def _settle(
        self, indices: Sequence[int], values: Sequence[Any], failed: Callable[[Any], bool]
    ) -> list[Any]:
        if len(values) != len(indices):
            raise ResponseError(
                f"{self.model.name} returned {plural(len(values), 'response')} for "
                f"{plural(len(indices), 'request')}. They cannot be matched up, so none was "
                "stored. Make it return one for each request, in order."
            )
        settled = dict(zip(indices, values, strict=True))
        for task, members in self._by_task(indices).items():
            failures, payloads = 0, {}
            for index in members:
                try:
                    payload, settled[index] = store_and_load(settled[index])
                except EncodingError as error:
                    # The work is paid for, so the run goes on with it.
                    if self._uses_store:
                        journal.warn(self.settings, f"Some responses were not stored: {error}")
                    continue
                if failed(settled[index]):
                    failures += 1
                else:
                    payloads[index] = payload
            adopted = self._write(task, payloads) if payloads and self._uses_store else None
            settled.update({index: decode(payload) for index, payload in (adopted or {}).items()})
            stored = 0 if adopted is None else len(payloads) - len(adopted)
            self._count(task, stored=stored, failed=failures)
        return [settled[index] for index in indices]

    def _write(self, task: str, payloads: dict[int, bytes]) -> dict[int, bytes] | None:
        """Returns the payloads that another writer stored first, or None if the store failed."""
        entries = [self.entries[index] for index in payloads]
        try:
            earlier = self._shelves[task].write(entries, list(payloads.values()))
        except (OSError, StoreError) as error:
            reason = getattr(error, "strerror", None) or error
            journal.warn(
                self.settings,
                f"Cannot write to {self.settings.store}: {reason}. "
                "The run goes on, but responses that were not stored will be computed again.",
            )
            return None
        return {
            i: earlier[e.key] for i, e in zip(payloads, entries, strict=True) if e.key in earlier
        }

    def _count(self, task: str, **counts: int) -> None:
        journal.count(self.settings, self.model, task, **counts)


_writing: set[tuple[str, ...]] = set()
