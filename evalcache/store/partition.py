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

_KEPT_BYTES = 64 << 20
# A few lookups go through the footers. For more, a table of all keys is worth its memory.
_SCANS = 4
# A writer merges the segments that are less full than this, once there are that many. Each row is
# thus written four times at most, and checkpoints of 256 rows are seldom touched.
_TIERS = ((1 / 512, 16), (1 / 32, 16), (1 / 2, 64))
_SEGMENT, _PLACE = attrgetter("segment"), attrgetter("segment", "number")


@dataclasses.dataclass(eq=False)
class _Group:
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
        self.kept = LruCache[dict[bytes, bytes]](_KEPT_BYTES)

    def __getitem__(self, folder: str) -> "Partition":
        return self.opened.get(folder) or self.opened.setdefault(folder, Partition(self, folder))


class Partition:
    """Segments are immutable, so each footer is read once, and a listing shows what is new."""

    def __init__(self, store: Partitions, folder: str) -> None:
        self.folder = folder
        self.listed_at = -math.inf
        self.versions: dict[str, str] = {}
        # None for a file that is no segment.
        self.footers: dict[str, Footer | None] = {}
        self.damaged: set[str] = set()
        # The keys that damaged segments list and do not give, by their first bytes.
        self.lost: set[int] = set()
        self._files, self._kept = store.files, store.kept
        self._groups: dict[str, list[_Group]] = {}
        self._homes: dict[int, tuple[_Group, ...]] | None = None
        self._searches = 0
        self._forbidden: set[str] = set()
        # The rows of the small segments that we wrote, to merge them without reading.
        self._own: dict[str, list[Row]] = {}
        self._shortener = Shortener()
        self._failed: set[int] | None = None
        self._writes_until_merge: float = 0
        self._rows, self._seconds = 0, 0.0
        self._tokens: dict[str, float] = {}

    def read(
        self, wanted: Mapping[bytes, bytes], max_age: float = 0, listed: Versions | None = None
    ) -> dict[bytes, bytes]:
        """The intact payloads of these keys, each of which comes with its request.

        `listed` is what the folder held a moment ago, if the caller knows.
        """
        listings = [] if listed is None else [listed]  # For the first attempt alone.

        def attempt() -> dict[bytes, bytes]:
            if listings:
                self._see(listings.pop())
            else:
                self._list(max_age)
            return self._search(wanted)

        found = self._persistently(attempt)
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

        return self._persistently(attempt)

    def refresh(self, max_age: float) -> None:
        self._persistently(lambda: self._list(max_age))

    def write(self, rows: Iterable[Row], about: bytes) -> dict[bytes, bytes]:
        """Store rows. The first writer of a key wins: returns the payloads that were there."""
        earlier: dict[bytes, bytes] = {}
        shortener = self._shortener.copy()
        for part in segmentfuls(map(shortener.shortened, rows)):
            earlier |= self._publish(part, about, all_of_them=False)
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
        """On average."""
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

    def _persistently(self, work: Callable[[], T]) -> T:
        """Upkeep may replace a segment after we listed it. It publishes the successor first."""
        missing: list[str] = []
        while True:
            try:
                return layout.retried(work)
            except FileNotFoundError as error:
                self.listed_at = -math.inf
                missing.append(str(error))
                if (repeats := missing.count(str(error))) > len(layout.RETRY_SECONDS):
                    raise
                time.sleep(layout.RETRY_SECONDS[repeats - 1] * (repeats > 1))

    def _list(self, max_age: float) -> None:
        if time.monotonic() - self.listed_at >= max_age:
            self._see(self._files.versions(self.folder))

    def _see(self, versions: Versions) -> None:
        if versions != self.versions or self._forbidden:
            for name in [n for n in self.footers if versions.get(n) != self.versions.get(n)]:
                self._forget(name)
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
                    self._learn(name, versions[name], footer)
            self.versions = dict(versions)
        self.listed_at = time.monotonic()

    def _learn(self, name: str, version: str, footer: Footer | None) -> None:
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
        if self._homes is not None:
            _file_under(self._homes, self._groups[name])

    def _forget(self, name: str) -> None:
        for group in self._groups.pop(name):
            group.is_gone = True
        self._tally(self.footers.pop(name), -1)
        del self.versions[name]
        self._own.pop(name, None)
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
        """The groups that may hold one of these keys."""
        self._searches += 1
        if self._searches <= _SCANS:
            groups = self._all_groups()
            return [g for g in groups if g.prefixes is None or not prefixes.isdisjoint(g.prefixes)]
        if self._homes is None:
            _file_under(homes := dict[int, tuple[_Group, ...]](), self._all_groups())
            self._homes = homes
        found = {g for prefix in prefixes for g in self._homes.get(prefix, ()) if not g.is_gone}
        for name in self.damaged:
            found.update(group for group in self._groups[name] if group.prefixes is None)
        return sorted(found, key=_PLACE)

    def _all_groups(self) -> Iterable[_Group]:
        return itertools.chain.from_iterable(self._groups.values())

    def _payloads(self, groups: list[_Group]) -> Iterator[tuple[str, dict[bytes, bytes]]]:
        for name, members in itertools.groupby(groups, _SEGMENT):
            unread = []
            for group in members:
                if kept := self._kept.get(group):
                    yield name, kept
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
        self._kept.put(group, payloads, sum(map(len, payloads.values())) + 128 * len(payloads))
        return [payloads]

    def _origins(self, group: _Group) -> dict[bytes, bytes]:
        if (origins := self._kept.get((group, "origins"))) is None:
            name = group.segment
            with self._files.open(f"{self.folder}/{name}", self.versions[name]) as file:
                origins = dict(Segment(file).read(group.number, ("key", "origin")))
            self._kept.put((group, "origins"), origins, 512 * len(origins))
        return origins

    def _publish(self, rows: list[Row], about: bytes, *, all_of_them: bool) -> dict[bytes, bytes]:
        earlier: dict[bytes, bytes] = {}
        built: list[tuple[list[Row], Footer]] = []

        def build(versions: Versions) -> bytes | None:
            if not all_of_them:
                self._see(versions)
                earlier.update(self._search({row.key: row.request for row in rows}))
            if not (new := [row for row in rows if row.key not in earlier]):
                return None
            data, footer = build_segment(new, about)
            built[:] = [(new, footer)]
            return data

        if published := self._persistently(lambda: self._files.publish(self.folder, build)):
            [(name, version)], [(new, footer)] = [published], built
            self._learn(name, version, footer)
            if footer.fullness < _TIERS[1][0]:
                self._own[name] = new
        return earlier

    def _merge(self, about: bytes) -> None:
        """Keep the files few, so that a call costs the same however many came before it."""
        least = 0.0
        for fullness, count in _TIERS if self._writes_until_merge <= 0 else ():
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
                    self._see(self._files.versions(self.folder))  # `rm` may have been here.
                    merged = [name for name in names if name in self.footers]
                    for part in segmentfuls(distinct(self._whole_rows(merged))):
                        self._publish(part, about, all_of_them=True)
                    for name in set(merged) - self.damaged:
                        self._files.delete(f"{self.folder}/{name}")
                        self._forget(name)

    def _whole_rows(self, names: list[str]) -> Iterator[Row]:
        """Damaged segments are left for `verify --fix`."""
        for name in names:
            if name in self._own:
                yield from self._own[name]
                continue
            rows = list(
                found := Inspection(self._files, f"{self.folder}/{name}", self.versions[name])
            )
            if found.is_damaged:
                self.damaged.add(name)
            elif not found.gone:
                yield from rows


def _file_under(homes: dict[int, tuple[_Group, ...]], groups: Iterable[_Group]) -> None:
    for group in groups:
        prefixes = group.prefixes or ()
        others = {p: [g for g in homes[p] if not g.is_gone] for p in homes.keys() & prefixes}
        homes.update(dict.fromkeys(prefixes, (group,)))
        homes.update({prefix: (*alive, group) for prefix, alive in others.items() if alive})


def ambiguous(files: Files, request: bytes, first: str, second: str) -> AmbiguousEntryError:
    return AmbiguousEntryError(
        f"The store holds two different responses to {describe_request(request)}, in "
        f"{files.location}/{first} and {files.location}/{second}. To combine stores, use "
        "`evalcache merge` and not a copy. To set both responses aside and have the request "
        f"computed again, run: {layout.command(files, 'verify --fix')}"
    )
