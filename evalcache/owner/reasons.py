"""Finds, for each miss, the nearest thing in the store, and so the reason for the miss."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from evalcache.canonical import as_name, decode, encode_key, jsonable
from evalcache.errors import StoreError
from evalcache.identity.readable import fit_to_store, readable_options
from evalcache.keys import Entry, ModelIdentity, entry_key, first_key
from evalcache.owner import excerpts, volatile
from evalcache.owner.differences import Difference, between, reason_for, request_fields
from evalcache.owner.questions import Questions
from evalcache.owner.report import EXAMPLES_FOR_REASON
from evalcache.store import histories, layout, neighbours
from evalcache.store.neighbours import Neighbour
from evalcache.store.partition import Partitions
from evalcache.store.rows import key_prefixes

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

NEW_QUESTION = "new question"
_MODELS_TRIED = 5
# A model of another name that differs in more fields is simply another model.
_MOST_DIFFERENCES = 3
_CANDIDATES_COMPARED = 16
# How many stored rows are searched, beyond one for each miss, and how many bytes of them.
_MORE_ROWS, _MORE_BYTES = 20_000, 8 << 20
_REASONS_WITH_EXAMPLES = 10
# Misses wait for the run's end, which shows what it still asks, unless they hold this much.
_MOST_WAITING_BYTES = 16 << 20


class Reason(NamedTuple):
    """Why a request missed."""

    text: str
    differences: Sequence[Difference] = ()
    nearest_key: bytes | None = None
    # The name of the other model that has it stored.
    nearest_model: str | None = None
    # The options that would make it hit next time, if it differs only by a time or the like.
    ignore_options: Sequence[str] = ()


@dataclasses.dataclass(eq=False, slots=True)
class _Miss:
    entry: Entry
    # When the request missed. A row that was stored after this cannot explain the miss.
    time: float
    reason: Reason
    # Whether the reason is only the default, which anything near in the store replaces.
    is_guess: bool = False

    def consider(self, reason: Reason) -> None:
        """Take this reason if it rests on a nearer row than the present one."""
        distance, present = (
            (not each.ignore_options, len(each.differences)) for each in (reason, self.reason)
        )
        if (
            self.is_guess
            or not reason.differences
            or (self.reason.differences and distance < present)
        ):
            self.reason, self.is_guess = reason, False


class Explainer:
    """Finds the reasons for a run's misses, and notes them in its ledger."""

    def __init__(self, state: "RunState", stores: Sequence[Partitions]) -> None:
        self._state, self._stores = state, stores
        self._waiting: dict[str, tuple[ModelIdentity, list[_Miss]]] = {}
        self._waiting_bytes = 0
        # By model id, the clue of each query that the run has asked. No miss is an edit of those.
        self._asked: dict[str, set[bytes]] = defaultdict(set)
        self._began = time.time()
        self._lock = threading.Lock()

    def note_asked(self, model: ModelIdentity, entries: Sequence[Entry]) -> None:
        """Note requests that the run asks, whether they hit or miss."""
        if self._state.is_reported or self._state.run.replay:
            with self._lock:
                self._asked[model.id].update(entry.clues[:4] for entry in entries)

    def explain_soon(self, model: ModelIdentity, missed: Sequence[Entry]) -> None:
        """Keep misses until `flush`, when one search of the store serves them all."""
        if not self._state.is_reported:
            return
        misses = self._with_first_reasons(model, missed)
        with self._lock:
            self._waiting.setdefault(model.id, (model, []))[1].extend(misses)
            self._waiting_bytes += sum(len(entry.request) for entry in missed)
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self.flush()

    def explain_now(self, model: ModelIdentity, missed: Sequence[Entry]) -> str:
        """Explain these at once, and return the first one's reason."""
        self._explain(model, misses := self._with_first_reasons(model, missed))
        return misses[0].reason.text

    def flush(self) -> None:
        """Explain the misses that wait."""
        with self._lock:
            waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        for model, misses in waiting.values():
            self._explain(model, misses)

    def _with_first_reasons(self, model: ModelIdentity, entries: Sequence[Entry]) -> list[_Miss]:
        """Give each miss the reason that its partition shows now, with no search."""
        now = time.time()
        if self._state.run.off or model.why_uncached:
            reason = Reason("cache off" if self._state.run.off else "model cannot be identified")
            return [_Miss(entry, now, reason) for entry in entries]
        misses, store, troubles = [], self._stores[0], {}
        with store.lock:
            for task in {entry.task for entry in entries}:
                partition = store[layout.partition_folder(model.id, task)]
                unreadable = any(not partition.footers[name] for name in partition.damaged)
                guess = Reason("damaged, or a new question" if unreadable else NEW_QUESTION)
                troubles[task] = partition.lost, partition.failed, guess
            for entry, prefix in zip(entries, key_prefixes(e.key for e in entries), strict=True):
                lost, failed, guess = troubles[entry.task]
                if prefix in lost or prefix in failed:
                    text = "damaged" if prefix in lost else "failed last time"
                    misses.append(_Miss(entry, now, Reason(text)))
                else:
                    misses.append(_Miss(entry, now, guess, is_guess=True))
        return misses

    def _explain(self, model: ModelIdentity, misses: list[_Miss]) -> None:
        if guessed := [miss for miss in misses if miss.is_guess]:
            for store in self._stores:
                self._search(store, model, guessed)
        tasks: dict[str, dict[str, list[_Miss]]] = defaultdict(lambda: defaultdict(list))
        for miss in misses:
            tasks[miss.entry.task][miss.reason.text].append(miss)
        for task, by_reason in tasks.items():
            reasons = Counter({text: len(members) for text, members in by_reason.items()})
            examples: list[Any] = []
            for text, _ in reasons.most_common(_REASONS_WITH_EXAMPLES):
                helpful_first = sorted(by_reason[text], key=lambda m: not m.reason.ignore_options)
                examples += map(_example, helpful_first[:EXAMPLES_FOR_REASON])
            where = {"model": model.in_brief, "task": as_name(task), "counts": {}}
            self._state.note(where | {"reasons": reasons, "examples": examples})

    def _search(self, store: Partitions, model: ModelIdentity, misses: list[_Miss]) -> None:
        # Another model's files may be closed to us.
        with contextlib.suppress(OSError, StoreError, MemoryError), store.lock:
            for miss, reason in _more_draws(store, model, misses):
                miss.consider(reason)
            unexplained = [miss for miss in misses if miss.is_guess or miss.reason.differences]
            for miss, reason in self._changed_requests(store, model, unexplained):
                miss.consider(reason)
            for miss, reason in _changed_model(store, model, unexplained):
                miss.consider(reason)

    def _changed_requests(
        self, store: Partitions, model: ModelIdentity, misses: Sequence[_Miss]
    ) -> Iterator[tuple[_Miss, Reason]]:
        """Compare with this model's rows that have the same query, or stood in the same place."""
        if not misses:
            return
        # Each turn of an agent is much like the last, which is no reason for it to miss. So the
        # run's own rows count for a lone request only if they have both its query and its place.
        before = max(self._began if miss.entry.is_lone else miss.time for miss in misses)
        most_bytes = _MORE_BYTES + 2 * sum(len(miss.entry.request) for miss in misses)
        clues = {miss.entry.clues for miss in misses}
        found = neighbours.rows_with_clues(store, model.id, clues, before, most_bytes)
        rows = list(itertools.islice(found, len(misses) + _MORE_ROWS))
        rows = [row for row in rows if row.time < before or row.clues in clues]
        if not rows:
            return
        # These are filed under their query's clue, and under both their clues.
        by_clue: dict[bytes, list[Neighbour]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: -row.time):
            by_clue[row.clues].append(row)
            by_clue[row.clues[:4]].append(row)
        still_asked = self._asked[model.id]
        dropped = [row for row in rows if row.clues[:4] not in still_asked]
        # Requests with no place in a data set all share one, so the run's own rows would be near.
        if not all(miss.entry.has_place for miss in misses):
            dropped = [row for row in dropped if row.time < self._began]
        missed_keys = {miss.entry.key for miss in misses}
        questions = Questions(
            lambda: [(decode(row.request)["query"], row.clues[4:], row) for row in dropped],
            lambda: [decode(row.request)["query"] for row in rows if row.key not in missed_keys],
        )
        for miss in misses:
            own = miss.entry.clues
            near = (by_clue[own] + by_clue[own[:4]])[:_CANDIDATES_COMPARED]
            if dropped:
                near += questions.like(miss.entry.query, own[4:])
            for row in {row.key: row for row in near if row.time < miss.time}.values():
                if row.key != miss.entry.key and (reason := _reason_beside(miss.entry, row)):
                    yield miss, reason


