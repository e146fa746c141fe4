"""The one path between requests and stores: `lookup`, `admit` the misses, `commit` answers."""

import base64
import contextlib
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from evalcache.canonical import digest, store_and_load
from evalcache.engine import served
from evalcache.engine.borrowing import CompatibleModel, compatible_models
from evalcache.engine.reasons import Explainer
from evalcache.engine.stopping import spend
from evalcache.engine.writer import Batch, Writer
from evalcache.errors import EncodingError, ReplayMissError, StoreError
from evalcache.keys import (
    LARGEST_VALUE,
    TOO_LARGE,
    Entry,
    ModelIdentity,
    describe_request,
    entry_key,
)
from evalcache.run.receipt import uses
from evalcache.run.record import note_versions
from evalcache.run.state import Run
from evalcache.run.terminal import plural, say
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.partition import Partitions
from evalcache.store.records import said
from evalcache.store.rows import Row, about_of, make_rows

# By partition: keys, each with its request.
_Wanted = dict[str, dict[bytes, bytes]]

# How old a listing may be for a quick hit. A row that `rm` has removed can be served that long.
_HIT_SECONDS = 1
# Enough for another reader to finish. With less, calls would drive one another into threads.
_MOMENT_SECONDS = 0.005
# A server that gives no evidence leaves a model in the store for each run. Only the latest count.
_LENDERS_OFFERED = 4
_DOUBTS = {
    "harness": "its harness has changed",
    "code": "its code has changed",
    "url": "its URL has changed",
    "server": "nothing shows that its server has the same model",
    "links": "what their requests link to may have changed",
}


