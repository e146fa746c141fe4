"""Cuts a file into blocks of about a megabyte, which any process can parse on its own."""

import codecs
import dataclasses
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.errors import InputError
from evalcache.leaks.inputs.fields import CONTENT, Row, is_records, plain_name
from evalcache.leaks.inputs.shards import Documents, Shard
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.storage import check_not_utf16, reading
from evalcache.leaks.inputs.tables import read_table

BLOCK_BYTES = 1 << 20
LARGEST_JSON = 512 << 20
LONGEST_LINE = 256 << 20
_PARQUET_ROWS = 256
_decode_lines = msgspec.json.Decoder().decode_lines


@dataclasses.dataclass(frozen=True)
class Block:
    """Some consecutive rows of a file, as far as possible still unparsed."""

    source: Source
    # Lines of JSON or text as bytes, a list of rows, an Arrow table, or documents of tokens.
    data: Any
    # The number of bytes of the file that it covers, for the progress bar.
    size: int
    first_line: int = 1
    # In a text file, the end of the block before, as an item may run over several lines.
    overlap: bytes = b""
    # Whether it holds the members of a JSON object other than its list of rows. They are searched,
    # but do not count as a row.
    is_json_wrapper: bool = False

    def count(self) -> int:
        """Return the number of rows, without parsing them."""
        if isinstance(self.data, bytes):
            return sum(1 for line in self.data.splitlines() if line.strip())
        if isinstance(self.data, Documents):
            return len(self.data.bounds) - 1
        return len(self.data)

    def rows(self) -> list[Row]:
        """Parse the rows. A bare text becomes `{"text": ...}`, and a list `{"messages": ...}`."""
        if isinstance(self.data, pa.Table):
            with reading(self.source.path):
                return list(self.data.to_pylist())
        if self.source.format == "text":
            return [{"text": line} for line in self.lines()]
        values = self._parse_lines() if isinstance(self.data, bytes) else self.data
        return values if set(map(type, values)) <= {dict} else list(map(_as_row, values))

    def lines(self, data: bytes | None = None) -> list[str]:
        """Decode the lines that are not blank, of the block or of `data`."""
        data = self.data if data is None else data
        check_not_utf16(self.source.path, data)
        with reading(self.source.path):
            return [line.decode() for line in data.splitlines() if line.strip()]

    def _parse_lines(self) -> list[Any]:
        try:
            values = _decode_lines(self.data)
        # In an old msgspec, DecodeError is not a ValueError.
        except (msgspec.DecodeError, ValueError, RecursionError):
            values = []
        line_count = _count_newlines(self.data) + (0 if self.data.endswith(b"\n") else 1)
        if len(values) != line_count:
            # A line is blank, has two values, or is invalid. `json` tells which line is wrong, and
            # it accepts the NaN and lone surrogates that Python writes.
            numbered = enumerate(self.data.splitlines(), self.first_line)
            return [
                _parse_json(self.source, line, number) for number, line in numbered if line.strip()
            ]
        return values


def _count_newlines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _as_row(value: Any) -> Row:
    if isinstance(value, dict):
        return value
    return {"messages" if isinstance(value, list) else "text": value}