def _more_draws(
    store: Partitions, model: ModelIdentity, misses: Sequence[_Miss]
) -> Iterator[tuple[_Miss, Reason]]:
    """Find the misses whose request is stored under its first draw."""
    later = [miss for miss in misses if miss.entry.draw]
    keys = [first_key(model.id, miss.entry) for miss in later]
    tasks, prefixes = {miss.entry.task for miss in later}, key_prefixes(keys)
    stored = neighbours.keys_stored(store, model.id, tasks, set(prefixes))
    for miss, key, prefix in zip(later, keys, prefixes, strict=True):
        if stored.get(prefix, miss.time) < miss.time:
            yield miss, Reason("more draws", (), key)


def _reason_beside(entry: Entry, row: Neighbour) -> Reason | None:
    stored = decode(row.request)
    asked = histories.shortened_like(decode(entry.request), stored)
    shown = [each | {"params": readable_options(each["params"])} for each in (stored, asked)]
    differences = between(*map(request_fields, shown))
    if not differences:
        return Reason("more draws", (), row.key)
    # Another task may well ask the same query in its own way.
    fields = {difference.field for difference in differences} - {"fewshot_samples"}
    if "task" in fields and len(fields) > 1:
        return None
    options = (
        volatile.options_to_ignore(differences, request_fields(asked)) if entry.is_lone else ()
    )
    return Reason(reason_for(differences), differences, row.key, None, options)