class Cache:
    """A run's use of its stores. It writes to the first, and reads them in order."""

    def __init__(self, run: Run, location: str) -> None:
        self.run = run
        self.location = location
        self.rechecked = Counter[tuple[str, str]]()
        self._stores = list(map(Partitions, run.stores(location)))
        self._models: set[str] = set()
        self._writable: set[str] = set()
        self._abouts: dict[str, bytes] = {}
        # By model id and task: the models to borrow from, and the run that a replay follows.
        self._lenders: dict[tuple[str, str], list[CompatibleModel]] = {}
        self._replayed: dict[tuple[str, str], list[CompatibleModel]] = {}
        self._offered: dict[str, list[Entry]] = {}
        # The lender of each key that was found under another model's.
        self.borrowed: dict[bytes, CompatibleModel] = {}
        self._explainer = Explainer(run, self._stores)

    @staticmethod
    def of(run: Run, location: str | None = None) -> "Cache":
        return run.held(Cache, location or run.store)

    @property
    def files(self) -> Files:
        """Those of the store that it writes."""
        return self._stores[0].files

    @functools.cached_property
    def writer(self) -> Writer:
        return Writer(self.run, self._stores[0])

    def is_on(self, model: ModelIdentity) -> bool:
        return not (self.run.off or model.doubt)

    def lookup(
        self, model: ModelIdentity, entries: Sequence[Entry], *, alone: bool = False
    ) -> dict[bytes, bytes]:
        """The stored payloads, by key. A request that comes `alone` may go by a recent listing."""
        tasks, found = by_task(entries if self.is_on(model) else ()), dict[bytes, bytes]()
        wanted: _Wanted = {}
        for task, members in tasks.items():
            own = {entry.key: entry.request for entry in members}
            wanted[layout.partition_folder(model.id, task)] = own
            found |= self.writer.unwritten(own)
        for store in self._stores:
            if wanted := _without(wanted, found):
                found |= self._read(store, wanted, store.files.listing_seconds * alone)
        for task, members in tasks.items():
            for lender in self._earlier_run(model, members) + self._vouched_for(model, task):
                lent = self._lent(lender, [e for e in members if e.key not in found], alone)
                found |= lent
                self.borrowed |= dict.fromkeys(lent, lender)
        return found

    def quick_hit(self, model: ModelIdentity, entry: Entry) -> dict[bytes, bytes]:
        """As `lookup`, but it waits for no writer or server. Finding nothing is no miss yet."""
        folder = layout.partition_folder(model.id, entry.task)
        for store in self._stores if self.is_on(model) else ():
            if store.files.listing_seconds or not store.lock.acquire(timeout=_MOMENT_SECONDS):
                break
            try:
                partition = store[folder]
                found = partition.glance({entry.key: entry.request}, _HIT_SECONDS)
                if found or partition.is_in_doubt:
                    return found
            except (OSError, MemoryError):  # `lookup` tries again, and says what is wrong.
                break
            finally:
                store.lock.release()
        return {}

    def admit(
        self,
        model: ModelIdentity,
        entries: Sequence[Entry],
        found: Mapping[bytes, bytes],
        *,
        computes: bool = True,
        tokens: Mapping[str, int] = {},
    ) -> None:
        """Count requests, and raise now whatever would stop their misses from being stored."""
        run, misses = self.run, [entry for entry in entries if entry.key not in found]
        if model.id not in self._models:
            self._models.add(model.id)
            note_versions(run)
        for task, members in by_task(entries).items() if run.journals else ():
            hits = [(entry.key, found[entry.key]) for entry in members if entry.key in found]
            own = [hit for hit in hits if hit[0] not in self.borrowed] if self.borrowed else hits
            counts = {
                "requests": len(members),
                "hits": len(hits),
                "misses": len(members) - len(hits),
            }
            saved = {"seconds": len(hits) * self._seconds(model, task), **tokens} if hits else {}
            run.count(model.in_brief, task, counts, uses(own), saved)
            if len(own) < len(hits):
                self._note_borrowed([e for e in members if e.key in found], found)
        if model.doubt and not run.off:
            run.warn(
                f"Not caching {model.name}: {model.doubt}. "
                "To vouch for it, name its state with: --model-version NAME"
            )
        if misses and computes and self.is_on(model):
            self._offer(model, misses)
        if misses and computes and run.replay and not run.dry_run:
            reason = self._explainer.explain_now(model, entries, misses)
            share = f"{len(misses):,} of {plural(len(entries), 'request')}"
            raise ReplayMissError(
                f"{share if entries[1:] else 'Some requests'} for {model.name} are not in "
                f"{self.location}{' or the stores of --from' * bool(run.sources)}. The first is "
                f"{describe_request(misses[0].request)}: {reason}. "
                "To compute them, run without --replay."
            )
        if misses:
            self._explainer.explain_soon(model, entries, misses)
            if computes and not run.dry_run:
                spend(run, len(misses))
                self.require_writable(model, by_task(misses))

    def require_writable(self, model: ModelIdentity, tasks: Iterable[str]) -> None:
        writes = self.is_on(model) and self.run.writes
        folders = {layout.partition_folder(model.id, task) for task in tasks if writes}
        for folder in sorted(folders - self._writable):
            try:
                layout.retried(self.files.check_writable, folder)
            except OSError as error:
                # Once the run is under way, it must outlast a failure that may pass.
                if not self._writable or isinstance(error, PermissionError):
                    raise StoreError(
                        f"There are responses to store, but {self.location} cannot be written: "
                        f"{error.strerror or error}. "
                        "Name another with: evalcache run --store STORE -- COMMAND"
                    ) from error
        self._writable |= folders

    def encode(self, model: ModelIdentity, response: Any) -> tuple[bytes | None, Any]:
        """Its payload, if it can have one, and the response as it would be read back."""
        try:
            return payload_of(response)
        except EncodingError as error:
            if self.is_on(model):  # The work is paid for, so the run goes on with it.
                self.run.warn(f"Some responses were not stored: {error}")
            return None, response

    def commit(
        self,
        model: ModelIdentity,
        answers: Mapping[bytes, bytes],
        entries: Sequence[Entry],
        *,
        wait: bool = True,
        **history: Any,
    ) -> dict[bytes, bytes]:
        """Store these entries' payloads. Returns those that another writer stored first.

        A caller that does not `wait` gets none, and its answers are stored within two seconds.
        """
        earlier: dict[bytes, bytes] = {}
        for task, members in by_task(entries).items():
            rows: list[Row] = []
            if self.is_on(model) and self.run.writes:
                folder = layout.partition_folder(model.id, task)
                if folder not in self._abouts:
                    self._abouts[folder] = about_of(model, task)
                rows = make_rows(model, ((e, answers[e.key]) for e in members), **history)
                to_check = served.to_check(self.run, model)
                batch = Batch(self.location, folder, self._abouts[folder], rows, to_check)
                earlier |= self.writer.write(batch) if wait else self.writer.write_soon(batch)
            if self.run.journals:
                stored = {row.key: row.checksum for row in rows if row.key not in earlier}
                others = (entry.key for entry in members if entry.key not in stored)
                used = b"".join(map(operator.add, stored, stored.values()))
                used += uses((key, earlier.get(key) or answers[key]) for key in others)
                self.run.count(model.in_brief, task, {}, used)
        return earlier

    def note_samples(self, model: ModelIdentity, sampled: Iterable[tuple[Entry, Any]]) -> None:
        """So that the run can tell whether its repeats are all copies."""
        with contextlib.suppress(EncodingError):
            samples = [
                (
                    digest("", [model.id, e.task, e.query])[:16],
                    e.key.hex()[:16],
                    digest("", said(response))[:16],
                )
                for e, response in (sampled if self.run.journals else ())
            ]
            if samples:
                self.run.note({"samples": samples})

    def fail(self, model: ModelIdentity, entries: Sequence[Entry]) -> None:
        for task, members in by_task(() if self.run.dry_run else entries).items():
            self.run.count(model.in_brief, task, {"failed": len(members)})
            if self.is_on(model) and self.run.writes:
                folder = layout.partition_folder(model.id, task)
                self.writer.note_failures(folder, [entry.key for entry in members])

    def has_responses(self, model: ModelIdentity, task: str) -> bool:
        folder = layout.partition_folder(model.id, task)
        return self.is_on(model) and any(
            [*(store[folder].footers for store in self._stores), self._vouched_for(model, task)]
        )

    def flush(self, *, at_end: bool) -> None:
        """Later requests see the stores afresh."""
        self._explainer.flush()
        self._lenders.clear()
        if self._stores:
            self.writer.flush(at_end=at_end)
        for store in self._stores:
            for partition in list(store.opened.values()):
                partition.listed_at = -math.inf

    def _near(self, model: ModelIdentity, task: str) -> list[CompatibleModel]:
        if (found := self._lenders.get((model.id, task))) is None:
            found = []
            with contextlib.suppress(OSError, StoreError):  # Other models may be closed to us.
                found = compatible_models(self._stores, model, task, self.run.reuse_across)
            self._lenders[model.id, task] = found
        return found

    def _vouched_for(self, model: ModelIdentity, task: str) -> list[CompatibleModel]:
        allowed = set(self.run.reuse_across)
        near = self._near(model, task) if allowed else ()
        return [lender for lender in near if allowed.issuperset(lender.across)]

    def _earlier_run(self, model: ModelIdentity, entries: list[Entry]) -> list[CompatibleModel]:
        """Return the runs whose answers a replay takes, where there is no evidence to go by.

        A pack's run has used all of its rows. In a store, the replay keeps to the latest run that
        has the most of a task's first requests, since two runs may have met two models.
        """
        place = model.id, entries[0].task
        if not (self.run.replay and served.lacks_evidence(model)):
            return []
        if place not in self._replayed:
            packs = [
                each for each in self._stores if each.files.location in self.run.replayed_packs
            ]
            stored = compatible_models(packs or self._stores, model, place[1], ("server", "links"))
            runs = [each for each in stored if each.is_earlier_run]
            held = [len(self._lent(each, entries, alone=True)) for each in runs]
            if not any(held):
                return []
            self._replayed.setdefault(place, runs if packs else [runs[held.index(max(held))]])
        return self._replayed[place]

    def _lent(
        self, lender: CompatibleModel, entries: Sequence[Entry], alone: bool
    ) -> dict[bytes, bytes]:
        """Its payloads for one task's entries. Each draw is taken from the same draw."""
        own = {entry_key(lender.id, entry.request, entry.draw): entry for entry in entries}
        found: dict[bytes, bytes] = {}
        for store in self._stores:
            if wanted := {key: entry.request for key, entry in own.items() if key not in found}:
                folder = layout.partition_folder(lender.id, entries[0].task)
                found |= self._read(store, {folder: wanted}, store.files.listing_seconds * alone)
        return {own[key].key: payload for key, payload in found.items()}

    def _note_borrowed(self, hits: Sequence[Entry], found: Mapping[bytes, bytes]) -> None:
        """They are used under the lender's keys, where a pack or a tag will find them."""
        for lender in {each.id: each for e in hits if (each := self.borrowed.get(e.key))}.values():
            lent = [entry for entry in hits if self.borrowed.get(entry.key) == lender]
            used = uses((entry_key(lender.id, e.request, e.draw), found[e.key]) for e in lent)
            where = {"model": {"id": lender.id}, "task": (task := hits[0].task)}
            where["folder"] = layout.partition_folder(lender.id, task)
            where["used"] = base64.b64encode(used).decode()
            borrowed = {"id": lender.id, "name": lender.name, "across": lender.across}
            self.run.note(where | {"borrowed": borrowed | {"hits": len(lent)}})

    def _offer(self, model: ModelIdentity, misses: Sequence[Entry]) -> None:
        """Say so, once, if the run is about to pay for what --reuse-across would give."""
        tasks = by_task(misses)
        for task, members in tasks.items():
            near = (each for each in self._near(model, task) if not each.is_contradicted)
            for lender in itertools.islice(near, _LENDERS_OFFERED):
                if model.id not in self._offered and self._lent(lender, members, alone=True):
                    if self._offered.setdefault(model.id, members) is not members:
                        return  # Another thread has said it.
                    count = sum(self._row_count(lender, each) for each in tasks)
                    doubts = ", and ".join(_DOUBTS[kind] for kind in lender.across)
                    flags = " ".join(f"--reuse-across {kind}" for kind in lender.across)
                    say(
                        f"The store has {plural(count, 'answer')} for {model.name}, but {doubts}. "
                        f"To reuse them, add: {flags}"
                    )

    def _row_count(self, lender: CompatibleModel, task: str) -> int:
        folder = layout.partition_folder(lender.id, task)
        counts = []
        for store in self._stores:
            with store.lock:
                store[folder].refresh(max_age=math.inf)
                counts.append(sum(each.rows for each in store[folder].footers.values() if each))
        return max(counts)

    def _seconds(self, model: ModelIdentity, task: str) -> float:
        folder = layout.partition_folder(model.id, task)
        for store in self._stores:
            if seconds := store[folder].seconds_for_a_row:
                return seconds
        return 0

    def _read(self, store: Partitions, wanted: _Wanted, max_age: float) -> dict[bytes, bytes]:
        def read(folder: str) -> dict[bytes, bytes]:
            partition = store[folder]
            own = partition.read(wanted[folder], max_age, listed.get(folder))
            if partition.damaged and len(own) < len(wanted[folder]):
                self.run.warn(
                    f"Damage in {plural(len(partition.damaged), 'file')}, such as "
                    f"{partition.path(min(partition.damaged))}. No damaged row is served. "
                    f"To clear it, run: {layout.command(store.files, 'verify --fix')}"
                )
            return own

        with store.lock, layout.in_use(store.files):
            listed = layout.retried(store.files.versions_at_once, wanted)
            return functools.reduce(operator.ior, store.files.each(read, wanted))


def _without(wanted: _Wanted, found: Mapping[bytes, bytes]) -> _Wanted:
    if not found:
        return wanted
    left = ((f, {k: v for k, v in own.items() if k not in found}) for f, own in wanted.items())
    return {folder: own for folder, own in left if own}


def payload_of(response: Any) -> tuple[bytes, Any]:
    payload, loaded = store_and_load(response)
    if len(payload) > LARGEST_VALUE:
        raise EncodingError(f"A response {TOO_LARGE}. Keep its large parts in files.")
    return payload, loaded


def by_task(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    tasks = defaultdict(list)
    for entry in entries:
        tasks[entry.task].append(entry)
    return tasks
