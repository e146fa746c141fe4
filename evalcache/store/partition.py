"""The read and write rules, for the segments of one model and task."""

import dataclasses
import itertools
import math
import threading
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from evalcache.errors import AmbiguousEntryError, StoreError
from evalcache.keys import describe_request
from evalcache.store import layout, notes
from evalcache.store.files import Files, Versions
from evalcache.store.histories import Shortener
from evalcache.store.inspection import Inspection, read_footer
from evalcache.store.lru_cache import LruCache
from evalcache.store.rows import Row, distinct, is_intact, key_prefixes, time_in
from evalcache.store.segment import ROW_GROUP_SIZE, Footer, Segment, build_segment, segmentfuls

T = TypeVar("T")

_CACHED_BYTES = 64 << 20
# Each tier is a fullness and a count. A writer merges a tier once it has so many segments. A row is
# thus written four times at most, and checkpoints of 256 rows are seldom touched.
_TIERS = ((1 / 512, 16), (1 / 32, 16), (1 / 2, 64))
_SEGMENT, _PLACE = attrgetter("segment"), attrgetter("segment", "number")


@dataclasses.dataclass(eq=False)
class _Group:
    """One row group of a segment, which is the least that a lookup reads."""

    segment: str
    number: int
    # None if the segment's index is lost, so that any key may be here.
    prefixes: Sequence[int] | None
    is_gone: bool = False


