"""Merges small segments, forgets old runs, and brings in another store's rows.

A segment is deleted only after its successor is published. A reader or a kill in between finds
some rows twice, and equal rows do no harm.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable

from evalcache.store import last_use, layout, notes, runs, usage
from evalcache.store.catalog import PartitionInfo
from evalcache.store.files import Files, Versions
from evalcache.store.inspection import Inspection, inspections
from evalcache.store.partition import Partitions, ambiguous
from evalcache.store.rows import Row, distinct
from evalcache.store.segment import build_segment, segmentfuls


@dataclasses.dataclass
class Compaction:
    """What `compact` did."""

    segments_before: int = 0
    segments_after: int = 0
    temporary_files: int = 0
    damaged: int = 0


@dataclasses.dataclass
class Merger:
    """What `merge` did with the source's rows."""

    added: int = 0
    already_stored: int = 0
    # Of those, the ones that the source answers otherwise.
    different: int = 0
    damaged: int = 0


def publish_rows(files: Files, folder: str, rows: Iterable[Row], about: bytes) -> None:
    """Write rows as new segments, whether or not their keys are stored."""
    for part in segmentfuls(rows):
        files.publish(
            folder, functools.partial(lambda data, _: data, build_segment(part, about)[0])
        )


def compact(files: Files, partitions: Iterable[PartitionInfo]) -> Compaction:
    """Merge small segments and those that repeat a row, and forget all but the latest runs."""
    result = Compaction()
    for folder in (partition.folder for partition in partitions):
        with files.exclusive(folder):
            found = list(inspections(files, folder))
            # Damaged ones are left for `verify --fix`.
            checked = (each.checked() for each in _worth_merging(found))
            whole = [each for each in checked if not (each.is_damaged or each.gone)]
            if len(whole) > 1:
                publish_rows(files, folder, distinct(itertools.chain(*whole)), whole[0].about)
                retire(files, whole)
        result.segments_before += len(found)
        result.damaged += sum(each.is_damaged for each in found)
        result.temporary_files += _clear_temporary_files(files, folder)
        result.segments_after += len(layout.segment_names(files.versions(folder)))
    forget_runs(files, keep=runs.RUNS_KEPT)
    return result


def _worth_merging(segments: list[Inspection]) -> list[Inspection]:
    """Return the small ones, and those that share a key as a kill has left them. Oldest first."""
    footers = {each: each.footer for each in segments if each.footer}
    counts = Counter(prefix for footer in footers.values() for prefix in set(footer.prefixes or ()))
    repeated = {prefix for prefix, count in counts.items() if count > 1}
    chosen = [
        each
        for each, footer in footers.items()
        if footer.fullness <= 0.5 or not repeated.isdisjoint(footer.prefixes or ())
    ]
    return sorted(chosen, key=lambda each: getattr(footers[each].summary, "oldest", 0))


def forget_runs(files: Files, keep: int) -> None:
    """Remove all records but the latest and the tagged. Their costs and last uses are kept."""
    old = [record for record in runs.newest_first(files) if not record.get("tag")][keep:]
    usage.archive(files, old)
    if old or len(files.versions(layout.LAST_USE)) > 1:
        last_use.archive(files, old, stored_prefixes(files))
    runs.delete(files, {record["run"] for record in old})


def stored_prefixes(files: Files) -> set[bytes]:
    """Return the first bytes of every key in a store."""
    segments = (
        each for folder in layout.partition_folders(files) for each in inspections(files, folder)
    )
    return {start for each in segments if each.footer for start in each.footer.key_starts}


def merge(
    source: Files, folders: Iterable[str], target: Files, advance: Callable[[int], None]
) -> Merger:
    """Copy a store's rows into another. Where both have a key, the target's response stays."""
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


def retire(files: Files, segments: Iterable[Inspection]) -> None:
    """Delete segments that have just been read whole and written anew."""
    files.delete(*(found.path for found in segments if not (found.is_damaged or found.gone)))


def _clear_temporary_files(files: Files, folder: str) -> int:
    cleared: list[str] = []

    def clear(names: Versions) -> None:
        # As a publisher, so that no live writer has a temporary file just now.
        cleared.extend(name for name in names if name.endswith(".tmp"))
        files.delete(*(f"{folder}/{name}" for name in cleared + notes.failure_notes(names)))

    files.publish(folder, clear)
    return len(cleared)
