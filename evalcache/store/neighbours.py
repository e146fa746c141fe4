"""Searches for what is near a missed request. A hint only: no row is served from here."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from evalcache.canonical import decode
from evalcache.keys import entry_key
from evalcache.store import layout
from evalcache.store.inspection import read_footer
from evalcache.store.partition import Partitions
from evalcache.store.segment import ROW_GROUP_SIZE, Footer, Segment

# Bounds on what a reason may cost in a very large store.
_NEWEST_MODELS = 200
_COLUMNS = ("key", "request", "draw", "clues", "origin")


class Neighbour(NamedTuple):
    key: bytes
    request: bytes
    clues: bytes
    time: float


class OtherModel(NamedTuple):
    id: str
    names: list[str]
    fields: dict[str, Any]
    newest: float
    first_stored: float


def has_rows(store: Partitions, model_id: str) -> bool:
    return any(_segments(store, layout.partitions_of(store.files, model_id)))


def rows_with_clues(
    store: Partitions, model_id: str, clues: Iterable[bytes], before: float
) -> Iterator[Neighbour]:
    """This model's rows, of any task, that share a query with a clue. Newest first.

    In segments from `before` a time, a shared place will do too.
    """
    both, step = memoryview(b"".join(clues)).cast("I"), 2 * ROW_GROUP_SIZE
    queries, queries_and_places = set(both[::2]), set(both)
    segments = _segments(store, layout.partitions_of(store.files, model_id))
    for path, version, footer in sorted(
        segments, key=lambda it: -getattr(it[2].summary, "newest", 0)
    ):
        is_earlier = footer.summary and footer.summary.oldest < before
        stored, wanted = footer.clues, queries_and_places if is_earlier else queries
        starts = range(0, len(stored or ()), step)
        groups = [at // step for at in starts if stored and wanted & {*stored[at : at + step]}]
        if not groups:
            continue
        with contextlib.suppress(FileNotFoundError), store.files.open(path, version) as file:
            segment = Segment(file, check_pages=True)
            for group in groups:
                for key, request, draw, own, origin in segment.read(group, _COLUMNS):
                    is_near = len(own) == 8 and not wanted.isdisjoint(memoryview(own).cast("I"))
                    if is_near and draw >= 0 and entry_key(model_id, request, draw) == key:
                        yield Neighbour(key, request, own, decode(origin)["time"])


def other_models(
    store: Partitions, model_id: str, tasks: Collection[str], *, every: bool = False
) -> Iterator[OtherModel]:
    """The newest models that have answered one of these tasks, or `every` one."""
    files = store.files
    found = files.listing(layout.RESPONSES)
    found.pop(model_id[:32], None)
    newest = sorted(found, key=lambda name: -found[name].modified)
    for name in newest if every else newest[:_NEWEST_MODELS]:
        for folder in _folders(store, name, tasks)[:1]:
            footers = _whole_footers(store, folder)
            if read := list(footers if every else itertools.islice(footers, 1)):
                about, summary = read[0]
                first = min(summary.oldest for _, summary in read)
                names = summary.model_names
                yield OtherModel(about["model_id"], names, about["model"], summary.newest, first)


def _whole_footers(store: Partitions, folder: str) -> Iterator[tuple[Any, Any]]:
    for segment in layout.segment_names(store.files.versions(folder)):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            footer = read_footer(store.files, f"{folder}/{segment}")
            if footer and footer.about and footer.summary:
                yield decode(footer.about), footer.summary


def keys_held(
    store: Partitions, model_id: str, tasks: Collection[str], prefixes: set[int]
) -> dict[int, float]:
    """Those of these keys that a model has, by their first bytes, and since when at most."""
    return {
        prefix: footer.summary.oldest
        for _, _, footer in _segments(store, _folders(store, model_id, tasks))
        if footer.summary
        for prefix in prefixes.intersection(footer.prefixes or ())
    }


def _folders(store: Partitions, model_id: str, tasks: Collection[str]) -> list[str]:
    wanted = {layout.partition_folder(model_id, task) for task in tasks}
    return [folder for folder in layout.partitions_of(store.files, model_id) if folder in wanted]


def _segments(store: Partitions, folders: Iterable[str]) -> Iterator[tuple[str, str, Footer]]:
    for folder in folders:
        partition = store[folder]
        partition.refresh(max_age=math.inf)
        for name, footer in partition.footers.items():
            if footer:
                yield f"{folder}/{name}", partition.versions[name], footer