def _parse_json(source: Source, data: bytes, first_line: int) -> Any:
    check_not_utf16(source.path, data)
    try:
        with reading(source.path):
            return json.loads(data.decode("utf-8-sig"), strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"Line {line:,} of {source.path} is not valid JSON: {error.msg}. Mend or remove it."
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read line {first_line:,} of {source.path}: {error}.") from error


def read_blocks(
    source: Source, expected: Collection[str] = (), overlap: int = 0
) -> Iterator[Block]:
    """Yield the blocks of a file of any format.

    `expected` has field names that help to find a table's header. In a text file, each block
    repeats the last `overlap` bytes of the one before.
    """
    if isinstance(source, Shard):
        for documents in source.documents(BLOCK_BYTES):
            yield Block(source, documents, documents.tokens.nbytes)
    elif source.format in ("csv", "tsv"):
        yield from _table_blocks(source, expected)
    elif source.format == "code":
        yield Block(source, _read_source_code(source), source.stamp.size)
    elif source.format in ("parquet", "arrow"):
        yield from _columnar_blocks(source)
    elif is_one_json_value(source):
        yield from _json_blocks(source)
    else:
        yield from _line_blocks(source, overlap if source.format == "text" else 0)


def read_rows(source: Source, expected: Collection[str] = ()) -> list[Row]:
    """Read all the rows of a file into memory."""
    if source.format == "tokens":
        raise InputError(f"{source.path} holds tokens, where rows are needed.")
    blocks = (block for block in read_blocks(source, expected) if not block.is_json_wrapper)
    return [row for block in blocks for row in block.rows()]


def _read_source_code(source: Source) -> list[str]:
    """Return a source file's text as one row, or no row if it is empty."""
    with source.open() as (stream, _):
        data = stream.read(LONGEST_LINE + 1)
        if len(data) > LONGEST_LINE:
            raise InputError(
                f"{source.path} is one document of over {LONGEST_LINE >> 20} MB. Split it, or "
                "leave it unchecked with: --exclude GLOB"
            )
        check_not_utf16(source.path, data)
        return [data.decode("utf-8-sig")] if data.strip() else []


def _line_blocks(source: Source, overlap: int) -> Iterator[Block]:
    with source.open() as (stream, file):
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        line, done, before = 1, 0, b""
        while data := stream.read(BLOCK_BYTES):
            rest = stream.readline(LONGEST_LINE)
            data += rest
            if len(rest) == LONGEST_LINE:
                raise InputError(
                    f"{source.path} has a line of over {LONGEST_LINE >> 20} MB. Split it into rows."
                )
            yield Block(source, data, file.tell() - done, line, before)
            line, done = line + _count_newlines(data), file.tell()
            before = data[-overlap:].decode(errors="ignore").encode() if overlap else b""


def is_one_json_value(source: Source) -> bool:
    """Return whether a file is one JSON value, and not JSON Lines."""
    return source.format in ("json", "jsonl") and not _has_a_value_on_each_line(source)


def _has_a_value_on_each_line(source: Source) -> bool:
    """Judge by the content, as people name both layouts `.json` and both `.jsonl`."""
    with source.open() as (stream, _):
        start = stream.read(BLOCK_BYTES) + stream.readline(LONGEST_LINE)
        first, *others = start.removeprefix(codecs.BOM_UTF8).strip().splitlines() or [b"{}"]
        if not (others or stream.peek(1).strip()):
            return source.format == "jsonl" and not first.startswith(b"[")
    try:
        _parse_json(source, first, 1)
    except InputError:
        return source.format == "jsonl" and first.strip() not in (b"[", b"{")
    return True


def read_json_value(source: Source) -> tuple[Any, int]:
    """Return a file's one JSON value, and the file's size when decompressed."""
    with source.open() as (stream, _):
        data = stream.read(LARGEST_JSON + 1)
    if len(data) > LARGEST_JSON:
        raise InputError(
            f"{source.path} is one JSON value of over {LARGEST_JSON >> 20} MB, which cannot be "
            "streamed. Convert it with: jq -c '.[]' FILE > FILE.jsonl"
        )
    return _parse_json(source, data, 1) if data.strip() else [], len(data)


class JsonFile(NamedTuple):
    """A file's one JSON value, the list of rows in that value, and its decompressed size."""

    value: Any
    rows: list[Any]
    size: int


def read_json(source: Source) -> JsonFile:
    """Read a file that is one JSON value, and find its rows."""
    value, size = read_json_value(source)
    rows = _rows_in(source, value) if isinstance(value, dict) else value
    return JsonFile(value, rows if isinstance(rows, list) else [rows], size)


def _json_blocks(source: Source) -> Iterator[Block]:
    value, rows, size = read_json(source)
    step = max(1, len(rows) * BLOCK_BYTES // max(size, 1))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        yield Block(source, part, source.stamp.size * len(part) // len(rows))
    if isinstance(value, dict) and any(member is rows for member in value.values()):
        rest = {name: member for name, member in value.items() if member is not rows}
        yield Block(source, [rest], 0, is_json_wrapper=True)


def _rows_in(source: Source, wrapper: dict[str, Any]) -> list[Any]:
    """Return the one list of rows in a JSON object, or the object itself as the only row."""
    has_rows = any(is_records(v) and plain_name(k) not in CONTENT for k, v in wrapper.items())
    has_text = any(plain_name(k) in CONTENT and not isinstance(v, dict) for k, v in wrapper.items())
    if has_text and not has_rows:
        is_columns = all(
            isinstance(v, list) and not any(isinstance(m, dict) for m in v)
            for v in wrapper.values()
        )
        if not is_columns:
            return [wrapper]
    lists = {name: value for name, value in wrapper.items() if isinstance(value, list)}
    tables = {n: rows for n, rows in lists.items() if rows and isinstance(rows[0], dict)} or lists
    if len(tables) == 1:
        return next(iter(tables.values()))
    if not tables and not any(isinstance(value, dict) for value in wrapper.values()):
        return [wrapper]
    raise InputError(
        f"{source.path} is an object with no single list of rows; it has "
        f"{', '.join(list(wrapper)[:5])}. Save the rows as a JSON list, or one on each line."
    )


def _table_blocks(source: Source, expected: Collection[str]) -> Iterator[Block]:
    group, size, done, position = [], 0, 0, 0
    for row, text, position in read_table(source, expected):
        if row is not None:
            group.append(row)
        size += len(text)
        if size >= BLOCK_BYTES and group:
            yield Block(source, group, position - done)
            group, size, done = [], 0, position
    if group:
        yield Block(source, group, position - done)


def is_arrow_file(file: Any) -> bool:
    """Tell Arrow's file format from its stream format, which `datasets` saves."""
    return bool(file.peek(6).startswith(b"ARROW1"))


def _columnar_blocks(source: Source) -> Iterator[Block]:
    with source.open() as (file, _):
        batches = _parquet_batches(file) if source.format == "parquet" else _arrow_batches(file)
        done = 0
        for first in batches:
            group, size = [first], first.nbytes
            while size < BLOCK_BYTES and (batch := next(batches, None)) is not None:
                group.append(batch)
                size += batch.nbytes
            position = max(done, file.tell())
            yield Block(source, pa.Table.from_batches(group), position - done)
            done = position


def _parquet_batches(file: Any) -> Iterator[Any]:
    table = pq.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    size = max(sum(group.total_byte_size for group in groups), 1)
    # Repeated values are stored once, so only a batch that is read shows its real size.
    rows = min(max(table.metadata.num_rows * BLOCK_BYTES // size, 1), _PARQUET_ROWS)
    yield from table.iter_batches(rows, use_threads=False)


def _arrow_batches(file: Any) -> Iterator[Any]:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    if is_arrow_file(file):
        reader = pa.ipc.open_file(file, options=options)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file, options=options)
    for batch in batches:
        step = max(1, len(batch) * BLOCK_BYTES // max(batch.nbytes, 1))
        # `take` copies. A slice would be pickled with its whole batch when sent to a worker.
        for start in range(0, len(batch), step):
            yield batch.take(np.arange(start, min(start + step, len(batch))))
