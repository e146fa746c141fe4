"""Removing rows and merging segments.

A segment is deleted only after its successor is published. A reader or a kill in between finds
some rows twice, and equal rows do no harm.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from evalcache.canonical import decode
from evalcache.store import layout, notes
from evalcache.store.catalog import ShelfInfo
from evalcache.store.files import Files
from evalcache.store.inspection import inspect_segment
from evalcache.store.segment import SEGMENT_ROWS, Row, build_segment

_SEGMENT_BYTES = 64 << 20


@dataclasses.dataclass
class Compaction:
    segments_before: int = 0
    segments_after: int = 0
    temporary_files: int = 0
    damaged: int = 0


def publish_rows(files: Files, folder: str, rows: Sequence[Row], about: bytes) -> None:
    if rows:
        segment = build_segment(rows, about)
        files.publish(folder, lambda names: segment)


def remove(
    files: Files,
    shelf: ShelfInfo,
    *,
    keys: Collection[bytes] | None,
    before: float | None,
    dry_run: bool,
) -> int:
    """Remove a shelf's rows that have one of `keys` and are older than `before`, if given."""
    everything = keys is None and before is None
    if everything and dry_run:
        return sum(summary.rows for summary in shelf.segments.values())
    written_at: Callable[[bytes], float] = functools.lru_cache(
        lambda origin: decode(origin)["time"] if origin else float("inf")
    )

    def is_chosen(row: Row) -> bool:
        return (keys is None or row.key in keys) and (
            before is None or written_at(row.origin) < before
        )

    removed = 0
    with files.exclusive(shelf.folder, needed=not dry_run):
        for name in layout.segment_names(files.children(shelf.folder)):
            path = f"{shelf.folder}/{name}"
            if everything and name in shelf.segments:
                removed += shelf.segments[name].rows
                files.delete(path)
                continue
            found = inspect_segment(files, path)
            kept = [row for row in found.rows if not is_chosen(row)]
            removed += len(found.rows) - len(kept)
            if not dry_run and (everything or len(kept) < len(found.rows)):
                publish_rows(files, shelf.folder, kept, found.about)
                files.delete(path)
    return removed


def compact(files: Files, shelves: Iterable[ShelfInfo]) -> Compaction:
    result = Compaction()
    for shelf in shelves:
        result.segments_before += len(shelf.sizes)
        result.damaged += len(shelf.sizes) - len(shelf.segments)
        with files.exclusive(shelf.folder):
            for names in _mergers(shelf):
                result.damaged += _merge(files, shelf.folder, names)
        result.temporary_files += _clear_temporary_files(files, shelf.folder)
        result.segments_after += len(layout.segment_names(files.children(shelf.folder)))
    notes.forget_runs(files, keep=notes.RUNS_KEPT)
    return result


def _mergers(shelf: ShelfInfo) -> Iterator[list[str]]:
    names: list[str] = []
    rows = size = 0
    for name, summary in sorted(shelf.segments.items(), key=lambda item: item[1].oldest):
        if summary.rows > SEGMENT_ROWS // 2 or shelf.sizes[name] > _SEGMENT_BYTES // 2:
            continue
        if rows + summary.rows > SEGMENT_ROWS or size + shelf.sizes[name] > _SEGMENT_BYTES:
            yield names
            names, rows, size = [], 0, 0
        names.append(name)
        rows, size = rows + summary.rows, size + shelf.sizes[name]
    if len(names) > 1:
        yield names


def _merge(files: Files, folder: str, names: list[str]) -> int:
    """Returns the number of damaged segments, which are left for `verify --fix`."""
    found = {name: inspect_segment(files, f"{folder}/{name}") for name in names}
    whole = {name: each for name, each in found.items() if each.is_whole}
    if len(whole) > 1:
        # By checksum, not key: of two different responses, neither may silently win.
        rows = {row.checksum: row for each in whole.values() for row in each.rows}
        publish_rows(files, folder, list(rows.values()), next(iter(whole.values())).about)
        for name in whole:
            files.delete(f"{folder}/{name}")
    return sum(not (each.is_whole or each.gone) for each in found.values())


def _clear_temporary_files(files: Files, folder: str) -> int:
    cleared: list[str] = []

    def clear(names: Collection[str]) -> None:
        # As a publisher, so that no live writer has a temporary file just now.
        cleared.extend(name for name in files.children(folder) if name.endswith(".tmp"))
        for name in cleared:
            files.delete(f"{folder}/{name}")

    files.publish(folder, clear)
    return len(cleared)
