"""Imports the proved rows of one stock cache file, under the keys of the docs that they answer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.adapters.client.recheck import agree
from evalcache.adapters.lighteval.pipeline_view import PipelineView
from evalcache.canonical import decode, store_and_load
from evalcache.hooks.messages import LookUp, Put
from evalcache.hooks.run import Run
from evalcache.keys import Entry
from evalcache.legacy import stock
from evalcache.legacy.audit import Reading, Task, assign_docs
from evalcache.legacy.stock import CacheFile
from evalcache.store.segment import SEGMENT_ROWS

# How many evenly spaced rows of a file are computed again, beside its longest and its shortest.
_SPREAD_CHECKS = 3


class _Candidate(NamedTuple):
    """A proved row, with its doc, the length that its prompt was cut to, and its entry."""

    row: int
    doc: Any
    cut: int | None
    entry: Entry


def migrate_file(
    file: CacheFile, reading: Reading, task: Task, view: PipelineView, run: Run, trust: bool
) -> dict[str, Any]:
    """Import a file's proved rows, and return its entry in the result.

    The file is refused if a row disagrees with the store, or with the model when it is computed
    again. With `trust` nothing is compared, and sampled rows are imported too.
    """
    proved = _proved_rows(file, reading, task, view)
    left = Counter(reading.why_unused(row) for row in range(len(reading.ids)) if row not in proved)
    entries = [candidate.entry for candidate in proved.values()]
    payloads = run.ask(LookUp(view.identity, entries, "peek", numbering="none")).payloads
    stored = {entry.key: payload for entry, payload in zip(entries, payloads, strict=True)}

    text_lengths, already_stored, refusal = {}, 0, None
    for candidate, response in _responses(file, proved):
        sampled = view.is_sampled(candidate.doc, file.method)
        if reason := view.why_unusable(candidate.doc, response, file.method):
            left[reason] += 1
        elif payload := stored.get(candidate.entry.key):
            already_stored += 1
            if not (trust or sampled or refusal):
                refusal = _disagreement(candidate, response, decode(payload), "the store")
        elif sampled and not trust:
            left["sampled"] += 1
        else:
            text_lengths[candidate.row] = len(str(response["text"]))
    new = {row: proved[row] for row in text_lengths}
    if not new:
        return outcome(file, reading, left, already_stored=already_stored)
    if not (trust or refusal):
        refusal = _spot_check(file, new, text_lengths, view)
    if refusal:
        left["refused"] += len(new)
        return outcome(file, reading, left, already_stored=already_stored, refusal=refusal)
    imported = _store(file, new, view, run)
    return outcome(file, reading, left, imported, already_stored + len(new) - imported)


def outcome(
    file: CacheFile,
    reading: Reading,
    left: Counter[str],
    imported: int = 0,
    already_stored: int = 0,
    refusal: str | None = None,
) -> dict[str, Any]:
    """Return a file's entry in the result. `left` counts the rows left behind, by reason."""
    return {
        "path": str(file.path),
        "rows": len(reading.ids),
        "imported": imported,
        "already_stored": already_stored,
        "left": dict(+left),
        "refusal": refusal or (reading.error and f"It cannot be read: {reading.error}."),
    }


def _proved_rows(
    file: CacheFile, reading: Reading, task: Task, view: PipelineView
) -> dict[int, _Candidate]:
    """Return, by row, each row that can be paired with a doc of its own."""
    assigned = assign_docs(reading, task)
    if not assigned:
        return {}
    cuts = {doc: match.cut for row, doc in assigned.items() if (match := reading.matches[row])}
    entries = view.entries(task.docs, file.method, cuts)
    return {
        row: _Candidate(row, task.docs[doc], cuts[doc], entries[doc])
        for row, doc in sorted(assigned.items())
    }


def _store(file: CacheFile, candidates: dict[int, _Candidate], view: PipelineView, run: Run) -> int:
    """Store these rows, and return how many of them no other job had stored meanwhile."""
    imported, batch = 0, []
    for count, (candidate, response) in enumerate(_responses(file, candidates), 1):
        batch.append((candidate.entry, store_and_load(view.with_default_fields(response))[0]))
        if len(batch) == SEGMENT_ROWS or count == len(candidates):
            stored_by_others = run.ask(Put(view.identity, batch, migrated_from=str(file.path)))
            imported += len(batch) - len(stored_by_others)
            batch = []
    return imported


def _responses(
    file: CacheFile, wanted: dict[int, _Candidate]
) -> Iterator[tuple[_Candidate, dict[str, Any]]]:
    """Read the file again, and yield each wanted row with its response.

    The responses of a large file would not all fit in memory.
    """
    if not wanted:  # The file may be unreadable.
        return
    for row, content in enumerate(stock.read_rows(file.path)):
        if row in wanted:
            yield wanted[row], content["sample"]


def _spot_check(
    file: CacheFile,
    candidates: dict[int, _Candidate],
    text_lengths: dict[int, int],
    view: PipelineView,
) -> str | None:
    """Compute a few rows again, and return why the file must be refused, or None.

    Nothing else can show that old rows came from these weights and generation settings.
    """
    rows = list(candidates)
    # A file grows from run to run, so check rows from all along it. Another length limit shows best
    # in the longest answer, and another stop word in the shortest.
    chosen = {
        *_evenly_spaced(rows),
        max(rows, key=text_lengths.__getitem__),
        min(rows, key=text_lengths.__getitem__),
    }
    for candidate, old in _responses(file, {row: candidates[row] for row in chosen}):
        new = view.compute(candidate.doc, file.method, candidate.cut)
        if new is None:
            return "A call to check it failed. Try again, or add --trust-model."
        if refusal := _disagreement(candidate, old, new, "the model"):
            return refusal
    return None


def _disagreement(
    candidate: _Candidate, old: dict[str, Any], new: dict[str, Any], witness: str
) -> str | None:
    """Describe how an old response differs from the one that `witness` gives, or return None."""
    was, now = ([value[name] or [] for name in ("text", "logprobs")] for value in (old, new))
    if agree(was, now):
        return None
    return (
        f"It does not agree with {witness}. For {str(candidate.doc.query)[-80:]!r} it holds "
        f"{was[0] or was[1]!s:.80}, and {witness} says {now[0] or now[1]!s:.80}."
    )


def _evenly_spaced(rows: Sequence[int]) -> list[int]:
    return [rows[step * (len(rows) - 1) // (_SPREAD_CHECKS - 1)] for step in range(_SPREAD_CHECKS)]
