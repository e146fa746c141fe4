"""Removes rows from a store, and their traces from the records of runs.

A segment is deleted only after its successor is published. A reader or a kill in between finds
some rows twice, and equal rows do no harm.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from evalcache.errors import StoreError
from evalcache.store import catalog, failures, last_use, layout, notes, runs, upkeep
from evalcache.store.catalog import PartitionInfo
from evalcache.store.files import Files
from evalcache.store.histories import Shortener, is_shortened
from evalcache.store.inspection import Inspection, inspections, restorer_of
from evalcache.store.rows import PREFIX_SIZE, Row, time_in
from evalcache.store.segment import Segment


class _Candidate(NamedTuple):
    """A row that `shrink` may remove. The least of them goes first."""

    last_use: float
    # A run's latest rows go first. The later turns of a conversation are of no use without the
    # earlier ones, and would have to take over their messages.
    minus_time: float
    key: bytes
    folder: str
    segment: str


@dataclasses.dataclass(frozen=True)
class Filter:
    """Which rows of a partition to remove. A row must match every part that is given."""

    keys: Collection[bytes] | None = None
    written_before: float | None = None
    used_before: float | None = None
    last_use: Mapping[bytes, float] = dataclasses.field(default_factory=dict)

    @property
    def matches_all(self) -> bool:
        return self.keys is None and self.written_before is None and self.used_before is None

    def matches(self, key: bytes, origin: bytes) -> bool:
        """Return whether the row with this key and encoded origin is to go."""
        if self.keys is not None and key not in self.keys:
            return False
        written = _time_in(origin)
        if self.written_before is not None and written >= self.written_before:
            return False
        used = max(written, self.last_use.get(key[:PREFIX_SIZE], 0))
        return self.used_before is None or used < self.used_before


class Removed(NamedTuple):
    """What became of the rows of one partition that matched."""

    partition: PartitionInfo
    rows: int
    # These stay, because a tagged run used them.
    spared: int


@functools.lru_cache
def _time_in(origin: bytes) -> float:
    """Return when a row was stored. One that has lost its time is never taken for an old one."""
    return time_in(origin) or math.inf


def remove(
    files: Files,
    partition: PartitionInfo,
    chosen: Filter,
    spared: Collection[bytes],
    *,
    dry_run: bool,
) -> Removed:
    """Remove the rows that match, but not those whose keys are `spared`."""
    folder = partition.folder
    if chosen.matches_all and not spared:
        if not dry_run:
            with files.exclusive(folder):
                names = files.versions(folder)
                doomed = layout.segment_names(names) + notes.failure_notes(names)
                files.delete(*(f"{folder}/{name}" for name in doomed))
        return Removed(partition, catalog.total_rows([partition]), 0)
    matching = {
        key for _, key, origin in _rows_in_brief(files, folder) if chosen.matches(key, origin)
    }
    doomed_keys = matching.difference(spared)
    if doomed_keys and not dry_run:
        with files.exclusive(folder):
            _rewrite_without(files, folder, doomed_keys)
    return Removed(partition, len(doomed_keys), len(matching) - len(doomed_keys))


def shrink(
    files: Files,
    partitions: Sequence[PartitionInfo],
    most_bytes: int,
    chosen: Filter,
    spared: Mapping[str, Collection[bytes]],
    *,
    dry_run: bool,
) -> list[Removed]:
    """Remove matching rows, least recently used first, until rows and records together fit."""
    removed: list[Removed] = []
    # A row's share of its file is an estimate, so one pass may not free enough.
    for attempt in itertools.count():
        if (excess := size_of(files) - most_bytes) <= 0:
            break
        wanted = excess * 2 ** max(0, attempt - 2)
        doomed = _least_recently_used(files, partitions, wanted, chosen, spared)
        removed += [
            remove(files, each, Filter(doomed[each.folder]), (), dry_run=dry_run)
            for each in partitions
            if each.folder in doomed
        ]
        if dry_run or not doomed:
            break
    return removed


def keep_within(files: Files, most_bytes: int) -> int:
    """Hold a store to a cap, as at the end of a run. Return how many rows were removed."""
    if size_of(files) <= most_bytes:
        return 0
    upkeep.forget_runs(files, keep=runs.RUNS_KEPT)
    chosen, spared = Filter(last_use=last_use.of_all_rows(files)), runs.tagged_keys(files)[0]
    removed = shrink(files, catalog.survey(files), most_bytes, chosen, spared, dry_run=False)
    clear_records(files)
    return sum(each.rows for each in removed)


def size_of(files: Files) -> int:
    """Return the bytes of a store's responses and of its records of runs."""
    folders = [*layout.partition_folders(files), layout.RUNS, layout.LAST_USE]
    return sum(info.size for folder in folders for info in files.listing(folder).values())


