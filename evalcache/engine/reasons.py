"""Finds, for each miss, the nearest thing in the store, and so the reason for the miss."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evalcache.canonical import decode, encode_key
from evalcache.engine.differences import Difference, between, reason_for, request_fields
from evalcache.identity.secrets import fit_to_store
from evalcache.keys import Entry, ModelIdentity, entry_key
from evalcache.store import layout, neighbours, notes
from evalcache.store.files import Files
from evalcache.store.segment import PREFIX_SIZE, clues_of
from evalcache.store.shelf import Shelf

NEW_QUESTION = "new question"
_MODELS_TRIED = 5
# A model of another name that differs in more fields is simply another model.
_NEAR_MODEL = 3
_CANDIDATES_COMPARED = 16


class Reason(NamedTuple):
    text: str
    differences: Sequence[Difference] = ()
    nearest_key: bytes | None = None


def find_reasons(
    files: Files,
    model: ModelIdentity,
    shelves: Mapping[str, Shelf],
    entries: Sequence[Entry],
    misses: Sequence[int],
    before: float,
) -> dict[int, Reason]:
    """What this model stored from `before` on is the run's own work, and explains nothing."""
    reasons: dict[int, Reason] = {}
    left = {index: entries[index] for index in misses}
    fallbacks = {}
    for task, shelf in shelves.items():
        fallbacks[task] = Reason(
            "damaged, or a new question" if shelf.has_unreadable else NEW_QUESTION
        )
    tasks = {entry.task for entry in left.values()}
    failed = {task: notes.failures(files, layout.shelf_folder(model.id, task)) for task in tasks}
    if any(failed.values()) or any(shelf.damaged for shelf in shelves.values()):
        for index, entry in left.items():
            if shelves[entry.task].has_lost(entry.key):
                reasons[index] = Reason("damaged")
            elif entry.key[:PREFIX_SIZE] in failed[entry.task]:
                reasons[index] = Reason("failed last time")
        left = {index: entry for index, entry in left.items() if index not in reasons}

    known = {path: clues for shelf in shelves.values() for path, clues in shelf.clues.items()}
    reasons |= _changed_requests(files, model, entries, left, known, before)
    for index, reason in _changed_model(files, model, left):
        reasons[index] = min(reasons.get(index, reason), reason, key=_distance)
    return {index: reasons.get(index) or fallbacks[entries[index].task] for index in misses}


def _distance(reason: Reason) -> int:
    return len(reason.differences)


def _changed_requests(
    files: Files,
    model: ModelIdentity,
    entries: Sequence[Entry],
    misses: Mapping[int, Entry],
    known: Mapping[str, bytes | None],
    before: float,
) -> Iterator[tuple[int, Reason]]:
    """Compare with this model's rows that have the same query, or stood in the same place."""
    by_query, by_place = defaultdict(list), defaultdict(list)
    for row in neighbours.rows_with_clues(files, model.id, map(clues_of, misses.values()), known):
        if row.time < before:
            by_query[row.clues[:4]].append(row)
            by_place[row.clues[4:]].append(row)
    if not by_query:
        return
    still_asked = {clues_of(entry)[:4] for entry in entries}
    missed_keys = {entry.key for entry in misses.values()}
    for index, entry in misses.items():
        clues = clues_of(entry)
        moved_on = [r for r in by_place[clues[4:]] if r.clues[:4] not in still_asked]
        rows = [r for r in by_query[clues[:4]] + moved_on if r.key not in missed_keys]
        if twin := next((row for row in rows if row.request == entry.request), None):
            yield index, Reason("more draws", (), twin.key)
            continue
        asked = request_fields(decode(entry.request)) if rows else {}
        candidates = []
        for row in sorted(rows, key=lambda row: -row.time)[:_CANDIDATES_COMPARED]:
            stored = request_fields(decode(row.request))
            differences = between(stored, asked)
            # Another task may well ask the same query in its own way.
            fields = {difference.field for difference in differences} - {"fewshot_samples"}
            is_related = "task" not in fields or len(fields) == 1
            if is_related and _is_same_question(stored["query"], asked["query"]):
                candidates.append(Reason(reason_for(differences), differences, row.key))
        if candidates:
            yield index, min(candidates, key=_distance)


def _is_same_question(stored: Any, asked: Any) -> bool:
    first, second = (set(re.findall(r"\w+", str(text).lower())) for text in (stored, asked))
    return bool(stored == asked) or 2 * len(first & second) > min(len(first), len(second))


def _changed_model(
    files: Files, model: ModelIdentity, misses: Mapping[int, Entry]
) -> Iterator[tuple[int, Reason]]:
    """Look for the very same requests under the models that are most like this one."""
    if not misses:
        return
    fields = decode(encode_key(fit_to_store(model.keyed), "model"))
    tasks = {entry.task for entry in misses.values()}
    others = [
        (other, between(other.fields, fields))
        for other in neighbours.other_models(files, model.id, tasks)
    ]
    others.sort(key=lambda pair: (model.name not in pair[0].names, len(pair[1]), -pair[0].newest))
    left = dict(misses)
    for other, differences in others[:_MODELS_TRIED]:
        keys = {index: entry_key(other.id, e.request, e.draw) for index, e in left.items()}
        held = neighbours.keys_held(files, other.id, tasks, list(keys.values()))
        is_near = model.name in other.names or len(differences) <= _NEAR_MODEL
        text = (is_near and reason_for(differences)) or "new model"
        for index, key in keys.items():
            if key in held:
                del left[index]
                yield index, Reason(text, differences, key)
