"""One segment: a parquet file of rows that belong to one model and task."""

import base64
import os
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.canonical import decode, encode_key, hasher
from evalcache.keys import Entry

ROW_GROUP_SIZE = 128
SEGMENT_ROWS = 8192
PREFIX_SIZE = 8
# What pyarrow raises on bytes that are not the parquet they claim to be.
DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, TypeError, MemoryError, OverflowError)

_INDEX, _ABOUT = b"evalcache.index", b"evalcache.about"
_CLUES, _SUMMARY = b"evalcache.clues", b"evalcache.summary"
_THRIFT_VALUE = re.compile(rb"\x18[\x80-\xff]*[\x00-\x7f]")
_SEAL_SIZE = 16
_ZSTD_LEVEL = 1
_pack_clues = struct.Struct("<II").pack
_new_row_hash = hasher("row").copy
_new_footer_hash = hasher("footer").copy


class Row(NamedTuple):
    key: bytes
    checksum: bytes
    payload: bytes
    request: bytes
    draw: int
    split: bytes
    origin: bytes
    clues: bytes


# The last five fields of a row that has lost them.
NO_CONTEXT = (b"", 0, b"", b"", bytes(8))


class Summary(NamedTuple):
    """A segment's rows in brief, so that a listing reads only footers."""

    rows: int
    splits: dict[str, int]
    model_names: list[str]
    verified: bool
    migrated: int
    oldest: float
    newest: float


_SCHEMA = pa.schema(
    pa.field(name, pa.int64() if name == "draw" else pa.binary(), nullable=False)
    for name in Row._fields
)


def checksum(key: bytes, payload: bytes) -> bytes:
    return _new_row_hash().update(key).update(payload).digest()


def key_prefixes(keys: Sequence[bytes]) -> Sequence[int]:
    return _as_integers(_prefix_block(keys))


def build_segment(rows: Sequence[Row], about: bytes) -> bytes:
    columns: dict[str, Sequence[Any]] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        _SCHEMA,
        compression=dict.fromkeys(("payload", "request", "origin", "draw"), "zstd"),
        compression_level=dict.fromkeys(("payload", "request"), _ZSTD_LEVEL),
        use_dictionary=["split", "origin"],
        write_statistics=False,
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.write_table(pa.table(columns, schema=_SCHEMA), row_group_size=ROW_GROUP_SIZE)
        footer = {
            _INDEX: _prefix_block(columns["key"]),
            _CLUES: b"".join(columns["clues"]),
            _ABOUT: about,
            _SUMMARY: encode_key(_summarise(columns)._asdict(), "summary"),
        }
        writer.add_key_value_metadata({name: _sealed(data) for name, data in footer.items()})
    return bytes(sink.getvalue())


def clues_of(entry: Entry) -> bytes:
    """Four bytes for the query and four for its place in the data. A collision costs only time."""
    query = entry.query
    text = query.encode(errors="replace") if isinstance(query, str) else encode_key(query, "query")
    place = f"{entry.task}\0{entry.split}\0{entry.place}".encode(errors="replace")
    return _pack_clues(zlib.crc32(text), zlib.crc32(place))


def _summarise(columns: dict[str, Sequence[Any]]) -> Summary:
    origins = [(decode(o), n) for o, n in Counter(columns["origin"]).items() if o]
    origins.sort(key=lambda pair: pair[0]["time"])
    return Summary(
        rows=len(columns["key"]),
        splits={decode(s) if s else "": n for s, n in Counter(columns["split"]).items()},
        model_names=list(dict.fromkeys(origin["model_name"] for origin, _ in origins)),
        verified=all(origin["verified"] for origin, _ in origins),
        migrated=sum(count for origin, count in origins if "migrated_from" in origin),
        oldest=origins[0][0]["time"] if origins else 0,
        newest=origins[-1][0]["time"] if origins else 0,
    )


