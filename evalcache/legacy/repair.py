"""Makes stock cache files safe for stock lighteval, in place, and undoes that.

A backup lies beside its file. Its name holds its number and a digest of what replaced it, so that
an undo can tell whether lighteval has added rows since.
"""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from evalcache.errors import EvalcacheError
from evalcache.legacy.audit import Reading, Task, assign
from evalcache.legacy.stock import BACKUP, KEPT, CacheFile

_WAY_OUT = "Use `evalcache migrate` and `evalcache run`, or apply evalcache's patches to lighteval."
_NEEDS_MORE = (
    "Row numbers cannot tell this task's splits apart, so no stock cache can be right for it. "
    + _WAY_OUT
)


def plan(file: CacheFile, reading: Reading, task: Task | None, stamp: list[int]) -> dict[str, Any]:
    """`ids` holds the new id of each row, or None for a row that is set aside."""
    step: dict[str, Any] = {"path": str(file.path), "rows": len(reading.ids), "stamp": stamp}
    step |= {"kept": 0, "renumbered": 0, "set_aside": {}, "note": None}
    if reading.error:
        return step | {"action": "set_aside", "note": f"It cannot be read: {reading.error}."}
    # Keeping one of two rows with an id would turn a loud crash into a silently wrong score.
    if task.shares_ids if task else reading.repeated_ids():
        aside = {"several splits": len(reading.ids)}
        return step | {"action": "set_aside", "set_aside": aside, "note": _NEEDS_MORE}

    if reading.dropped:
        step["note"] = f"Stock lighteval drops such responses, even fresh ones. {_WAY_OUT}"
    assigned = assign(reading, task) if task else {}
    ids: list[str | None] = []
    reasons: Counter[str] = Counter()
    for row, (defect, match) in enumerate(zip(reading.defects, reading.matches, strict=True)):
        if task and row in assigned:
            ids.append(str(task.docs[assigned[row]].id))
        elif defect or match:
            reasons[reading.why_unused(row)] += 1
            ids.append(None)
        else:
            ids.append(reading.ids[row])
    kept = len(ids) - reasons.total()
    renumbered = sum(new not in (None, old) for old, new in zip(reading.ids, ids, strict=True))
    action = "none" if not (reasons or renumbered) else "rewrite" if kept else "set_aside"
    return step | {
        "action": action,
        "kept": kept,
        "renumbered": renumbered,
        "set_aside": dict(reasons),
        "ids": ids,
    }


def stamp_of(path: Path) -> list[int]:
    try:
        stat = path.stat()
    except OSError:
        return []
    return [stat.st_size, stat.st_mtime_ns]


def carry_out(step: dict[str, Any]) -> None:
    path = Path(step["path"])
    if stamp_of(path) != step["stamp"]:
        raise EvalcacheError("It changed meanwhile. Stop the job that writes it, and repair again.")
    number = max((n for n, _, _ in _backups(path)), default=0) + 1
    if step["action"] == "set_aside":
        path.rename(f"{path}{BACKUP}{number}-none")
        return
    with _temporary(path, "new") as (new, file), path.open("rb") as source:
        _rewrite(source, file, step["ids"])
    shutil.copymode(path, new)
    with _temporary(path, "old") as (old, file), path.open("rb") as source:
        shutil.copyfileobj(source, file)
    shutil.copystat(path, old)
    old.rename(f"{path}{BACKUP}{number}-{_digest(new)}")
    new.replace(path)


def undo(path: Path) -> str | None:
    """Put the oldest backup back. Returns where rows that were added since have been kept."""
    kept = None
    for _, replacement, backup in sorted(_backups(path), reverse=True):
        if path.exists() and (now := _digest(path)) not in (replacement, _digest(backup)):
            kept = f"{path}{KEPT}{now}"
            path.replace(kept)
        backup.replace(path)
    return kept


def _backups(path: Path) -> Iterator[tuple[int, str, Path]]:
    for backup in path.parent.glob(f"{path.name}{BACKUP}*"):
        number, _, replacement = backup.name.rpartition(BACKUP)[2].partition("-")
        if number.isdigit():
            yield int(number), replacement, backup


def _rewrite(source: BinaryIO, target: BinaryIO, ids: list[str | None]) -> None:
    parquet, done = pq.ParquetFile(source), 0
    schema = parquet.schema_arrow
    with pq.ParquetWriter(target, schema) as writer:
        for batch in parquet.iter_batches(4096):
            new = pa.array(ids[done : done + len(batch)], schema.field("sample_id").type)
            columns = [new if name == "sample_id" else batch[name] for name in schema.names]
            writer.write_batch(pa.record_batch(columns, schema=schema).filter(new.is_valid()))
            done += len(batch)


@contextlib.contextmanager
def _temporary(path: Path, role: str) -> Iterator[tuple[Path, BinaryIO]]:
    # A fixed name, so that the next repair clears what a kill left.
    temporary = path.with_name(f".{path.stem}.{role}.tmp")
    try:
        with temporary.open("wb") as file:
            yield temporary, file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def _digest(path: Path) -> str:
    return blake3().update_mmap(path).hexdigest(8)
