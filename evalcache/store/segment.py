"""One segment: a parquet file of rows that belong to one model and task."""

import array
import base64
import contextlib
import itertools
import mmap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.canonical import as_name, decode, encode_key, hasher
from evalcache.store.rows import PREFIX_SIZE, Row, key_prefixes

T = TypeVar("T")

ROW_GROUP_SIZE = 128
# No command holds more than a segment or two in memory, so these bound it.
SEGMENT_ROWS = 8192
SEGMENT_BYTES = 32 << 20
# What pyarrow raises on bytes that are not the parquet they claim to be. It raises the same when
# it cannot read them or is short of memory.
UNPARSED = (pa.ArrowException, OSError, ValueError, KeyError, TypeError, MemoryError, OverflowError)

_FOOTER = (b"evalcache.index", b"evalcache.clues", b"evalcache.about", b"evalcache.summary")
_SEAL_SIZE = 16
_ZSTD_LEVEL = 1
_PAGE_BYTES = 1 << 20
_new_footer_hash = hasher("footer").copy


class Summary(NamedTuple):
    """A segment's rows in brief, so that a listing reads only footers."""

    rows: int
    splits: dict[Any, int]
    model_names: list[str]
    verified: bool
    migrated: int
    oldest: float
    newest: float
    # What its rows took to compute. None in those of the first release.
    seconds: float | None
    # The tokens that are stored beside responses, and the number of `rows` that have them.
    tokens: dict[str, float] | None


class Footer(NamedTuple):
    """What a segment says of itself. A part that fails its seal is None."""

    # The first bytes of each row's key, so that a lookup reads no other rows.
    prefixes: memoryview | None
    # Two integers for each row.
    clues: Sequence[int] | None
    about: bytes | None
    summary: Summary | None
    rows: int
    groups: int
    # Before compression.
    size: int

    @property
    def is_whole(self) -> bool:
        return None not in self[:4]

    @property
    def key_starts(self) -> list[bytes]:
        """The same as `prefixes`, as bytes."""
        data = bytes(self.prefixes or b"")
        return [data[at : at + PREFIX_SIZE] for at in range(0, len(data), PREFIX_SIZE)]

    def may_hold(self, key_start: bytes) -> bool:
        return self.prefixes is None or key_start in bytes(self.prefixes)

    @property
    def fullness(self) -> float:
        return max(self.rows / SEGMENT_ROWS, self.size / SEGMENT_BYTES)


_SCHEMA = pa.schema(
    pa.field(name, pa.int64() if name == "draw" else pa.binary(), nullable=False)
    for name in Row._fields
)


