"""Finds, for each miss, the nearest thing in the store, and so the reason for the miss."""

import contextlib
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from evalcache.canonical import as_name, decode, encode_key, jsonable
from evalcache.errors import StoreError
from evalcache.identity.secrets import fit_to_store
from evalcache.keys import Entry, ModelIdentity, entry_key
from evalcache.owner.differences import Difference, between, reason_for, request_fields
from evalcache.owner.questions import Questions
from evalcache.owner.report import EXAMPLES_FOR_REASON
from evalcache.store import layout, neighbours
from evalcache.store.partition import Partitions
from evalcache.store.rows import key_prefixes

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

NEW_QUESTION = "new question"
_MODELS_TRIED = 5
# A model of another name that differs in more fields is simply another model.
_NEAR_MODEL = 3
_CANDIDATES_COMPARED = 16
# How many stored rows are searched, beyond one for each miss.
_MORE_ROWS = 20_000
_REASONS_WITH_EXAMPLES = 10
# Reasons are put off while finding them takes more than this share of the run.
_SHARE_OF_RUN = 0.02


class Reason(NamedTuple):
    text: str
    differences: Sequence[Difference] = ()
    nearest_key: bytes | None = None
    # The name of the other model that has it stored.
    nearest_model: str | None = None


class _Miss(Struct, eq=False, gc=False):
    entry: Entry
    # What is stored later explains nothing.
    time: float
    reason: Reason
    is_settled: bool = True

    def consider(self, reason: Reason) -> None:
        if not self.is_settled or len(reason.differences) < len(self.reason.differences):
            self.reason, self.is_settled = reason, True