def clear_records(files: Files, named_folders: Collection[str] = ()) -> None:
    """Take out of the runs' records all that may quote a row which is no longer stored.

    `named_folders` are the partitions whose rows the user has chosen. Their failed calls go too.
    """
    stored = upkeep.stored_prefixes(files)

    def is_stored(key: str | None) -> bool:
        return not key or bytes.fromhex(key)[:PREFIX_SIZE] in stored

    for record in runs.newest_first(files):
        examples = record["explanations"]
        kept = [
            each for each in examples if is_stored(each["key"]) and is_stored(each["nearest_key"])
        ]
        used = runs.used_if_known(files, record)
        has_lost_rows = any(
            use[:PREFIX_SIZE] not in stored for uses in used.values() for use in uses
        )
        # A server's error may quote its request, and so may an error of ours.
        path = failures.path_of(record["run"])
        failed_in = {call.folder for call in failures.read(files, path)}
        if failed_in and not record.get("tag") and (has_lost_rows or failed_in & {*named_folders}):
            files.delete(path)
        errors = record["errors"] if kept == examples and not has_lost_rows else []
        if (kept, errors) != (examples, record["errors"]):
            runs.save(files, record | {"explanations": kept, "errors": errors})


def _least_recently_used(
    files: Files,
    partitions: Sequence[PartitionInfo],
    excess: float,
    chosen: Filter,
    spared: Mapping[str, Collection[bytes]],
) -> dict[str, set[bytes]]:
    """Return, by partition, the keys of enough rows to free `excess` bytes."""
    candidates = []
    for folder in (partition.folder for partition in partitions):
        for segment, key, origin in _rows_in_brief(files, folder):
            if chosen.matches(key, origin) and key not in spared.get(folder, ()):
                time = _time_in(origin)
                used = max(time, chosen.last_use.get(key[:PREFIX_SIZE], 0))
                candidates.append(_Candidate(used, -time, key, folder, segment))
    sizes = functools.cache(functools.partial(_shares_of_file, files))
    doomed: dict[str, set[bytes]] = {}
    for each in sorted(candidates):
        if excess <= 0:
            break
        doomed.setdefault(each.folder, set()).add(each.key)
        excess -= sizes(each.folder, each.segment).get(each.key, 0)
    return doomed


def _shares_of_file(files: Files, folder: str, segment: str) -> dict[bytes, float]:
    """Return about how many of a segment's bytes each of its rows takes, by key."""
    if not (listed := files.listing(folder).get(segment)):
        return {}
    rows = Inspection(files, f"{folder}/{segment}", listed.version)
    lengths = {row.key: sum(len(each) for each in row if isinstance(each, bytes)) for row in rows}
    whole = sum(lengths.values())
    return {key: listed.size * length / whole for key, length in lengths.items()}


def _rows_in_brief(files: Files, folder: str) -> Iterator[tuple[str, bytes, bytes]]:
    """Yield each row's segment, key and origin. No request or response is read."""
    versions = files.versions(folder)
    for name in layout.segment_names(versions):
        # Other upkeep may have replaced it.
        with (
            contextlib.suppress(FileNotFoundError),
            files.open(f"{folder}/{name}", versions[name]) as file,
        ):
            segment = Segment(file)
            for group in range(footer.groups if (footer := segment.footer) else 0):
                for key, origin in segment.read(group, ("key", "origin")):
                    yield name, key, origin


def _rewrite_without(files: Files, folder: str, doomed: Collection[bytes]) -> None:
    prefixes = {key[:PREFIX_SIZE] for key in doomed}
    found = list(inspections(files, folder))
    affected = [each for each in found if _may_hold_any(each, prefixes)]
    # A removed row may hold the earlier messages of others, which must then hold those themselves.
    dependent = [each for each in found if any(is_shortened(row.request) for row in each)]
    restorer, shortener = restorer_of(files, folder), Shortener()
    if dependent:
        restorer.load()
    for each in affected:
        if each.is_damaged:
            raise StoreError(
                f"{files.location}/{each.path} is damaged, and was left as it is. "
                f"Before you remove its rows, run: {layout.command(files, 'verify --fix')}"
            )
    # The rows that depend on others go first, so that a kill leaves them whole.
    for each in dict.fromkeys(itertools.chain(dependent, affected)):
        if not each.is_damaged:
            kept: Iterable[Row] = (restorer.restored(row) for row in each if row.key not in doomed)
            upkeep.publish_rows(files, folder, map(shortener.shortened, kept), each.about)
            upkeep.retire(files, [each])


def _may_hold_any(segment: Inspection, prefixes: set[bytes]) -> bool:
    if not segment.footer:
        return False
    return segment.footer.prefixes is None or not prefixes.isdisjoint(segment.footer.key_starts)