def _changed_model(
    store: Partitions, model: ModelIdentity, misses: Sequence[_Miss]
) -> Iterator[tuple[_Miss, Reason]]:
    """Look for the very same requests under the models that are most like this one."""
    if not misses:
        return
    fields = decode(encode_key(fit_to_store(model.keyed), "model"))
    tasks = {miss.entry.task for miss in misses}
    others = [
        (other, between(other.fields, fields))
        for other in neighbours.likely_other_models(store, model.id, model.name, tasks)
    ]
    others.sort(key=lambda pair: (model.name not in pair[0].names, len(pair[1]), -pair[0].newest))
    for other, differences in others[:_MODELS_TRIED]:
        keys = [entry_key(other.id, miss.entry.request, miss.entry.draw) for miss in misses]
        prefixes = key_prefixes(keys)
        stored = neighbours.keys_stored(store, other.id, tasks, set(prefixes))
        is_near = model.name in other.names or len(differences) <= _MOST_DIFFERENCES
        text = (is_near and reason_for(differences)) or "new model"
        left = []
        for miss, key, prefix in zip(misses, keys, prefixes, strict=True):
            if stored.get(prefix, miss.time) < miss.time:
                yield miss, Reason(text, differences, key, next(reversed(other.names), None))
            else:
                left.append(miss)
        misses = left


def _example(miss: _Miss) -> Any:
    """Return what the run's record keeps of a miss. It has excerpts in place of long values."""
    entry, reason = miss.entry, miss.reason
    differences = []
    for field, stored, asked in reason.differences:
        stored, asked = excerpts.of_change(jsonable(stored), jsonable(asked))
        differences.append({"field": field, "stored": stored, "asked": asked})
    return {
        "reason": reason.text,
        "key": entry.key.hex(),
        "split": jsonable(as_name(entry.split)),
        "query": excerpts.of_value(jsonable(entry.query)),
        "nearest_key": reason.nearest_key and reason.nearest_key.hex(),
        "nearest_model": reason.nearest_model,
        "differences": differences,
        "ignore_options": list(reason.ignore_options),
    }
