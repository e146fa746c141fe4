"""A shelf for a run that asks for one response at a time."""

import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence

from evalcache.keys import Entry, ModelIdentity
from evalcache.store.files import Files
from evalcache.store.segment import key_prefixes
from evalcache.store.shelf import Replaced, Shelf, opened

# How long another job's responses may go unseen. A listing is a request to S3.
_LISTING_SECONDS = 5
_KEPT_BYTES = 256 << 20

_Rows = dict[int, list[tuple[bytes, bytes]]]


class IndexedShelf(Shelf):
    """Opens each footer once, and keeps the rows of the segments that it used last."""

    def __init__(self, files: Files, model: ModelIdentity, task: str) -> None:
        super().__init__(files, model, task)
        self._listing: list[str] = []
        self._listed_at = -math.inf
        self._known: set[str] = set()
        self._homes: dict[int, list[str]] = defaultdict(list)
        self._kept: OrderedDict[str, tuple[_Rows, int]] = OrderedDict()
        self._kept_bytes = 0

    def write(
        self, entries: Sequence[Entry], payloads: Sequence[bytes], source: str | None = None
    ) -> dict[bytes, bytes]:
        self._listed_at = -math.inf
        return super().write(entries, payloads, source)

    def _names(self) -> list[str]:
        if time.monotonic() - self._listed_at > _LISTING_SECONDS:
            self._listing, self._listed_at = super()._names(), time.monotonic()
        return self._listing

    def _search(self, names: Sequence[str], entries: Sequence[Entry]) -> dict[bytes, bytes]:
        listed = set(names)
        try:
            for name in listed - self._known:
                self._learn(name)
            prefixes = key_prefixes([entry.key for entry in entries])
            homes = {name for prefix in prefixes for name in self._homes.get(prefix, ())}
            return super()._search(sorted(homes & listed), entries)
        except Replaced:
            self._listed_at = -math.inf
            raise

    def _learn(self, name: str) -> None:
        path = f"{self._folder}/{name}"
        with opened(self._files, path) as segment:
            index = segment.index() if segment else None
            self.clues[path] = segment.sealed_clues() if segment else None
        for prefix in self._load(name) if index is None else index:
            self._homes[prefix].append(name)
        self._known.add(name)

    def _rows(self, name: str, prefixes: set[int] | None) -> Iterator[tuple[bytes, bytes]]:
        rows = self._load(name)
        return (row for prefix in prefixes or () for row in rows.get(prefix, ()))

    def _load(self, name: str) -> _Rows:
        if name not in self._kept:
            rows: _Rows = defaultdict(list)
            size = 0
            for key, payload in super()._rows(name, None):
                rows[key_prefixes([key])[0]].append((key, payload))
                size += len(payload)
            self._kept[name] = rows, size
            self._kept_bytes += size
            while self._kept_bytes > _KEPT_BYTES and len(self._kept) > 1:
                self._kept_bytes -= self._kept.popitem(last=False)[1][1]
        self._kept.move_to_end(name)
        return self._kept[name][0]
