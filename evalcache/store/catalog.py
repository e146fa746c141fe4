"""What a store holds, from its footers alone, and the choice of a part of it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from evalcache.canonical import decode
from evalcache.errors import StoreError
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.segment import Segment, Summary
from evalcache.store.shelf import opened

_SHORTEST_PREFIX = 4


@dataclasses.dataclass
class ShelfInfo:
    folder: str
    # None if no segment is whole enough to say.
    about: dict[str, Any] | None = None
    segments: dict[str, Summary] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def model_id(self) -> str:
        return str(self.about["model_id"]) if self.about else self.folder.split("/")[-2]

    @property
    def task(self) -> str | None:
        return str(self.about["task"]) if self.about else None

    @property
    def names(self) -> set[str]:
        return {name for summary in self.segments.values() for name in summary.model_names}


def survey(
    files: Files, model: str | None = None, task: str | None = None, *, with_empty: bool = False
) -> list[ShelfInfo]:
    """`model` is a name or the start of an id. `task` may leave out lighteval's `|shots`."""
    shelves = [_read_shelf(files, folder) for folder in layout.shelf_folders(files)]
    shelves = [shelf for shelf in shelves if shelf.sizes or with_empty]
    if model is not None:
        ids = {shelf.model_id for shelf in shelves if model in shelf.names}
        if not ids and len(model) >= _SHORTEST_PREFIX:
            ids = {shelf.model_id for shelf in shelves if shelf.model_id.startswith(model.lower())}
            if len({model_id[:32] for model_id in ids}) > 1:
                raise StoreError(f"Several model ids start with {model}. See: {_ls(files)}")
        folders = {model_id[:32] for model_id in ids}
        shelves = [shelf for shelf in shelves if shelf.model_id[:32] in folders]
    if task is not None:
        shelves = [s for s in shelves if s.task is not None and names_task(task, s.task)]
    if not shelves and (model is not None or task is not None):
        wanted = [f"{k} {v!r}" for k, v in (("model", model), ("task", task)) if v is not None]
        raise StoreError(f"Nothing is stored for {' and '.join(wanted)}. See: {_ls(files)}")
    return shelves


def names_task(given: str, task: str) -> bool:
    return given in (task, task.rpartition("|")[0] or task)


def find_key(files: Files, shelves: list[ShelfInfo], prefix: str) -> tuple[ShelfInfo, bytes]:
    """The one key that starts with these hex digits."""
    prefix = prefix.strip().lower()
    found: dict[bytes, ShelfInfo] = {}
    if len(prefix) < _SHORTEST_PREFIX or prefix.strip("0123456789abcdef"):
        raise StoreError(
            f"A key is given by {_SHORTEST_PREFIX} or more of its hex digits, not {prefix!r}. "
            f"To list them, run: {layout.command(files, 'export keys.csv')}"
        )
    start = bytes.fromhex(prefix[: min(16, len(prefix) // 2 * 2)])
    for shelf in shelves:
        for segment in _segments(files, shelf):
            if segment.may_hold(start):
                keys = (key for (key,) in segment.read(range(segment.group_count), ["key"]))
                found |= {key: shelf for key in keys if key.hex().startswith(prefix)}
    if len(found) != 1:
        raise StoreError(
            f"{len(found) or 'No'} keys start with {prefix}. "
            f"To list them, run: {layout.command(files, 'export keys.csv')}"
        )
    [(key, shelf)] = found.items()
    return shelf, key


def listing(shelves: list[ShelfInfo]) -> list[dict[str, Any]]:
    """The models, newest first, each with its tasks and their splits."""
    models: dict[str, list[ShelfInfo]] = {}
    for shelf in shelves:
        models.setdefault(shelf.model_id[:32], []).append(shelf)
    return sorted(map(_model_entry, models.values()), key=lambda entry: -(entry["newest"] or 0))


def _model_entry(shelves: list[ShelfInfo]) -> dict[str, Any]:
    summaries = [summary for shelf in shelves for summary in shelf.segments.values()]
    named = [summary for summary in summaries if summary.model_names]
    tasks = []
    for shelf in sorted(shelves, key=lambda shelf: shelf.task or ""):
        splits: Counter[str] = Counter()
        for summary in shelf.segments.values():
            splits.update(summary.splits)
        tasks.append(
            {"name": shelf.task, **_totals([shelf]), "splits": dict(sorted(splits.items()))}
        )
    return {
        "name": max(named, key=lambda summary: summary.newest).model_names[-1] if named else None,
        "id": max((shelf.model_id for shelf in shelves), key=len),
        "verified": bool(named) and all(summary.verified for summary in named),
        **_totals(shelves),
        "tasks": tasks,
    }


def _totals(shelves: list[ShelfInfo]) -> dict[str, Any]:
    summaries = [summary for shelf in shelves for summary in shelf.segments.values()]
    return {
        "rows": sum(summary.rows for summary in summaries),
        "migrated": sum(summary.migrated for summary in summaries),
        "bytes": sum(sum(shelf.sizes.values()) for shelf in shelves),
        "segments": sum(len(shelf.sizes) for shelf in shelves),
        "unreadable": sum(len(shelf.sizes) - len(shelf.segments) for shelf in shelves),
        "oldest": min((summary.oldest for summary in summaries if summary.oldest), default=None),
        "newest": max((summary.newest for summary in summaries if summary.newest), default=None),
    }


def _read_shelf(files: Files, folder: str) -> ShelfInfo:
    found = files.listing(folder)
    shelf = ShelfInfo(folder, sizes={n: found[n].size for n in layout.segment_names(found)})
    for name in shelf.sizes:
        with opened(files, f"{folder}/{name}") as segment:
            if segment and (summary := segment.summary()):
                shelf.segments[name] = summary
            if segment and shelf.about is None and (about := segment.about()):
                shelf.about = decode(about)
    return shelf


def _segments(files: Files, shelf: ShelfInfo) -> Iterator[Segment]:
    for name in shelf.sizes:
        with opened(files, f"{shelf.folder}/{name}") as segment:
            if segment:
                yield segment


def _ls(files: Files) -> str:
    return layout.command(files, "ls")
