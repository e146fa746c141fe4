"""Imports the provable rows of one stock cache file, under the keys of the docs they answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.adapters.client.recheck import agree
from evalcache.adapters.lighteval.evaluator import Evaluator
from evalcache.canonical import decode, store_and_load
from evalcache.hooks.messages import LookUp, Put
from evalcache.hooks.run import Run
from evalcache.keys import Entry
from evalcache.legacy import stock
from evalcache.legacy.audit import Reading, Task, assign
from evalcache.legacy.stock import CacheFile
from evalcache.store.segment import SEGMENT_ROWS

_SPREAD_CHECKS = 3


class _Candidate(NamedTuple):
    row: int
    doc: Any
    cut: int | None
    entry: Entry


def migrate_file(
    file: CacheFile, reading: Reading, task: Task, evaluator: Evaluator, run: Run, trust: bool
) -> dict[str, Any]:
    assigned = assign(reading, task)
    left = Counter(
        reading.why_unused(row) for row in range(len(reading.ids)) if row not in assigned
    )

    cuts = {doc: match.cut for row, doc in assigned.items() if (match := reading.matches[row])}
    entries = evaluator.entries(task.docs, file.method, cuts) if assigned else []
    wanted = [entries[doc] for doc in assigned.values()]
    payloads = run.ask(LookUp(evaluator.identity, wanted, "peek", numbering="none")).payloads
    stored = {entry.key: payload for entry, payload in zip(wanted, payloads, strict=True)}
    proved = {
        row: _Candidate(row, task.docs[doc], cuts[doc], entries[doc])
        for row, doc in sorted(assigned.items())
    }

    sizes, already, refusal = {}, 0, None
    for candidate, response in _responses(file, proved):
        sampled = evaluator.is_sampled(candidate.doc, file.method)
        if reason := evaluator.objection(candidate.doc, response, file.method):
            left[reason] += 1
        elif payload := stored.get(candidate.entry.key):
            already += 1
            if not (trust or sampled or refusal):
                refusal = _disagreement(candidate, response, decode(payload), "the store")
        elif sampled and not trust:
            left["sampled"] += 1
        else:
            sizes[candidate.row] = len(str(response["text"]))
    candidates = {row: proved[row] for row in sizes}
    if not candidates:
        refusal = None
    elif not (trust or refusal):
        refusal = _spot_check(file, candidates, sizes, evaluator)
    if refusal:
        left["refused"] += len(candidates)
        candidates = {}

    imported, batch = 0, []
    for count, (candidate, response) in enumerate(_responses(file, candidates), 1):
        batch.append((candidate.entry, store_and_load(evaluator.completed(response))[0]))
        if len(batch) == SEGMENT_ROWS or count == len(candidates):
            lost = len(run.ask(Put(evaluator.identity, batch, migrated_from=str(file.path))))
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
    rows = list(candidates)
    # A file grows from run to run, so look along it. Another limit shows best in the longest
    # answer, and another stop word in the shortest.
    chosen = {*_spread(rows), max(rows, key=sizes.__getitem__), min(rows, key=sizes.__getitem__)}
    for candidate, old in _responses(file, {row: candidates[row] for row in chosen}):
        new = evaluator.compute(candidate.doc, file.method, candidate.cut)
        if new is None:
            return "A call to check it failed. Try again, or add --trust-model."
        if refusal := _disagreement(candidate, old, new, "the model"):
            return refusal
    return None


def _disagreement(
    candidate: _Candidate, old: dict[str, Any], new: dict[str, Any], witness: str
) -> str | None:
    was, now = ([value[name] or [] for name in ("text", "logprobs")] for value in (old, new))
    if agree(was, now):
        return None
    return (
        f"It does not agree with {witness}. For {str(candidate.doc.query)[-80:]!r} it holds "
        f"{was[0] or was[1]!s:.80}, and {witness} says {now[0] or now[1]!s:.80}."
    )


def _spread(rows: Sequence[int]) -> list[int]:
    return [rows[step * (len(rows) - 1) // (_SPREAD_CHECKS - 1)] for step in range(_SPREAD_CHECKS)]