class Segment:
    """Reads a segment that may be damaged anywhere. Opening it raises one of DAMAGE if fatally."""

    def __init__(self, file: Any, *, check_pages: bool = False) -> None:
        # Page checks are off by default: they would condemn a whole page for one bad row.
        self._parquet = pq.ParquetFile(
            file, pre_buffer=False, page_checksum_verification=check_pages
        )
        metadata = self._parquet.metadata
        self._footer: dict[bytes, bytes] = metadata.metadata or {}
        self.group_count: int = metadata.num_row_groups
        self.row_count: int = metadata.num_rows
        if metadata.num_columns < len(Row._fields):
            raise ValueError("not a segment")

    def about(self) -> bytes | None:
        return _unsealed(self._footer.get(_ABOUT))

    def summary(self) -> Summary | None:
        encoded = _unsealed(self._footer.get(_SUMMARY))
        return None if encoded is None else Summary(*map(decode(encoded).get, Summary._fields))

    def sealed_clues(self) -> bytes | None:
        return self._footer.get(_CLUES)

    def may_hold(self, key_start: bytes) -> bool:
        block = _unsealed(self._footer.get(_INDEX))
        return block is None or key_start in block

    def index(self) -> Sequence[int] | None:
        """The first bytes of each row's key, from the footer, so a lookup reads no other rows."""
        block = _unsealed(self._footer.get(_INDEX))
        return None if block is None else _as_integers(block)

    def read(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """The rows of these groups, unchecked. A group that does not decode is left out."""
        try:
            table = self._parquet.read_row_groups(list(groups), list(columns), use_threads=False)
            values = [table.column(name).to_pylist() for name in columns]
        except DAMAGE:
            if len(groups) > 1:
                for group in groups:
                    yield from self.read([group], columns)
        else:
            yield from zip(*values, strict=False)


def rules_out(file: Any, prefixes: set[int]) -> bytes | None:
    """A segment's sealed clues, if its index is intact and lists none of these keys.

    Most segments hold no wanted key, and parsing a footer takes three times as long as this.
    """
    file.seek(-8, os.SEEK_END)
    size = int.from_bytes(file.read(4), "little")
    file.seek(-8 - size, os.SEEK_END)
    footer = file.read(size)
    block = _unsealed(_footer_entry(footer, _INDEX))
    is_unwanted = block is not None and prefixes.isdisjoint(_as_integers(block))
    return _footer_entry(footer, _CLUES) if is_unwanted else None


def _footer_entry(footer: bytes, name: bytes) -> bytes | None:
    # In Thrift the name is followed by a field mark, a varint length, the text and a zero.
    start = _THRIFT_VALUE.match(footer, footer.rfind(name) + len(name))
    return footer[start.end() : footer.find(0, start.end())] if start else None


def open_clues(sealed: bytes | None) -> Sequence[int] | None:
    """Two integers for each row."""
    block = _unsealed(sealed)
    return None if block is None else memoryview(block).cast("I")


def is_intact(key: object, stored_checksum: object, payload: object) -> bool:
    return (
        isinstance(key, bytes)
        and isinstance(payload, bytes)
        and len(key) == 32
        and checksum(key, payload) == stored_checksum
    )


def _prefix_block(keys: Sequence[bytes]) -> bytes:
    return b"".join([key[:PREFIX_SIZE] for key in keys])


def _as_integers(block: bytes) -> Sequence[int]:
    return memoryview(block).cast("Q")


def _seal(data: bytes) -> bytes:
    return _new_footer_hash().update(data).digest(_SEAL_SIZE)


def _sealed(data: bytes) -> bytes:
    # Base64, because other parquet readers expect text in the footer.
    return base64.b64encode(_seal(data) + data)


def _unsealed(text: bytes | None) -> bytes | None:
    try:
        raw = base64.b64decode(text or b"")
    except ValueError:
        return None
    data = raw[_SEAL_SIZE:]
    return data if raw[:_SEAL_SIZE] == _seal(data) else None
