"""Makes stock cache files safe for stock lighteval, in place, and undoes that.

A backup lies beside its file. Its name holds its number and a digest of the file that replaced it,
so that an undo can tell whether lighteval has added rows since.
"""

import contextlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from evalcache.errors import EvalcacheError
from evalcache.legacy.audit import Reading, Task, assign_docs
from evalcache.legacy.stock import BACKUP, KEPT, CacheFile

_REMEDY = "Use `evalcache migrate` and `evalcache run`, or apply evalcache's patches to lighteval."
_SEVERAL_SPLITS = (
    "Row numbers cannot tell this task's splits apart, so no stock cache can be right for it. "
    + _REMEDY
)


def plan(file: CacheFile, reading: Reading, task: Task | None, stamp: list[int]) -> dict[str, Any]:
    """Return the step that repairs a file. This changes nothing.

    The step's `action` is "none", "rewrite" or "set_aside". Its `ids` hold the new id of each row,
    or None for a row that is set aside. `stamp` is the file's `stamp_of` from before it was read.
    """
    step: dict[str, Any] = {"path": str(file.path), "rows": len(reading.ids), "stamp": stamp}
    step |= {"kept": 0, "renumbered": 0, "set_aside": {}, "note": None}
    if reading.error:
        return step | {"action": "set_aside", "note": f"It cannot be read: {reading.error}."}
    # Keeping one of two rows with an id would turn a loud crash into a silently wrong score.
    has_several_splits = task.shares_ids if task else bool(reading.repeated_ids())
    if has_several_splits:
        aside = {"several splits": len(reading.ids)}
        return step | {"action": "set_aside", "set_aside": aside, "note": _SEVERAL_SPLITS}

    if reading.dropped:
        step["note"] = f"Stock lighteval drops such responses, even fresh ones. {_REMEDY}"
    assigned = assign_docs(reading, task) if task else {}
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
    if not (reasons or renumbered):
        action = "none"
    elif kept:
        action = "rewrite"
    else:
        action = "set_aside"
    return step | {
        "action": action,
        "kept": kept,
        "renumbered": renumbered,
        "set_aside": dict(reasons),
        "ids": ids,
    }


def stamp_of(path: Path) -> list[int]:
    """Return a file's size and modification time, which show a later change, or [] on an error."""
    try:
        stat = path.stat()
    except OSError:
        return []
    return [stat.st_size, stat.st_mtime_ns]


def carry_out(step: dict[str, Any]) -> None:
    """Rewrite a file or set it aside, as a step from `plan` says, and keep a backup."""
    path = Path(step["path"])
    if stamp_of(path) != step["stamp"]:
        raise EvalcacheError("It changed meanwhile. Stop the job that writes it, and repair again.")
    number = max((backup.number for backup in _backups(path)), default=0) + 1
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
    """Put a file's oldest backup back.

    If lighteval has added rows since a repair, that file is kept too, and its new path is returned.
    """
    kept = None
    for backup in sorted(_backups(path), reverse=True):
        digest = _digest(path) if path.exists() else None
        if digest and digest not in (backup.replaced_by, _digest(backup.path)):
            kept = f"{path}{KEPT}{digest}"
            path.replace(kept)
        backup.path.replace(path)
    return kept


class _Backup(NamedTuple):
    number: int
    # The digest of the file that took its place, or "none".
    replaced_by: str
    path: Path


def _backups(path: Path) -> Iterator[_Backup]:
    for backup in path.parent.glob(f"{path.name}{BACKUP}*"):
        number, _, replaced_by = backup.name.rpartition(BACKUP)[2].partition("-")
        if number.isdigit():
            yield _Backup(int(number), replaced_by, backup)


def _rewrite(source: BinaryIO, target: BinaryIO, ids: list[str | None]) -> None:
    """Copy a parquet file with these ids for its rows, and drop each row whose id is None."""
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
    """Open a temporary file beside `path`. It is synced at the end, or deleted on an error."""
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
