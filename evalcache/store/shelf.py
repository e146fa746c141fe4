"""The read and write rules, for the segments of one model and task."""

import contextlib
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
    SEGMENT_ROWS,
    Row,
    Segment,
    build_segment,
    checksum,
    clues_of,
    is_intact,
    key_prefixes,
    rules_out,
)

_GROUPS_PER_READ = 64


class Replaced(Exception):
    """Upkeep replaced a segment after we listed it, and published its successor first."""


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
        self.has_unreadable = False
        self._indexed: set[int] = set()
        # Each segment's footer entry, so that explaining a miss need not open them all again.
        self.clues: dict[str, bytes | None] = {}

    def read(self, entries: Sequence[Entry]) -> dict[bytes, bytes]:
        """The intact payloads of these entries. Files that failed us are noted in `damaged`."""
        while True:
            names = self._names()
            with contextlib.suppress(Replaced):
                found = self._search(names, entries)
                break
        self._searched = set(names)
        self._absent = {entry.key for entry in entries if entry.key not in found}
        return found

    def has_lost(self, key: bytes) -> bool:
        """Whether a damaged segment lists this key."""
        return bool(self._indexed) and key_prefixes([key])[0] in self._indexed

    def write(
        self, entries: Sequence[Entry], payloads: Sequence[bytes], source: str | None = None
    ) -> dict[bytes, bytes]:
        """Store payloads. The first writer of a key wins: returns those that were there first.

        `source` names the stock cache file that they were migrated from.
        """
        require_distinct(entries)
        origin = self._origin(source)
        earlier: dict[bytes, bytes] = {}
        own: set[str] = set()
        splits = {name: encode_key(name, "split") for name in {entry.split for entry in entries}}
        # Upkeep holds a whole segment in memory, so none may grow without bound.
        for start in range(0, len(entries), SEGMENT_ROWS):
            part = entries[start : start + SEGMENT_ROWS]
            rows = [
                Row(
                    e.key,
                    checksum(e.key, p),
                    p,
                    e.request,
                    e.draw,
                    splits[e.split],
                    origin,
                    clues_of(e),
                )
                for e, p in zip(part, payloads[start:], strict=False)
            ]
            earlier |= self._publish(part, rows, own)
        return earlier

    def _publish(
        self, entries: Sequence[Entry], rows: list[Row], own: set[str]
    ) -> dict[bytes, bytes]:
        keys = {entry.key for entry in entries}
        skipped = self._searched if keys <= self._absent else own
        earlier: dict[bytes, bytes] = {}

        def build(names: Collection[str]) -> bytes | None:
            unseen = [name for name in layout.segment_names(names) if name not in skipped]
            earlier.update(self._search(unseen, entries))
            new = [row for row in rows if row.key not in earlier]
            return build_segment(new, self._about()) if new else None

        while True:
            with contextlib.suppress(Replaced):
                name = self._files.publish(self._folder, build)
                break
        self._absent -= keys
        if name:
            self._searched.add(name)
            own.add(name)
        return earlier

    def check_writable(self) -> None:
        self._files.check_writable(self._folder)

    def _names(self) -> list[str]:
        return layout.segment_names(self._files.children(self._folder))

    def _about(self) -> bytes:
        model = fit_to_store(self._model.keyed)
        return encode_key({"model_id": self._model.id, "model": model, "task": self._task}, "model")

    def _origin(self, source: str | None) -> bytes:
        origin = {
            "time": time.time(),
            "model_name": self._model.name,
            "verified": self._model.verified,
            "execution": dict(self._model.execution),
        }
        return encode_key(origin | ({"migrated_from": source} if source else {}), "origin")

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
                    paths = (f"{self._folder}/{each}" for each in (homes[key], name))
                    raise ambiguous(self._files, wanted[key].request, *paths)
                homes[key] = name
        return found

    def _rows(self, name: str, prefixes: set[int] | None) -> Iterator[tuple[bytes, bytes]]:
        """The intact rows of those row groups that may hold a wanted key, or of all."""
        try:
            with self._files.open(f"{self._folder}/{name}") as file:
                if prefixes and (clues := rules_out(file, prefixes)):
                    self.clues[f"{self._folder}/{name}"] = clues
                    return
                segment = Segment(file)
                self.clues[f"{self._folder}/{name}"] = segment.sealed_clues()
                groups, expected = _candidate_groups(segment, prefixes)
                for start in range(0, len(groups), _GROUPS_PER_READ):
                    batch = groups[start : start + _GROUPS_PER_READ]
                    for key, stored, payload in segment.read(batch, ("key", "checksum", "payload")):
                        if is_intact(key, stored, payload):
                            expected -= 1
                            yield key, payload
            if expected:
                self.damaged.add(self._path(name))
                listed = set(segment.index() or ())
                self._indexed |= listed if prefixes is None else listed & prefixes
        except PermissionError:
            # Someone's paid work, not damage: computing it again would make the key ambiguous.
            raise
        except DAMAGE:
            if name not in self._files.children(self._folder):
                raise Replaced from None
            self.damaged.add(self._path(name))
            self.has_unreadable = True

    def _path(self, name: str) -> str:
        return f"{self._files.location}/{self._folder}/{name}"


def _candidate_groups(segment: Segment, prefixes: set[int] | None) -> tuple[list[int], int]:
    """The row groups to read, and how many rows they should give (-1 if that is lost)."""
    index = segment.index()
    if index is None:
        return list(range(segment.group_count)), -1
    groups: list[int] = []
    rows = 0
    for start in range(0, len(index), ROW_GROUP_SIZE):
        members = index[start : start + ROW_GROUP_SIZE]
        if prefixes is None or not prefixes.isdisjoint(members):
            groups.append(start // ROW_GROUP_SIZE)
            rows += len(members)
    return groups, rows


@contextlib.contextmanager
def opened(files: Files, path: str) -> Iterator[Segment | None]:
    """A segment, or None if it is unreadable or gone."""
    with contextlib.ExitStack() as stack:
        try:
            segment = Segment(stack.enter_context(files.open(path)))
        except PermissionError:
            raise
        except DAMAGE:
            segment = None
        yield segment


def ambiguous(files: Files, request: bytes, first: str, second: str) -> AmbiguousEntryError:
    return AmbiguousEntryError(
        f"The store holds two different responses to {describe_request(request)}, in "
        f"{files.location}/{first} and {files.location}/{second}. To set both aside and have it "
        f"computed again, run: {layout.command(files, 'verify --fix')}"
    )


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
    if not encoded:
        return "one request"
    request = decode(encoded)
    query = repr(request["query"])
    if len(query) > 120:
        query = f"{query[:50]} ... {query[-65:]}"
    places = [f"{field} {request[field]!r}" for field in ("task", "split") if request[field]]
    return f"{query} ({', '.join(places)})" if places else query
