"""One list of requests on its way through the cache."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from evalcache.canonical import decode, hasher
from evalcache.engine import journal, recheck
from evalcache.engine.access import Access
from evalcache.engine.allocation import gc_paused
from evalcache.engine.ranks import ALONE, Ranks
from evalcache.engine.report import plural
from evalcache.engine.settings import Settings
from evalcache.errors import EvalcacheError, ResponseError
from evalcache.keys import Entry, ModelIdentity, Request, SortedRequest, make_entries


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
        requests: Iterable[Request | SortedRequest],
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
        self._access = Access(settings, model)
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
        with gc_paused():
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
        for task, indices in self._by_task(range(len(self.entries))).items():
            with gc_paused():
                found |= self._access.read(task, [self.entries[index] for index in indices])
        payloads = [found.get(entry.key) for entry in self.entries]
        if not self.settings.recheck:
            return payloads, []
        hits = [i for i, p in enumerate(payloads) if p and self._rules.is_deterministic(i)]
        return payloads, recheck.choose(self.settings, self.model, self._rules.kind, hits)

    def _start(self) -> None:
        recheck.spend(self.settings, self.model, self._rules.kind, len(self.rechecks))
        missed, reasons = (
            self._by_task(self.misses),
            self._access.reasons(self.entries, self.misses),
        )
        for task, indices in self._by_task(range(len(self.entries))).items():
            total, misses = len(indices), missed.get(task, ())
            counts = {"requests": total, "hits": total - len(misses), "misses": len(misses)}
            explained = [(self.entries[index], reasons[index]) for index in misses if reasons]
            journal.count(self.settings, self.model, task, counts, explained)
        self._access.warn_of_doubt()
        if self.misses and self.settings.replay:
            how_many = f"{len(self.misses):,} of {plural(len(self.entries), 'request')}"
            first = self.misses[0]
            raise self._access.replay_miss(how_many, self.entries[first], reasons[first])
        if self.misses:
            self._access.require_writable(next(iter(missed)), plural(len(self.misses), "response"))
            if reused := len(self.entries) - len(self.misses):
                journal.say(f"reusing {plural(reused, 'response')}, computing {len(self.misses):,}")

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
            payload, settled[index] = self._access.encode(value)
            if self._rules.failed(settled[index]):
                failures.add(index)
            elif payload:
                payloads[index] = payload
        if self._payloads[indices[0]] is not None:
            self._compare({i: settled[i] for i in indices if i not in failures}, len(failures))
            return {}
        for task, members in self._by_task(indices).items():
            good = [index for index in members if index in payloads]
            entries = [self.entries[index] for index in good]
            failed = [self.entries[index].key for index in members if index in failures]
            if earlier := self._access.write(task, entries, [payloads[i] for i in good], failed):
                adopted = (index for index in good if self.entries[index].key in earlier)
                settled |= {i: decode(earlier[self.entries[i].key]) for i in adopted}
        return settled

    def _compare(self, fresh: dict[int, Any], failures: int) -> None:
        essence = self._rules.essence
        compared = [
            (self.entries[i], essence(decode(self._payloads[i] or b"")), essence(value))
            for i, value in fresh.items()
        ]
        recheck.conclude(self.settings, self.model, compared, failures=bool(failures))