class Partitions:
    """A store as one run sees it. Hold `lock` to use a partition."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.lock = threading.RLock()
        self.opened: dict[str, Partition] = {}
        # The models that had no rows for some tasks, when a miss's reason was last looked for.
        self.without_rows: set[Hashable] = set()
        # The payloads of the groups that were used last.
        self.cached_groups = LruCache[dict[bytes, bytes]](_CACHED_BYTES)

    def __getitem__(self, folder: str) -> "Partition":
        return self.opened.get(folder) or self.opened.setdefault(folder, Partition(self, folder))


class Partition:
    """The segments of one model and task, as one run reads and writes them.

    Segments are immutable, so each footer is read once, and a listing shows what is new.
    """

    def __init__(self, store: Partitions, folder: str) -> None:
        self.folder = folder
        self.listed_at = -math.inf
        self.versions: dict[str, str] = {}
        # None for a file that is no segment.
        self.footers: dict[str, Footer | None] = {}
        self.damaged: set[str] = set()
        # The keys that damaged segments list and do not give, by their first bytes.
        self.lost: set[int] = set()
        self._files, self._cached_groups = store.files, store.cached_groups
        self._groups: dict[str, list[_Group]] = {}
        self._groups_by_prefix: dict[int, tuple[_Group, ...]] = {}
        # The groups that are not in that index yet. A search for a miss's reason never needs it.
        self._unindexed: list[_Group] = []
        self._forbidden: set[str] = set()
        # The rows of the small segments that we wrote, to merge them without reading.
        self._rows_we_wrote: dict[str, list[Row]] = {}
        self._shortener = Shortener()
        self._failed: set[int] | None = None
        self._writes_until_merge: float = 0
        self._rows, self._seconds = 0, 0.0
        self._tokens: dict[str, float] = {}

    def read(
        self, wanted: Mapping[bytes, bytes], max_age: float = 0, listed: Versions | None = None
    ) -> dict[bytes, bytes]:
        """Return the intact payloads of the `wanted` keys, each of which comes with its request.

        `listed` is what the folder held a moment ago, if the caller knows. Else a listing that is
        `max_age` seconds old will do.
        """
        listings = [] if listed is None else [listed]  # For the first attempt alone.

        def attempt() -> dict[bytes, bytes]:
            if listings:
                self._apply_listing(listings.pop())
            else:
                self._list(max_age)
            return self._search(wanted)

        found = self._retrying(attempt)
        if self._forbidden and len(found) < len(wanted):
            # Someone's paid work, not damage: computing it again would make a key ambiguous.
            raise StoreError(
                f"{self.path(min(self._forbidden))} may hold responses that this run needs, but "
                "you may not read it. Have its owner run chmod on it, or name another store: "
                "evalcache run --store STORE -- COMMAND"
            )
        return found

    def stored_since(self, keys: Collection[bytes], since: float) -> dict[bytes, float]:
        """Return the time of each of these keys' rows that is not older than `since`."""

        def attempt() -> dict[bytes, float]:
            self._list(max_age=math.inf)  # The caller has just read or written these keys.
            times: dict[bytes, float] = {}
            for group in self._candidates(set(key_prefixes(keys))):
                footer = self.footers[group.segment]
                if not (footer and footer.summary and footer.summary.newest < since):
                    origins = self._origins(group)
                    times |= {key: time_in(origins[key]) for key in origins.keys() & keys}
            return {key: time for key, time in times.items() if time >= since}

        return self._retrying(attempt)

    def refresh(self, max_age: float) -> None:
        self._retrying(lambda: self._list(max_age))

    def write(self, rows: Iterable[Row], about: bytes) -> dict[bytes, bytes]:
        """Store rows. The first writer of a key wins, so return the payloads that were there
        before.
        """
        earlier: dict[bytes, bytes] = {}
        shortener = self._shortener.copy()
        for part in segmentfuls(map(shortener.shortened, rows)):
            earlier |= self._publish(part, about, is_merge=False)
        self._shortener = shortener
        self._writes_until_merge -= 1
        try:
            self._merge(about)
        except TimeoutError:  # Other upkeep is at work.
            pass
        except (PermissionError, StoreError):  # Each new try would leave another copy.
            self._writes_until_merge = math.inf
        except (OSError, MemoryError):
            self._writes_until_merge = _TIERS[0][1]
        return earlier

    @property
    def failed(self) -> set[int]:
        """The keys whose calls have failed, by their first bytes."""
        if self._failed is None:
            self._failed = notes.failures(self._files, self.folder, self.versions)
        return self._failed

    @property
    def seconds_for_a_row(self) -> float:
        """How long a row took to compute, on average."""
        return self._seconds / self._rows if self._rows else 0

    @property
    def tokens_for_a_row(self) -> dict[str, float]:
        """The average over the rows whose tokens are stored beside their responses."""
        totals = self._tokens.copy()
        rows = totals.pop("rows", 0)
        return {name: max(0, count / rows) for name, count in totals.items()} if rows else {}

    def note_failures(self, keys: Iterable[bytes]) -> None:
        self.failed.update(key_prefixes(keys))
        notes.note_failures(self._files, self.folder, self.failed)

    def path(self, name: str) -> str:
        return f"{self._files.location}/{self.folder}/{name}"

    def _retrying(self, work: Callable[[], T]) -> T:
        """Do `work` again if upkeep has replaced a segment since it was listed."""
        missing: list[str] = []
        while True:
            try:
                return layout.retried(work)
            except FileNotFoundError as error:
                self.listed_at = -math.inf
                missing.append(str(error))
                if (repeats := missing.count(str(error))) > len(layout.RETRY_SECONDS):
                    raise
                if repeats > 1:
                    time.sleep(layout.RETRY_SECONDS[repeats - 1])

    def _list(self, max_age: float) -> None:
        if time.monotonic() - self.listed_at >= max_age:
            self._apply_listing(self._files.versions(self.folder))

    def _apply_listing(self, versions: Versions) -> None:
        if versions != self.versions or self._forbidden:
            for name in [n for n in self.footers if versions.get(n) != self.versions.get(n)]:
                self._drop_segment(name)
                self._shortener = Shortener()  # `rm` may have taken messages away.
            self._forbidden = set()

            def read(name: str) -> Footer | None:
                try:
                    return read_footer(self._files, f"{self.folder}/{name}", versions[name])
                except PermissionError:
                    self._forbidden.add(name)
                    return None

            new = layout.segment_names(versions.keys() - self.footers.keys())
            for name, footer in zip(new, self._files.each(read, new), strict=True):
                if name not in self._forbidden:
                    self._add_segment(name, versions[name], footer)
            self.versions = dict(versions)
        self.listed_at = time.monotonic()

    def _add_segment(self, name: str, version: str, footer: Footer | None) -> None:
        self.versions[name] = version
        self.footers[name] = footer
        self._tally(footer, 1)
        index, size = footer and footer.prefixes, ROW_GROUP_SIZE
        if index is None:
            self.damaged.add(name)
        self._groups[name] = [
            _Group(name, number, None if index is None else index[number * size :][:size])
            for number in range(footer.groups if footer else 0)
        ]
        self._unindexed += self._groups[name]

    def _drop_segment(self, name: str) -> None:
        for group in self._groups.pop(name):
            group.is_gone = True
        self._tally(self.footers.pop(name), -1)
        del self.versions[name]
        self._rows_we_wrote.pop(name, None)
        self.damaged.discard(name)

    def _tally(self, footer: Footer | None, sign: int) -> None:
        if footer and footer.summary:
            self._rows += sign * footer.rows
            self._seconds += sign * (footer.summary.seconds or 0)
            for name, count in (footer.summary.tokens or {}).items():
                self._tokens[name] = self._tokens.get(name, 0) + sign * count

    def _search(self, wanted: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        homes: dict[bytes, str] = {}
        for name, payloads in self._payloads(self._candidates(set(key_prefixes(wanted)))):
            for key in wanted.keys() & payloads.keys():
                if found.setdefault(key, payloads[key]) != payloads[key]:
                    paths = (f"{self.folder}/{each}" for each in (homes[key], name))
                    raise ambiguous(self._files, wanted[key], *paths)
                homes[key] = name
        return found

    def _candidates(self, prefixes: set[int]) -> list[_Group]:
        """Return the groups that may hold one of these keys."""
        index = self._groups_by_prefix
        _add_to_index(index, self._unindexed)
        self._unindexed = []
        found = {g for prefix in prefixes for g in index.get(prefix, ()) if not g.is_gone}
        for name in self.damaged:
            found.update(group for group in self._groups[name] if group.prefixes is None)
        return sorted(found, key=_PLACE)

    def _payloads(self, groups: list[_Group]) -> Iterator[tuple[str, dict[bytes, bytes]]]:
        for name, members in itertools.groupby(groups, _SEGMENT):
            unread = []
            for group in members:
                if cached := self._cached_groups.get(group):
                    yield name, cached
                else:
                    unread.append(group)
            if unread:
                with self._files.open(f"{self.folder}/{name}", self.versions[name]) as file:
                    segment = Segment(file)
                    yield from ((name, each) for g in unread for each in self._load(segment, g))

    def _load(self, segment: Segment, group: _Group) -> list[dict[bytes, bytes]]:
        rows = segment.read(group.number, ("key", "checksum", "payload"))
        intact = [(key, payload) for key, sum_, payload in rows if is_intact(key, sum_, payload)]
        if group.prefixes is not None and len(intact) < len(group.prefixes):
            self.damaged.add(group.segment)
            self.lost |= {*group.prefixes} - {*key_prefixes(key for key, _ in intact)}
        payloads = dict(intact)
        if len(payloads) < len(intact):  # `compact` keeps both answers to an ambiguous key.
            return [dict([pair]) for pair in intact]
        self._cached_groups.put(
            group, payloads, sum(map(len, payloads.values())) + 128 * len(payloads)
        )
        return [payloads]

    def _origins(self, group: _Group) -> dict[bytes, bytes]:
        if (origins := self._cached_groups.get((group, "origins"))) is None:
            name = group.segment
            with self._files.open(f"{self.folder}/{name}", self.versions[name]) as file:
                origins = dict(Segment(file).read(group.number, ("key", "origin")))
            self._cached_groups.put((group, "origins"), origins, 512 * len(origins))
        return origins

    def _publish(self, rows: list[Row], about: bytes, *, is_merge: bool) -> dict[bytes, bytes]:
        earlier: dict[bytes, bytes] = {}
        built: list[tuple[list[Row], Footer]] = []

        def build(versions: Versions) -> bytes | None:
            if not is_merge:
                self._apply_listing(versions)
                earlier.update(self._search({row.key: row.request for row in rows}))
            if not (new := [row for row in rows if row.key not in earlier]):
                return None
            data, footer = build_segment(new, about)
            built[:] = [(new, footer)]
            return data

        if published := self._retrying(lambda: self._files.publish(self.folder, build)):
            [(name, version)], [(new, footer)] = [published], built
            self._add_segment(name, version, footer)
            if footer.fullness < _TIERS[1][0]:
                self._rows_we_wrote[name] = new
        return earlier

    def _merge(self, about: bytes) -> None:
        """Keep the files few, so that a call costs the same however many came before it."""
        if self._writes_until_merge > 0:
            return
        least = 0.0
        for fullness, count in _TIERS:
            if len(self.footers) < count:
                return
            names = [
                name
                for name, footer in self.footers.items()
                if footer and least <= footer.fullness < fullness and name not in self.damaged
                if self._files.may_merge(self.folder, name)
            ]
            least = fullness
            if len(names) >= count:
                with self._files.exclusive(self.folder, wait=False):
                    self._apply_listing(
                        self._files.versions(self.folder)
                    )  # `rm` may have been here.
                    merged = [name for name in names if name in self.footers]
                    for part in segmentfuls(distinct(self._whole_rows(merged))):
                        self._publish(part, about, is_merge=True)
                    for name in set(merged) - self.damaged:
                        self._files.delete(f"{self.folder}/{name}")
                        self._drop_segment(name)

    def _whole_rows(self, names: list[str]) -> Iterator[Row]:
        """Yield the rows of these segments. Damaged segments are left for `verify --fix`."""
        for name in names:
            if name in self._rows_we_wrote:
                yield from self._rows_we_wrote[name]
                continue
            rows = list(
                found := Inspection(self._files, f"{self.folder}/{name}", self.versions[name])
            )
            if found.is_damaged:
                self.damaged.add(name)
            elif not found.gone:
                yield from rows


def _add_to_index(index: dict[int, tuple[_Group, ...]], groups: Iterable[_Group]) -> None:
    """File each group under the prefixes of its keys. Nearly all prefixes have just one group."""
    for group in groups:
        prefixes = group.prefixes or ()
        others = {p: [g for g in index[p] if not g.is_gone] for p in index.keys() & prefixes}
        index.update(dict.fromkeys(prefixes, (group,)))
        index.update({prefix: (*alive, group) for prefix, alive in others.items() if alive})


def ambiguous(files: Files, request: bytes, first: str, second: str) -> AmbiguousEntryError:
    """Return the error for a request that two segments answer differently."""
    return AmbiguousEntryError(
        f"The store holds two different responses to {describe_request(request)}, in "
        f"{files.location}/{first} and {files.location}/{second}. To combine stores, use "
        "`evalcache merge` and not a copy. To set both responses aside and have the request "
        f"computed again, run: {layout.command(files, 'verify --fix')}"
    )
