"""Searches for what is near a missed request. A hint only: nothing found here is served."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evalcache.canonical import decode
from evalcache.keys import entry_key
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.segment import ROW_GROUP_SIZE, Segment, key_prefixes, open_clues
from evalcache.store.shelf import opened

# Bounds on what a reason may cost in a very large store.
_NEWEST_MODELS = 200
_LISTINGS_FOR_MODEL = 8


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


def rows_with_clues(
    files: Files, model_id: str, clues: Iterable[bytes], known: Mapping[str, bytes | None]
) -> Iterator[Neighbour]:
    """This model's rows, of any task, that share a query or a place with one of the clues.

    `known` holds the clues of the segments that have been opened already.
    """
    paths = [
        f"{folder}/{name}"
        for folder in layout.shelves_of(files, model_id)
        for name in layout.segment_names(files.children(folder))
    ]
    wanted = set(memoryview(b"".join(clues)).cast("I")) if paths else set()
    for path in paths if wanted else ():
        if path not in known or not wanted.isdisjoint(open_clues(known[path]) or ()):
            with opened(files, path) as segment:
                yield from _near_rows(segment, model_id, wanted) if segment else ()


def _near_rows(segment: Segment, model_id: str, wanted: set[int]) -> Iterator[Neighbour]:
    stored, step = open_clues(segment.sealed_clues()) or (), 2 * ROW_GROUP_SIZE
    starts = range(0, len(stored), step)
    groups = [at // step for at in starts if not wanted.isdisjoint(stored[at : at + step])]
    if groups and (summary := segment.summary()):
        for key, request, draw, own in segment.read(groups, ("key", "request", "draw", "clues")):
            is_near = len(own) == 8 and not wanted.isdisjoint(memoryview(own).cast("I"))
            if is_near and draw >= 0 and entry_key(model_id, request, draw) == key:
                yield Neighbour(key, request, own, summary.newest)


def other_models(files: Files, model_id: str, tasks: Collection[str]) -> Iterator[OtherModel]:
    """The models that have answered one of these tasks."""
    found = files.listing(layout.RESPONSES)
    found.pop(model_id[:32], None)
    for name in sorted(found, key=lambda name: -found[name].modified)[:_NEWEST_MODELS]:
        wanted = {layout.shelf_folder(name, task) for task in tasks}
        folders = [folder for folder in layout.shelves_of(files, name) if folder in wanted]
        for segment in (s for f in folders[:_LISTINGS_FOR_MODEL] for s in _segments(files, f)):
            if (encoded := segment.about()) and (summary := segment.summary()):
                about = decode(encoded)
                yield OtherModel(
                    about["model_id"], summary.model_names, about["model"], summary.newest
                )
                break


def keys_held(
    files: Files, model_id: str, tasks: Collection[str], keys: Sequence[bytes]
) -> set[bytes]:
    by_prefix = dict(zip(key_prefixes(keys), keys, strict=True))
    return {
        by_prefix[prefix]
        for task in (tasks if keys else ())
        for segment in _segments(files, layout.shelf_folder(model_id, task))
        for prefix in by_prefix.keys() & (segment.index() or ())
    }


def _segments(files: Files, folder: str) -> Iterator[Segment]:
    for name in layout.segment_names(files.children(folder)):
        with opened(files, f"{folder}/{name}") as segment:
            if segment:
                yield segment