def segmentfuls(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Cut rows into lists that fit a segment. A larger row gets one to itself."""
    part: list[Row] = []
    size = 0
    for row in rows:
        own = len(row.payload) + len(row.request)
        if part and (len(part) == SEGMENT_ROWS or size + own > SEGMENT_BYTES):
            yield part
            part, size = [], 0
        part.append(row)
        size += own
    if part:
        yield part


def build_segment(rows: Sequence[Row], about: bytes) -> tuple[bytes, Footer]:
    """Return the bytes of a segment that holds these rows, and its footer."""
    columns: dict[str, Sequence[Any]] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    table = pa.Table.from_arrays(list(map(_as_array, columns.values())), schema=_SCHEMA)
    summary = encode_key(_summarise(columns)._asdict(), "summary")
    parts = (bytes(key_prefixes(columns["key"])), b"".join(columns["clues"]), about, summary)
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
        # A page ends only between two batches, and a reader must unpack a whole page.
        write_batch_size=_rows_in_a_page(len(rows), table.nbytes),
    ) as writer:
        writer.write_table(table, row_group_size=ROW_GROUP_SIZE)
        writer.add_key_value_metadata(dict(zip(_FOOTER, map(_sealed, parts), strict=True)))
    groups = -(-len(rows) // ROW_GROUP_SIZE)
    return sink.getvalue().to_pybytes(), _footer(parts, len(rows), groups, table.nbytes)


def _rows_in_a_page(rows: int, size: int) -> int:
    return max(1, min(ROW_GROUP_SIZE, rows * _PAGE_BYTES // max(1, size)))


def _as_array(values: Sequence[Any]) -> Any:
    """Build a column from buffers, because `pa.array` would take half a second to import pandas."""
    if type(values[0]) is int:
        kind, buffers = pa.int64(), [array.array("q", values).tobytes()]
    else:
        ends = array.array("i", itertools.accumulate(map(len, values), initial=0))
        kind, buffers = pa.binary(), [ends.tobytes(), b"".join(values)]
    return pa.Array.from_buffers(kind, len(values), [None, *map(pa.py_buffer, buffers)])


def _summarise(columns: dict[str, Sequence[Any]]) -> Summary:
    origins = [(decode(o), n) for o, n in Counter(columns["origin"]).items() if o]
    origins.sort(key=lambda pair: pair[0]["time"])
    tokens: dict[str, float] = {}
    for origin, count in ((origin, count) for origin, count in origins if "tokens" in origin):
        for name, each in (origin["tokens"] | {"rows": 1}).items():
            tokens[name] = tokens.get(name, 0) + each * count
    return Summary(
        rows=len(columns["key"]),
        splits={decode(s) if s else "": n for s, n in Counter(columns["split"]).items()},
        model_names=list(dict.fromkeys(origin["model_name"] for origin, _ in origins)),
        verified=all(origin["verified"] for origin, _ in origins),
        migrated=sum(count for origin, count in origins if "migrated_from" in origin),
        oldest=origins[0][0]["time"] if origins else 0,
        newest=origins[-1][0]["time"] if origins else 0,
        seconds=sum(origin.get("seconds", 0) * count for origin, count in origins),
        tokens=tokens,
    )


class Segment:
    """A reader of one segment, which may be damaged anywhere.

    If it has no `footer`, the file is no segment at all.
    """

    def __init__(self, file: Any, *, check_pages: bool = False) -> None:
        # Page checks are off by default: they would condemn a whole page for one bad row.
        options = {
            "pre_buffer": False,
            "page_checksum_verification": check_pages,
            "buffer_size": _PAGE_BYTES,
        }
        self._parquet: Any = _unless_damaged(lambda: pq.ParquetFile(file, **options), 0)

    @property
    def footer(self) -> Footer | None:
        return self._parquet and _unless_damaged(self._read_footer, 0)

    def read(self, group: int, columns: Sequence[str]) -> list[tuple[Any, ...]]:
        """Return the rows of a group, unchecked, or none if it does not decode."""

        def rows() -> list[tuple[Any, ...]]:
            table = self._parquet.read_row_group(group, list(columns), use_threads=False)
            return list(zip(*(table.column(name).to_pylist() for name in columns), strict=False))

        if not self._parquet or group >= self._parquet.num_row_groups:
            return []
        return _unless_damaged(rows, self._parquet.metadata.row_group(group).total_byte_size) or []

    def read_some(
        self, group: int, places: Collection[int], columns: Sequence[str]
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the rows at these places of a group, with only a page of it in memory at a time."""
        if not self._parquet:
            return
        with contextlib.suppress(*UNPARSED):
            metadata = self._parquet.metadata.row_group(group)
            size = _rows_in_a_page(metadata.num_rows, metadata.total_byte_size)
            batches = self._parquet.iter_batches(size, [group], list(columns), use_threads=False)
            rows = (
                zip(*(batch[name].to_pylist() for name in columns), strict=True)
                for batch in batches
            )
            up_to_last = itertools.islice(itertools.chain.from_iterable(rows), max(places) + 1)
            yield from (row for at, row in enumerate(up_to_last) if at in places)

    def _read_footer(self) -> Footer | None:
        metadata = self._parquet.metadata
        if metadata.num_columns < len(Row._fields):
            return None
        parts = [_unsealed((metadata.metadata or {}).get(name)) for name in _FOOTER]
        groups = metadata.num_row_groups
        size = sum(metadata.row_group(group).total_byte_size for group in range(groups))
        return _footer(parts, metadata.num_rows, groups, size)


def _unless_damaged(parse: Callable[[], T], size: int) -> T | None:
    """Return None if the bytes make no sense. Raise if they could not be read or held."""
    try:
        return parse()
    except UNPARSED as error:
        if getattr(error, "errno", None):
            raise
        # A flipped bit can ask for any amount of memory, and the decoders word a lack of it in
        # their own ways. So see whether there really is enough.
        spare = 1 << 30 if isinstance(error, MemoryError) else 64 << 20
    try:
        mmap.mmap(-1, spare + (4 * size if 0 < size < 1 << 33 else 0)).close()
    except OSError as error:
        raise MemoryError from error
    return None


def _footer(parts: Sequence[bytes | None], rows: int, groups: int, size: int) -> Footer:
    index, clues, about, summary = parts
    if index is not None:  # Sealed, unlike parquet's own counts.
        rows = len(index) // PREFIX_SIZE
        groups = -(-rows // ROW_GROUP_SIZE)
    return Footer(
        None if index is None else memoryview(index).cast("Q"),
        None if clues is None else memoryview(clues).cast("I"),
        about,
        None if summary is None else _summary(decode(summary)),
        rows,
        groups,
        size,
    )


def _summary(fields: Any) -> Summary:
    stored = Summary(*map(fields.get, Summary._fields))
    splits = {as_name(split): count for split, count in stored.splits.items()}
    return stored._replace(splits=splits, model_names=list(map(as_name, stored.model_names)))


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
