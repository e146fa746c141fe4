"""Searches a store for what is near a missed request. It gives hints, and never serves a row.

A row's *clues* are two 4-byte hashes: one of its query, and one of its place in the data. The
searches for a miss's reason are bounded. `every_other_model` is for borrowing, and is not.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from evalcache.canonical import decode
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.inspection import read_footer
from evalcache.store.lru_cache import LruCache
from evalcache.store.partition import Partitions
from evalcache.store.rows import time_in
from evalcache.store.segment import ROW_GROUP_SIZE, Footer, Segment

_MODELS_READ, _NEWEST_MODELS = 200, 20
_COLUMNS = ("key", "request", "clues", "origin")
# How many bytes of rows a search may unpack for each byte that it may return.
_READ_FOR_RETURNED = 8


class Neighbour(NamedTuple):
    """A stored row that may be an earlier form of a missed request."""

    key: bytes
    request: bytes
    clues: bytes
    time: float


class OtherModel(NamedTuple):
    """A stored model, as the footers of one of its tasks describe it."""

    id: str
    names: list[str]
    fields: dict[str, Any]
    newest: float
    first_stored: float


class _StoredSegment(NamedTuple):
    path: str
    version: str
    footer: Footer


# This is keyed by store, tasks and model, so that a sweep reads each model's footer only once.
_described = LruCache[OtherModel](10_000)


def rows_with_clues(
    store: Partitions, model_id: str, clues: Collection[bytes], before: float, most_bytes: int
) -> Iterator[Neighbour]:
    """Yield this model's rows, of any task, that share a query or a place with one of the clues.

    Those that share both come first, then those that share the query. Within each kind the newest
    come first. In segments that have no row from `before` this time, only the first kind counts.
    """
    segments = [
        each
        for each in _segments(store, layout.partitions_of(store.files, model_id))
        if each.footer.clues and each.footer.summary
    ]
    segments.sort(key=lambda each: -getattr(each.footer.summary, "newest", 0))
    may_read = _READ_FOR_RETURNED * most_bytes
    for segment, group, places in _groups_with_clues(segments, clues, before):
        may_read -= segment.footer.size // segment.footer.groups
        with contextlib.suppress(FileNotFoundError), store.files.open(*segment[:2]) as file:
            rows = Segment(file, check_pages=True).read_some(group, places, _COLUMNS)
            for key, request, own_clues, origin in rows:
                if request:
                    yield Neighbour(key, request, own_clues, time_in(origin))
                if (most_bytes := most_bytes - len(request)) < 0:
                    return
        if may_read < 0:
            return


def _groups_with_clues(
    segments: list[_StoredSegment], clues: Collection[bytes], before: float
) -> Iterator[tuple[_StoredSegment, int, list[int]]]:
    """Yield each row group to read, with the offsets of its matching rows."""
    numbers = memoryview(b"".join(clues)).cast("I")
    queries, places = set(numbers[::2]), set(numbers[1::2])
    pairs = set(zip(numbers[::2], numbers[1::2], strict=True))
    kinds = (
        lambda query, place: (query, place) in pairs,
        lambda query, place: query in queries and (query, place) not in pairs,
        lambda query, place: place in places and query not in queries,
    )
    earlier = [each for each in segments if getattr(each.footer.summary, "oldest", 0) < before]
    searches = [*itertools.product(kinds[:1], segments), *itertools.product(kinds[1:], earlier)]
    for is_wanted, segment in searches:
        stored = segment.footer.clues or ()
        if queries.isdisjoint(stored[::2]) and places.isdisjoint(stored[1::2]):
            continue
        groups = defaultdict(list)
        for at in itertools.compress(itertools.count(), map(is_wanted, stored[::2], stored[1::2])):
            groups[at // ROW_GROUP_SIZE].append(at % ROW_GROUP_SIZE)
        yield from ((segment, group, rows) for group, rows in groups.items())


def every_other_model(store: Partitions, model_id: str, task: str) -> Iterator[OtherModel]:
    """Yield all the other models that have answered a task."""
    for name in store.files.versions(layout.RESPONSES).keys() - {model_id[:32]}:
        footers = list(_whole_footers(store.files, layout.partition_folder(name, task)))
        if footers:
            yield _model_in(footers)


def likely_other_models(
    store: Partitions, model_id: str, model_name: str, tasks: Collection[str]
) -> list[OtherModel]:
    """Return the newest other models that have answered a task, and the newest of this name."""
    files = store.files
    names = list(files.versions(layout.RESPONSES).keys() - {model_id[:32]})
    task_folders = {layout.partition_folder("", task).rpartition("/")[2] for task in tasks}
    subject = files.location, frozenset(task_folders)
    known = {name: _described.get((subject, name)) for name in names}
    unread = [
        name for name in names if not known[name] and (subject, name) not in store.without_rows
    ]
    if len(unread) > _MODELS_READ:
        listed = files.listing(layout.RESPONSES)
        unread = sorted(listed.keys() & unread, key=lambda name: -listed[name].modified)
    for name in unread[:_MODELS_READ]:
        folders = layout.partitions_of(files, name)
        answered = [folder for folder in folders if folder.rpartition("/")[2] in task_folders]
        footers = itertools.chain.from_iterable(_whole_footers(files, each) for each in answered)
        if first := next(footers, None):
            known[name] = other = _model_in([first])
            _described.put((subject, name), other, 1)
        else:
            store.without_rows.add((subject, name))
    found = sorted(filter(None, known.values()), key=lambda other: -other.newest)
    namesakes = [other for other in found[_NEWEST_MODELS:] if model_name in other.names]
    return found[:_NEWEST_MODELS] + namesakes[:_NEWEST_MODELS]


def keys_stored(
    store: Partitions, model_id: str, tasks: Collection[str], prefixes: set[int]
) -> dict[int, float]:
    """Map each of these key prefixes that the model has to the time of its segment's oldest row."""
    folders = [layout.partition_folder(model_id, task) for task in tasks]
    if len(folders) > 1:  # One listing is cheaper than one for each task.
        folders = list(set(folders).intersection(layout.partitions_of(store.files, model_id)))
    return {
        prefix: footer.summary.oldest
        for _, _, footer in _segments(store, folders)
        if footer.summary
        for prefix in prefixes.intersection(footer.prefixes or ())
    }


def _model_in(footers: list[tuple[Any, Any]]) -> OtherModel:
    about, summary = footers[0]
    first_stored = min(each.oldest for _, each in footers)
    names = summary.model_names
    return OtherModel(about["model_id"], names, about["model"], summary.newest, first_stored)


def _whole_footers(files: Files, folder: str) -> Iterator[tuple[Any, Any]]:
    """Yield what each segment says of its model, with its summary."""
    if not layout.is_partition(folder):  # A stray file lies among the models' folders.
        return
    for segment in layout.segment_names(files.versions(folder)):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            footer = read_footer(files, f"{folder}/{segment}")
            if footer and footer.about and footer.summary:
                yield decode(footer.about), footer.summary


def _segments(store: Partitions, folders: Iterable[str]) -> Iterator[_StoredSegment]:
    for folder in folders:
        partition = store[folder]
        partition.refresh(max_age=math.inf)
        for name, footer in partition.footers.items():
            if footer:
                yield _StoredSegment(f"{folder}/{name}", partition.versions[name], footer)
