"""Says what a store holds from its footers alone, and selects a part of it."""

import contextlib
import dataclasses
from collections import Counter
from typing import Any

from evalcache.canonical import as_name, decode
from evalcache.errors import StoreError
from evalcache.keys import names_task
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.inspection import Inspection
from evalcache.store.segment import Segment, Summary

_SHORTEST_PREFIX = 4


@dataclasses.dataclass
class PartitionInfo:
    """One partition, as its segments' footers describe it."""

    folder: str
    # None if no segment is whole enough to say.
    about: dict[str, Any] | None = None
    # Those that are whole enough to have a summary.
    segments: dict[str, Summary] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def model_id(self) -> str:
        return str(self.about["model_id"]) if self.about else self.folder.split("/")[-2]

    @property
    def task(self) -> str | None:
        return str(as_name(self.about["task"])) if self.about else None

    @property
    def names(self) -> set[str]:
        return {name for summary in self.segments.values() for name in summary.model_names}


def survey(
    files: Files, model: str | None = None, task: str | None = None, *, with_empty: bool = False
) -> list[PartitionInfo]:
    """Return the partitions of a model and a task, or all.

    `model` is a name or the start of an id. `task` may leave out lighteval's `|shots`.
    """
    partitions = [_read_partition(files, folder) for folder in layout.partition_folders(files)]
    partitions = [partition for partition in partitions if partition.sizes or with_empty]
    if model is not None:
        ids = {partition.model_id for partition in partitions if model in partition.names}
        if not ids and len(model) >= _SHORTEST_PREFIX:
            ids = {
                partition.model_id
                for partition in partitions
                if partition.model_id.startswith(model.lower())
            }
            if len({model_id[:32] for model_id in ids}) > 1:
                raise StoreError(f"Several model ids start with {model}. See: {_ls(files)}")
        folders = {model_id[:32] for model_id in ids}
        partitions = [partition for partition in partitions if partition.model_id[:32] in folders]
    if task is not None:
        partitions = [s for s in partitions if s.task is not None and names_task(task, s.task)]
    if not partitions and (model is not None or task is not None):
        wanted = [f"{k} {v!r}" for k, v in (("model", model), ("task", task)) if v is not None]
        raise StoreError(f"Nothing is stored for {' and '.join(wanted)}. See: {_ls(files)}")
    return partitions


def total_rows(partitions: list[PartitionInfo]) -> int:
    return int(_totals(partitions)["rows"])


def find_key(
    files: Files, partitions: list[PartitionInfo], prefix: str
) -> tuple[PartitionInfo, bytes]:
    """Return the one key that starts with these hex digits, with its partition."""
    prefix = prefix.strip().lower()
    found: dict[bytes, PartitionInfo] = {}
    if len(prefix) < _SHORTEST_PREFIX or prefix.strip("0123456789abcdef"):
        raise StoreError(
            f"A key is given by {_SHORTEST_PREFIX} or more of its hex digits, not {prefix!r}. "
            f"To list them, run: {layout.command(files, 'export keys.csv')}"
        )
    start = bytes.fromhex(prefix[: min(16, len(prefix) // 2 * 2)])
    for partition in partitions:
        for name in partition.sizes:
            with contextlib.suppress(FileNotFoundError):
                keys = _keys(files, f"{partition.folder}/{name}", start)
                found |= {key: partition for key in keys if key.hex().startswith(prefix)}
    if len(found) != 1:
        raise StoreError(
            f"{len(found) or 'No'} keys start with {prefix}. "
            f"To list them, run: {layout.command(files, 'export keys.csv')}"
        )
    [(key, partition)] = found.items()
    return partition, key


def listing(partitions: list[PartitionInfo]) -> list[dict[str, Any]]:
    """Return the models, newest first, each with its tasks and their splits."""
    models: dict[str, list[PartitionInfo]] = {}
    for partition in partitions:
        models.setdefault(partition.model_id[:32], []).append(partition)
    return sorted(map(_model_entry, models.values()), key=lambda entry: -(entry["newest"] or 0))


def _model_entry(partitions: list[PartitionInfo]) -> dict[str, Any]:
    summaries = [summary for partition in partitions for summary in partition.segments.values()]
    named = [summary for summary in summaries if summary.model_names]
    tasks = []
    for partition in sorted(partitions, key=lambda partition: partition.task or ""):
        splits: Counter[str] = Counter()
        for summary in partition.segments.values():
            for split, rows in summary.splits.items():
                splits["" if split is None else str(split)] += rows
        tasks.append(
            {"name": partition.task, **_totals([partition]), "splits": dict(sorted(splits.items()))}
        )
    return {
        "name": max(named, key=lambda summary: summary.newest).model_names[-1] if named else None,
        "id": max((partition.model_id for partition in partitions), key=len),
        "verified": bool(named) and all(summary.verified for summary in named),
        **_totals(partitions),
        "tasks": tasks,
    }


def _totals(partitions: list[PartitionInfo]) -> dict[str, Any]:
    summaries = [summary for partition in partitions for summary in partition.segments.values()]
    return {
        "rows": sum(summary.rows for summary in summaries),
        "migrated": sum(summary.migrated for summary in summaries),
        "bytes": sum(sum(partition.sizes.values()) for partition in partitions),
        "segments": sum(len(partition.sizes) for partition in partitions),
        "unreadable": sum(
            len(partition.sizes) - len(partition.segments) for partition in partitions
        ),
        "oldest": min((summary.oldest for summary in summaries if summary.oldest), default=None),
        "newest": max((summary.newest for summary in summaries if summary.newest), default=None),
    }


def _read_partition(files: Files, folder: str) -> PartitionInfo:
    found = files.listing(folder)
    partition = PartitionInfo(folder, sizes={n: found[n].size for n in layout.segment_names(found)})
    for name in partition.sizes:
        if footer := Inspection(files, f"{folder}/{name}", found[name].version).footer:
            if footer.summary:
                partition.segments[name] = footer.summary
            if footer.about and partition.about is None:
                partition.about = decode(footer.about)
    return partition


def _keys(files: Files, path: str, start: bytes) -> list[bytes]:
    """Return a segment's keys, those of damaged rows too, unless none can begin with `start`."""
    with files.open(path) as file:
        footer = (segment := Segment(file)).footer
        groups = range(footer.groups if footer and footer.may_hold(start) else 0)
        return [key for group in groups for (key,) in segment.read(group, ["key"])]


def _ls(files: Files) -> str:
    return layout.command(files, "ls")
