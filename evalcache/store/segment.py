"""One segment: a parquet file of rows that belong to one model and task."""

import base64
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.canonical import hasher

ROW_GROUP_SIZE = 128
PREFIX_SIZE = 8
# What pyarrow raises on bytes that are not the parquet they claim to be.
DAMAGE = (pa.ArrowException, OSError, ValueError, KeyError, TypeError, MemoryError, OverflowError)

_INDEX, _ABOUT = b"evalcache.index", b"evalcache.about"
_SEAL_SIZE = 16
_ZSTD_LEVEL = 1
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


_SCHEMA = pa.schema(
    pa.field(name, pa.int64() if name == "draw" else pa.binary(), nullable=False)
    for name in Row._fields
)


def checksum(key: bytes, payload: bytes) -> bytes:
    return _new_row_hash().update(key).update(payload).digest()


def key_prefixes(keys: Sequence[bytes]) -> Sequence[int]:
    return _as_integers(_prefix_block(keys))


def build_segment(rows: Sequence[Row], about: bytes) -> bytes:
    columns = list(zip(*rows, strict=True))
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
        index = _prefix_block(columns[0])
        writer.add_key_value_metadata({_INDEX: _sealed(index), _ABOUT: _sealed(about)})
    return bytes(sink.getvalue())


class Segment:
    """Reads a segment that may be damaged anywhere. Opening it raises one of DAMAGE if fatally."""

    def __init__(self, file: Any, *, check_pages: bool = False) -> None:
        # Page checks are off by default: they would condemn a whole page for one bad row.
        self._parquet = pq.ParquetFile(
            file, pre_buffer=False, page_checksum_verification=check_pages
        )
        metadata = self._parquet.metadata
        self._footer = metadata.metadata or {}
        self.group_count: int = metadata.num_row_groups
        self.row_count: int = metadata.num_rows
        if metadata.num_columns < len(Row._fields):
            raise ValueError("not a segment")

    def about(self) -> bytes | None:
        return _unsealed(self._footer.get(_ABOUT))

    def index(self) -> Sequence[int] | None:
        """The first bytes of each row's key, from the footer, so a lookup reads no other rows."""
        block = _unsealed(self._footer.get(_INDEX))
        return None if block is None else _as_integers(block)

    def read(self, groups: Sequence[int], columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
        """The rows of these groups, unchecked. A group that does not decode is left out."""
        try:
            table = self._parquet.read_row_groups(groups, list(columns), use_threads=False)
            values = [table.column(name).to_pylist() for name in columns]
        except DAMAGE:
            if len(groups) > 1:
                for group in groups:
                    yield from self.read([group], columns)
        else:
            yield from zip(*values, strict=False)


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
