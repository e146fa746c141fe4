"""Removing rows, merging segments, and bringing in another store's rows.

A segment is deleted only after its successor is published. A reader or a kill in between finds
some rows twice, and equal rows do no harm.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator

from evalcache.canonical import decode
from evalcache.errors import StoreError
from evalcache.store import layout, notes, runs
from evalcache.store.catalog import PartitionInfo
from evalcache.store.files import Files, Versions
from evalcache.store.inspection import Inspection
from evalcache.store.partition import Partitions, ambiguous
from evalcache.store.rows import Row, distinct
from evalcache.store.segment import build_segment, segmentfuls


@dataclasses.dataclass
class Compaction:
    segments_before: int = 0
    segments_after: int = 0
    temporary_files: int = 0
    damaged: int = 0


@dataclasses.dataclass
class Merger:
    added: int = 0
    already_stored: int = 0
    # Of those, the ones that the source answers otherwise.
    different: int = 0
    damaged: int = 0


def inspections(files: Files, folder: str) -> Iterator[Inspection]:
    versions = files.versions(folder)
    return (Inspection(files, f"{folder}/{n}", versions[n]) for n in layout.segment_names(versions))


def publish_rows(files: Files, folder: str, rows: Iterable[Row], about: bytes) -> None:
    for part in segmentfuls(rows):
        files.publish(
            folder, functools.partial(lambda data, _: data, build_segment(part, about)[0])
        )


def remove(
    files: Files,
    partition: PartitionInfo,
    *,
    keys: Collection[bytes] | None,
    before: float | None,
    dry_run: bool,
    spared: Collection[bytes] = (),
) -> tuple[int, int]:
    """Remove a partition's rows that have one of `keys` and are older than `before`, if given.

    Returns how many went, and how many were `spared`.
    """
    folder, removed, kept = partition.folder, 0, set()
    if keys is None and before is None and not spared:
        if not dry_run:
            with files.exclusive(folder):
                names = files.versions(folder)
                doomed = layout.segment_names(names) + notes.failure_notes(names)
                files.delete(*(f"{folder}/{name}" for name in doomed))
        return sum(summary.rows for summary in partition.segments.values()), 0
    written_at: Callable[[bytes], float] = functools.lru_cache(
        lambda origin: decode(origin)["time"] if origin else float("inf")
    )

    def is_chosen(row: Row) -> bool:
        is_old = before is None or written_at(row.origin) < before
        matches = is_old and (keys is None or row.key in keys)
        if matches and row.key in spared:
            kept.add(row.key)
        return matches and row.key not in spared

    if dry_run:
        return sum(sum(map(is_chosen, found)) for found in inspections(files, folder)), len(kept)
    with files.exclusive(folder):
        for found in inspections(files, folder):
            if chosen := sum(map(is_chosen, found)):
                if found.is_damaged:
                    raise StoreError(
                        f"{files.location}/{found.path} is damaged, and was left as it is. "
                        f"Before you remove its rows, run: {layout.command(files, 'verify --fix')}"
                    )
                publish_rows(files, folder, (r for r in found if not is_chosen(r)), found.about)
                _retire(files, [found])
                removed += chosen
    return removed, len(kept)


def compact(files: Files, partitions: Iterable[PartitionInfo]) -> Compaction:
    result = Compaction()
    for folder in (partition.folder for partition in partitions):
        with files.exclusive(folder):
            found = list(inspections(files, folder))
            small = [each for each in found if each.footer and each.footer.fullness <= 0.5]
            small.sort(key=lambda each: getattr(each.footer and each.footer.summary, "oldest", 0))
            # Damaged ones are left for `verify --fix`.
            whole = [each for each in small if not (each.checked().is_damaged or each.gone)]
            if len(whole) > 1:
                publish_rows(files, folder, distinct(itertools.chain(*whole)), whole[0].about)
                _retire(files, whole)
        result.segments_before += len(found)
        result.damaged += sum(each.is_damaged for each in found)
        result.temporary_files += _clear_temporary_files(files, folder)
        result.segments_after += len(layout.segment_names(files.versions(folder)))
    runs.forget(files, keep=runs.RUNS_KEPT)
    return result


def merge(
    source: Files, folders: Iterable[str], target: Files, advance: Callable[[int], None]
) -> Merger:
    """Where both stores have a key, the target's response stays."""
    result, partitions = Merger(), Partitions(target)
    notes.copy_server_notes(source, target)
    for folder in folders:
        target.check_writable(folder)
        seen: dict[bytes, tuple[bytes, str]] = {}
        for found in inspections(source, folder):
            for part in segmentfuls(found):
                rows = {}
                for row in part:
                    if row.key not in seen:
                        seen[row.key], rows[row.key] = (row.checksum, found.path), row
                    elif seen[row.key][0] != row.checksum:
                        raise ambiguous(source, row.request, seen[row.key][1], found.path)
                earlier = partitions[folder].write(rows.values(), found.about)
                result.added += len(rows) - len(earlier)
                result.already_stored += len(earlier)
                result.different += sum(rows[key].payload != kept for key, kept in earlier.items())
                advance(len(part))
            result.damaged += found.is_damaged
    return result


def _retire(files: Files, segments: Iterable[Inspection]) -> None:
    """Delete those that have just been read whole."""
    files.delete(*(found.path for found in segments if not (found.is_damaged or found.gone)))


def _clear_temporary_files(files: Files, folder: str) -> int:
    cleared: list[str] = []

    def clear(names: Versions) -> None:
        # As a publisher, so that no live writer has a temporary file just now.
        cleared.extend(name for name in names if name.endswith(".tmp"))
        files.delete(*(f"{folder}/{name}" for name in cleared + notes.failure_notes(names)))

    files.publish(folder, clear)
    return len(cleared)