class Explainer:
    """Notes the reasons in the run's ledger."""

    def __init__(self, state: "RunState", stores: Sequence[Partitions]) -> None:
        self._state, self._stores = state, stores
        # By model id: the model, its misses, and all that was asked along with them.
        self._waiting: dict[str, tuple[ModelIdentity, list[_Miss], list[Entry]]] = {}
        self._not_before, self._began = 0.0, time.time()
        self._lock = threading.Lock()

    def explain_soon(
        self, model: ModelIdentity, asked: Sequence[Entry], missed: Sequence[Entry]
    ) -> None:
        if self._state.is_reported:
            misses = self._at_first_sight(model, missed)
            with self._lock:
                waiting = self._waiting.setdefault(model.id, (model, [], []))
                waiting[1].extend(misses)
                waiting[2].extend(asked)
            if time.monotonic() >= self._not_before:
                self.flush()

    def explain_now(
        self, model: ModelIdentity, asked: Sequence[Entry], missed: Sequence[Entry]
    ) -> str:
        """Returns the first one's reason."""
        self._explain(model, misses := self._at_first_sight(model, missed), asked)
        return misses[0].reason.text

    def flush(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        start = time.monotonic()
        for each in waiting.values():
            self._explain(*each)
        self._not_before = start + (time.monotonic() - start) / _SHARE_OF_RUN

    def _at_first_sight(self, model: ModelIdentity, entries: Sequence[Entry]) -> list[_Miss]:
        now = time.time()
        if self._state.run.off or model.doubt:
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
                    misses.append(_Miss(entry, now, guess, is_settled=False))
        return misses

    def _explain(self, model: ModelIdentity, misses: list[_Miss], asked: Sequence[Entry]) -> None:
        unsettled = [miss for miss in misses if not miss.is_settled]
        for store in self._stores if unsettled else ():
            # Another model's files may be closed to us.
            with contextlib.suppress(OSError, StoreError, MemoryError), store.lock:
                for miss, reason in _changed_requests(store, model, unsettled, asked, self._began):
                    miss.consider(reason)
                for miss, reason in _changed_model(store, model, unsettled):
                    miss.consider(reason)
        tasks: dict[str, dict[str, list[_Miss]]] = defaultdict(lambda: defaultdict(list))
        for miss in misses:
            tasks[miss.entry.task][miss.reason.text].append(miss)
        for task, by_reason in tasks.items():
            reasons = Counter({text: len(members) for text, members in by_reason.items()})
            examples = [
                _example(miss.entry, miss.reason)
                for text, _ in reasons.most_common(_REASONS_WITH_EXAMPLES)
                for miss in by_reason[text][:EXAMPLES_FOR_REASON]
            ]
            where = {"model": model.in_brief, "task": as_name(task), "counts": {}}
            self._state.note(where | {"reasons": reasons, "examples": examples})


def _example(entry: Entry, reason: Reason) -> Any:
    return jsonable(
        {
            "reason": reason.text,
            "key": entry.key.hex(),
            "split": as_name(entry.split),
            "query": entry.query,
            "nearest_key": reason.nearest_key and reason.nearest_key.hex(),
            "nearest_model": reason.nearest_model,
            "differences": [difference._asdict() for difference in reason.differences],
        }
    )


def _changed_requests(
    store: Partitions,
    model: ModelIdentity,
    misses: Sequence[_Miss],
    entries: Sequence[Entry],
    began: float,
) -> Iterator[tuple[_Miss, Reason]]:
    """Compare with this model's rows that have the same query, or stood in the same place."""
    if not neighbours.has_rows(store, model.id):
        return
    clues = [miss.entry.clues for miss in misses]
    missed_keys = {miss.entry.key for miss in misses}
    # Requests that come on their own all share a place, so the run's own rows would all be near.
    before = max(miss.time if miss.entry.has_place else began for miss in misses)
    found = neighbours.rows_with_clues(store, model.id, clues, before)
    rows = [
        row
        for row in itertools.islice(found, len(misses) + _MORE_ROWS)
        if row.key not in missed_keys
    ]
    still_asked = {entry.clues[:4] for entry in entries} if rows else set()
    by_query, twins, dropped = defaultdict(list), {}, []
    for row in sorted(rows, key=lambda row: -row.time):
        twins[row.request] = row
        by_query[row.clues[:4]].append(row)
        if row.clues[:4] not in still_asked and row.time < before:
            dropped.append(row)
    questions = Questions(
        lambda: [(decode(row.request)["query"], row.clues[4:], row) for row in dropped],
        lambda: [decode(row.request)["query"] for row in rows],
    )
    for miss, own in zip(misses, clues, strict=True) if rows else ():
        if (twin := twins.get(miss.entry.request)) and twin.time < miss.time:
            yield miss, Reason("more draws", (), twin.key)
            continue
        near = by_query[own[:4]][:_CANDIDATES_COMPARED]
        near += questions.like(miss.entry.query, own[4:]) if dropped else []
        asked = request_fields(decode(miss.entry.request)) if near else {}
        for row in (row for row in near if row.time < miss.time):
            differences = between(request_fields(decode(row.request)), asked)
            # Another task may well ask the same query in its own way.
            fields = {difference.field for difference in differences} - {"fewshot_samples"}
            if "task" not in fields or len(fields) == 1:
                yield miss, Reason(reason_for(differences), differences, row.key)


def _changed_model(
    store: Partitions, model: ModelIdentity, misses: Sequence[_Miss]
) -> Iterator[tuple[_Miss, Reason]]:
    """Look for the very same requests under the models that are most like this one."""
    fields = decode(encode_key(fit_to_store(model.keyed), "model"))
    tasks = {miss.entry.task for miss in misses}
    others = [
        (other, between(other.fields, fields))
        for other in neighbours.other_models(store, model.id, tasks)
    ]
    others.sort(key=lambda pair: (model.name not in pair[0].names, len(pair[1]), -pair[0].newest))
    for other, differences in others[:_MODELS_TRIED]:
        keys = [entry_key(other.id, miss.entry.request, miss.entry.draw) for miss in misses]
        held = neighbours.keys_held(store, other.id, tasks, set(prefixes := key_prefixes(keys)))
        is_near = model.name in other.names or len(differences) <= _NEAR_MODEL
        text = (is_near and reason_for(differences)) or "new model"
        left = []
        for miss, key, prefix in zip(misses, keys, prefixes, strict=True):
            if held.get(prefix, miss.time) < miss.time:
                yield miss, Reason(text, differences, key, next(reversed(other.names), None))
            else:
                left.append(miss)
        misses = left
