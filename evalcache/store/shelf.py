"""The read and write rules, for the segments of one model and task."""

import time
from collections.abc import Collection, Iterator, Sequence

from evalcache.canonical import decode, encode_key
from evalcache.errors import AmbiguousEntryError, DuplicateSampleError
from evalcache.identity.secrets import fit_to_store
from evalcache.keys import Entry, ModelIdentity
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.segment import (
    DAMAGE,
    ROW_GROUP_SIZE,
    Row,
    Segment,
    build_segment,
    checksum,
    is_intact,
    key_prefixes,
)

_GROUPS_PER_READ = 64


class Shelf:
    """One evaluation's view of the responses of one model to one task."""

    def __init__(self, files: Files, model: ModelIdentity, task: str) -> None:
        self._files = files
        self._model = model
        self._task = task
        self._folder = layout.shelf_folder(model.id, task)
        # Segments are immutable, so those that lacked a key need no second look when we write it.
        self._absent: set[bytes] = set()
        self._searched: set[str] = set()
        self.damaged: set[str] = set()

    def read(self, entries: Sequence[Entry]) -> dict[bytes, bytes]:
        """The intact payloads of these entries. Files that failed us are noted in `damaged`."""
        while True:
            names = layout.segment_names(self._files.children(self._folder))
            try:
                found = self._search(names, entries)
                break
            except FileNotFoundError:
                # Upkeep replaced a segment meanwhile, and published its successor first.
                continue
        self._searched = set(names)
        self._absent = {entry.key for entry in entries if entry.key not in found}
        return found

    def write(self, entries: Sequence[Entry], payloads: Sequence[bytes]) -> dict[bytes, bytes]:
        """Store payloads. The first writer of a key wins: returns those that were there first."""
        require_distinct(entries)
        keys = {entry.key for entry in entries}
        skipped = self._searched if keys <= self._absent else set()
        origin = self._origin()
        splits = {name: encode_key(name, "split") for name in {entry.split for entry in entries}}
        earlier: dict[bytes, bytes] = {}

        def build(names: Collection[str]) -> bytes | None:
            unseen = [name for name in layout.segment_names(names) if name not in skipped]
            earlier.update(self._search(unseen, entries))
            rows = [
                Row(key, checksum(key, payload), payload, request, draw, splits[split], origin)
                for (key, _, split, request, draw), payload in zip(entries, payloads, strict=True)
                if key not in earlier
            ]
            return build_segment(rows, self._about()) if rows else None

        name = self._files.publish(self._folder, build)
        self._absent -= keys
        if name:
            self._searched.add(name)
        return earlier

    def check_writable(self) -> None:
        self._files.check_writable(self._folder)

    def _about(self) -> bytes:
        model = fit_to_store(self._model.keyed)
        return encode_key({"model_id": self._model.id, "model": model, "task": self._task}, "model")

    def _origin(self) -> bytes:
        origin = {
            "time": time.time(),
            "model_name": self._model.name,
            "verified": self._model.verified,
            "execution": dict(self._model.execution),
        }
        return encode_key(origin, "origin")

    def _search(self, names: Sequence[str], entries: Sequence[Entry]) -> dict[bytes, bytes]:
        if not names:
            return {}
        wanted = {entry.key: entry for entry in entries}
        prefixes = set(key_prefixes(list(wanted)))
        found: dict[bytes, bytes] = {}
        homes: dict[bytes, str] = {}
        for name in names:
            for key, payload in self._rows(name, prefixes):
                if key not in wanted:
                    continue
                if found.setdefault(key, payload) != payload:
                    question = describe_request(wanted[key].request)
                    raise AmbiguousEntryError(
                        f"The store holds two different responses to {question}, "
                        f"in {self._path(homes[key])} and {self._path(name)}. To set both aside "
                        f"and have it computed again, run: {layout.fix_command(self._files)}"
                    )
                homes[key] = name
        return found

    def _rows(self, name: str, prefixes: set[int]) -> Iterator[tuple[bytes, bytes]]:
        """The intact rows of those row groups that may hold a wanted key."""
        try:
            with self._files.open(f"{self._folder}/{name}") as file:
                segment = Segment(file)
                groups, expected = _candidate_groups(segment, prefixes)
                for start in range(0, len(groups), _GROUPS_PER_READ):
                    batch = groups[start : start + _GROUPS_PER_READ]
                    for key, stored, payload in segment.read(batch, ("key", "checksum", "payload")):
                        if is_intact(key, stored, payload):
                            expected -= 1
                            yield key, payload
            if expected:
                self.damaged.add(self._path(name))
        except FileNotFoundError:
            if name not in self._files.children(self._folder):
                raise
            self.damaged.add(self._path(name))
        except PermissionError:
            # Someone's paid work, not damage: computing it again would make the key ambiguous.
            raise
        except DAMAGE:
            self.damaged.add(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._files.location}/{self._folder}/{name}"


def _candidate_groups(segment: Segment, prefixes: set[int]) -> tuple[list[int], int]:
    """The row groups to read, and how many rows they should give (-1 if that is lost)."""
    index = segment.index()
    if index is None:
        return list(range(segment.group_count)), -1
    groups: list[int] = []
    rows = 0
    for start in range(0, len(index), ROW_GROUP_SIZE):
        members = index[start : start + ROW_GROUP_SIZE]
        if not prefixes.isdisjoint(members):
            groups.append(start // ROW_GROUP_SIZE)
            rows += len(members)
    return groups, rows


def require_distinct(entries: Sequence[Entry]) -> None:
    seen = set()
    for entry in entries:
        if entry.key in seen:
            raise DuplicateSampleError(
                f"One write holds {describe_request(entry.request)} twice, so nothing was "
                "written. Give each repeat its own draw, or use get_or_compute, which numbers them."
            )
        seen.add(entry.key)


def describe_request(encoded: bytes) -> str:
    """Name a request for a message."""
    request = decode(encoded)
    query = repr(request["query"])
    if len(query) > 120:
        query = f"{query[:50]} ... {query[-65:]}"
    places = [f"{field} {request[field]!r}" for field in ("task", "split") if request[field]]
    return f"{query} ({', '.join(places)})" if places else query
