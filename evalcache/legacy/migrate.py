"""Imports the provable rows of one stock cache file, under the keys of the docs they answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.adapters.lighteval.evaluator import Evaluator
from evalcache.canonical import store_and_load
from evalcache.engine.recheck import agree
from evalcache.keys import Entry
from evalcache.legacy import stock
from evalcache.legacy.audit import Reading, Task, assign
from evalcache.legacy.stock import CacheFile
from evalcache.store.files import Files
from evalcache.store.segment import SEGMENT_ROWS
from evalcache.store.shelf import Shelf

_SPREAD_CHECKS = 3


class _Candidate(NamedTuple):
    row: int
    doc: Any
    cut: int | None
    entry: Entry


def migrate_file(
    file: CacheFile, reading: Reading, task: Task, evaluator: Evaluator, files: Files, trust: bool
) -> dict[str, Any]:
    assigned = assign(reading, task)
    left = Counter(
        reading.why_unused(row) for row in range(len(reading.ids)) if row not in assigned
    )

    cuts = {doc: match.cut for row, doc in assigned.items() if (match := reading.matches[row])}
    entries = evaluator.entries(task.docs, file.method, cuts) if assigned else []
    shelf = Shelf(files, evaluator.identity, task.docs[0].task_name)
    stored = shelf.read([entries[doc] for doc in assigned.values()]).keys()
    candidates = {
        row: _Candidate(row, task.docs[doc], cuts[doc], entries[doc])
        for row, doc in sorted(assigned.items())
        if entries[doc].key not in stored
    }
    already = len(assigned) - len(candidates)

    sizes = {}
    for candidate, response in _responses(file, candidates):
        if reason := evaluator.objection(candidate.doc, response, file.method, trust=trust):
            left[reason] += 1
        else:
            sizes[candidate.row] = len(str(response["text"]))
    candidates = {row: candidates[row] for row in sizes}
    refusal = None if trust else _spot_check(file, candidates, sizes, evaluator)
    if refusal:
        left["refused"] += len(candidates)
        candidates = {}

    imported, batch = 0, []
    for count, (candidate, response) in enumerate(_responses(file, candidates), 1):
        batch.append((candidate.entry, store_and_load(evaluator.completed(response))[0]))
        if len(batch) == SEGMENT_ROWS or count == len(candidates):
            keyed, payloads = zip(*batch, strict=True)
            lost = len(shelf.write(keyed, payloads, source=str(file.path)))
            imported, already, batch = imported + len(batch) - lost, already + lost, []
    return outcome(file, reading, left, imported, already, refusal)


def outcome(
    file: CacheFile,
    reading: Reading,
    left: Counter[str],
    imported: int = 0,
    already_stored: int = 0,
    refusal: str | None = None,
) -> dict[str, Any]:
    return {
        "path": str(file.path),
        "rows": len(reading.ids),
        "imported": imported,
        "already_stored": already_stored,
        "left": dict(+left),
        "refusal": refusal or (reading.error and f"It cannot be read: {reading.error}."),
    }


def _responses(
    file: CacheFile, wanted: dict[int, _Candidate]
) -> Iterator[tuple[_Candidate, dict[str, Any]]]:
    for row, content in enumerate(stock.read_rows(file.path) if wanted else ()):
        if row in wanted:
            yield wanted[row], content["sample"]


def _spot_check(
    file: CacheFile, candidates: dict[int, _Candidate], sizes: dict[int, int], evaluator: Evaluator
) -> str | None:
    """Old rows cannot prove their weights or generation settings, so compute a few again."""
    rows = [row for row, each in candidates.items() if evaluator.can_repeat(each.cut)]
    if not rows:
        return (
            "No row of it can be checked alone. To import it, add --trust-model."
            if candidates
            else None
        )
    # A file grows from run to run, so look along it. The longest answer shows another limit best.
    chosen = {*_spread(rows), max(rows, key=sizes.__getitem__)}
    for candidate, old in _responses(file, {row: candidates[row] for row in chosen}):
        new = evaluator.compute(candidate.doc, file.method)
        if new is None:
            return "A call to check it failed. Try again, or add --trust-model."
        was, now = ([value[name] or [] for name in ("text", "logprobs")] for value in (old, new))
        if not agree(was, now):
            return (
                f"The model no longer agrees with it. For {str(candidate.doc.query)[-80:]!r} it "
                f"holds {was[0] or was[1]!s:.80}, and the model says {now[0] or now[1]!s:.80}."
            )
    return None


def _spread(rows: Sequence[int]) -> list[int]:
    return [rows[step * (len(rows) - 1) // (_SPREAD_CHECKS - 1)] for step in range(_SPREAD_CHECKS)]
