"""A run's view of its stores: it reads them in order, and writes to the first."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from evalcache.errors import StoreError
from evalcache.hooks.stderr import say
from evalcache.identity.served import lacks_evidence
from evalcache.keys import (
    Entry,
    ModelIdentity,
    by_task,
    entry_key,
    has_placeholder,
    with_credential_values,
)
from evalcache.owner.borrowing import CompatibleModel, compatible_models
from evalcache.owner.reasons import Explainer
from evalcache.owner.writer import Writer
from evalcache.store import layout
from evalcache.store.files import Versions
from evalcache.store.partition import Partitions
from evalcache.terminal import plural

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

# By partition, the entry that wants each stored key.
_Wanted = dict[str, dict[bytes, Entry]]

# A row that is dated further ahead than this is from a wrong clock, and not from a job beside ours.
_CLOCK_SKEW_SECONDS = 3600
# A server that gives no evidence leaves a model in the store for each run. Only the latest count.
_LENDERS_TRIED = 4
_WHAT_CHANGED = {
    "harness": "its harness has changed",
    "code": "its code has changed",
    "url": "its URL has changed",
    "server": "nothing shows that its server has the same model",
    "links": "what their requests link to may have changed",
}


class Hit(Struct, gc=False):
    """A stored answer, and the other model that it is borrowed from, if any."""

    # The key that it is stored under, which is not the one asked for if it is borrowed or moved.
    key: bytes
    payload: bytes
    lender: CompatibleModel | None = None


class Cache:
    """The stores of one run, with its writer and the explainer of its misses."""

    def __init__(self, state: "RunState", location: str) -> None:
        self.location = location
        self._state, self._run = state, state.run
        self._stores = list(map(Partitions, state.stores(location)))
        self.explainer = Explainer(state, self._stores)
        self._writer = Writer(state, self._stores[0]) if self._stores else None
        self._writable: set[str] = set()
        # By model id and task: all compatible models, allowed or not, and the runs to replay.
        self._compatible: dict[tuple[str, str], list[CompatibleModel]] = {}
        self._replayed: dict[tuple[str, str], list[CompatibleModel]] = {}
        self._offered: dict[str, list[Entry]] = {}

    @property
    def writer(self) -> Writer:
        assert self._writer, "A run with --off has no store."
        return self._writer

    def is_on(self, model: ModelIdentity) -> bool:
        return not (self._run.off or model.why_uncached)

    def is_written(self, model: ModelIdentity) -> bool:
        return self.is_on(model) and self._run.writes

    def read(self, model: ModelIdentity, entries: Sequence[Entry]) -> dict[bytes, Hit]:
        """Return the answers that these entries may have, by their keys."""
        if not self.is_on(model):
            return {}
        if self._state.is_detached:
            entries = [entry for entry in entries if not entry.is_own_sample]
        # We read these before `moved`, or an answer that is moved in between would miss.
        pending = self.writer.unwritten(entry.key for entry in entries)
        hits = {key: Hit(key, payload) for key, payload in pending.items()}
        tasks, moved = by_task(entries), self._state.draws.moved
        wanted: _Wanted = {}
        for task, members in tasks.items():
            wanted[layout.partition_folder(model.id, task)] = {
                entry_key(model.id, e.request, moved[e.key]) if e.key in moved else e.key: e
                for e in members
            }
        hits |= self._read_stores(wanted, skipped=hits)
        for task, members in tasks.items():
            for lender in self._earlier_run(model, members) + self._vouched_for(model, task):
                hits |= self._lent(lender, [entry for entry in members if entry.key not in hits])
        return self._without_unrestorable(hits)

    def _without_unrestorable(self, hits: dict[bytes, Hit]) -> dict[bytes, Hit]:
        """Drop the replies that repeat a credential which this run lacks, but not a pack's."""
        masked = [
            key for key, hit in hits.items() if has_placeholder(with_credential_values(hit.payload))
        ]
        problem = "Some stored replies repeat a credential that this run does not hold, so they"
        if masked and self._run.replayed_packs:
            self._state.warn(f"{problem} have a placeholder where the packed run had its value.")
        elif masked:
            self._state.warn(
                f"{problem} miss. Set it again, or store new ones with --model-version."
            )
            return {key: hit for key, hit in hits.items() if key not in masked}
        return hits

    def require_writable(self, model: ModelIdentity, tasks: Iterable[str]) -> None:
        """Raise before anything is paid for if the answers could not be stored."""
        if not self.is_written(model):
            return
        folders = {layout.partition_folder(model.id, task) for task in tasks}
        for folder in sorted(folders - self._writable):
            try:
                layout.retried(self._stores[0].files.check_writable, folder)
            except OSError as error:
                # Once the run is under way, it must outlast a failure that may pass.
                if not self._writable or isinstance(error, PermissionError):
                    raise StoreError(
                        f"There are responses to store, but {self.location} cannot be written: "
                        f"{error.strerror or error}. "
                        "Name another with: evalcache run --store STORE -- COMMAND"
                    ) from error
        self._writable |= folders

    def has_responses(self, model: ModelIdentity, task: str) -> bool:
        """Return whether any answer of this model to this task is stored, or may be borrowed."""
        folder = layout.partition_folder(model.id, task)
        return self.is_on(model) and any(
            [*(store[folder].footers for store in self._stores), self._vouched_for(model, task)]
        )

    def seconds_for_a_row(self, model: ModelIdentity, task: str) -> float:
        folder = layout.partition_folder(model.id, task)
        return next(filter(None, (store[folder].seconds_for_a_row for store in self._stores)), 0)

    def tokens_for_a_row(self, model: ModelIdentity, task: str) -> Mapping[str, float]:
        folder = layout.partition_folder(model.id, task)
        return next(filter(None, (store[folder].tokens_for_a_row for store in self._stores)), {})

    def flush(self, *, is_last: bool) -> None:
        """Store and explain all that is pending. Later requests see the stores afresh."""
        if self._writer:
            self._writer.flush(is_last=is_last)
        for store in self._stores:
            store.without_rows.clear()
        self.explainer.flush()
        self._compatible.clear()
        for store in self._stores:
            for partition in list(store.opened.values()):
                partition.listed_at = -math.inf

    def offer_reuse(self, model: ModelIdentity, misses: Sequence[Entry]) -> None:
        """Say so, once, if the run is about to pay for what --reuse-across would give."""
        tasks = by_task(misses)
        for task, members in tasks.items():
            near = (each for each in self._compatible_with(model, task) if not each.is_contradicted)
            for lender in itertools.islice(near, _LENDERS_TRIED):
                if model.id not in self._offered and self._lent(lender, members):
                    if self._offered.setdefault(model.id, members) is not members:
                        return  # Another thread has said it.
                    count = sum(self._row_count(lender, each) for each in tasks)
                    changes = ", and ".join(_WHAT_CHANGED[kind] for kind in lender.across)
                    flags = " ".join(f"--reuse-across {kind}" for kind in lender.across)
                    say(
                        f"The store has {plural(count, 'answer')} for {model.name}, but {changes}. "
                        f"To reuse them, add: {flags}"
                    )

    def _compatible_with(self, model: ModelIdentity, task: str) -> list[CompatibleModel]:
        if (found := self._compatible.get((model.id, task))) is None:
            found = []
            with contextlib.suppress(OSError, StoreError):  # Other models may be closed to us.
                found = compatible_models(self._stores, model, task, self._run.reuse_across)
            self._compatible[model.id, task] = found
        return found

    def _vouched_for(self, model: ModelIdentity, task: str) -> list[CompatibleModel]:
        allowed = set(self._run.reuse_across)
        near = self._compatible_with(model, task) if allowed else ()
        return [lender for lender in near if allowed.issuperset(lender.across)]

    def _earlier_run(self, model: ModelIdentity, entries: list[Entry]) -> list[CompatibleModel]:
        """Return the runs whose answers a replay takes, where there is no evidence to go by.

        It takes those of every run in a pack. From a store, it takes only the run with the most
        hits in the task's first lookup, since two runs may have met two models.
        """
        place = model.id, entries[0].task
        if not (self._run.replay and lacks_evidence(model)):
            return []
        if place not in self._replayed:
            packs = [
                each for each in self._stores if each.files.location in self._run.replayed_packs
            ]
            stored = compatible_models(packs or self._stores, model, place[1], ("server", "links"))
            runs = [each for each in stored if each.is_earlier_run]
            held = [len(self._lent(each, entries)) for each in runs]
            if not any(held):
                return []
            self._replayed.setdefault(place, runs if packs else [runs[held.index(max(held))]])
        return self._replayed[place]

    def _lent(self, lender: CompatibleModel, entries: Sequence[Entry]) -> dict[bytes, Hit]:
        """Return a lender's answers to one task's entries. Draw n gets the lender's draw n."""
        if not entries:
            return {}
        folder = layout.partition_folder(lender.id, entries[0].task)
        wanted = {entry_key(lender.id, entry.request, entry.draw): entry for entry in entries}
        found = self._read_stores({folder: wanted}, skipped={})
        return {key: Hit(hit.key, hit.payload, lender) for key, hit in found.items()}

    def _row_count(self, lender: CompatibleModel, task: str) -> int:
        folder = layout.partition_folder(lender.id, task)
        counts = []
        for store in self._stores:
            with store.lock:
                store[folder].refresh(max_age=math.inf)
                counts.append(sum(each.rows for each in store[folder].footers.values() if each))
        return max(counts)

    def _read_stores(self, wanted: _Wanted, skipped: dict[bytes, Hit]) -> dict[bytes, Hit]:
        hits: dict[bytes, Hit] = {}
        for store in self._stores:
            if found := hits | skipped:
                wanted = {
                    folder: {key: entry for key, entry in own.items() if entry.key not in found}
                    for folder, own in wanted.items()
                }
            if wanted := {folder: own for folder, own in wanted.items() if own}:
                with store.lock, layout.in_use(store.files):
                    listed = layout.retried(store.files.versions_at_once, wanted)
                    read = functools.partial(self._read_partition, store, wanted, listed)
                    for part in store.files.each(read, wanted):
                        hits |= part
        return hits

    def _read_partition(
        self, store: Partitions, wanted: _Wanted, listed: Mapping[str, Versions], folder: str
    ) -> dict[bytes, Hit]:
        partition, entries = store[folder], wanted[folder]
        # A request that comes on its own may go by a recent listing, where a new one is slow.
        max_age = store.files.listing_seconds if next(iter(entries.values())).is_lone else 0
        requests = {key: entry.request for key, entry in entries.items()}
        payloads = partition.read(requests, max_age, listed.get(folder))
        if partition.damaged and len(payloads) < len(entries):
            self._state.warn(
                f"Damage in {plural(len(partition.damaged), 'file')}, such as "
                f"{partition.path(min(partition.damaged))}. No damaged row is served. "
                f"To clear it, run: {layout.command(store.files, 'verify --fix')}"
            )
        answered = self._state.draws.answered
        samples = [
            k for k in payloads if entries[k].is_own_sample and entries[k].key not in answered
        ]
        if samples and not self._run.replay:
            # Jobs that run side by side must stay independent, so none takes another's new samples.
            for key, stored in partition.stored_since(samples, self._state.shared.began).items():
                if stored < time.time() + _CLOCK_SKEW_SECONDS:
                    del payloads[key]
        return {entries[key].key: Hit(key, payload) for key, payload in payloads.items()}
