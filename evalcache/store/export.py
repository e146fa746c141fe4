"""Writes records as JSONL, CSV or parquet, without holding them all."""

import codecs
import csv
import functools
import io
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.atomic import whole_or_nothing
from evalcache.canonical import jsonable
from evalcache.errors import EvalcacheError
from evalcache.store.records import COLUMNS, Placed, records
from evalcache.store.rows import Row
from evalcache.workers import Workers, cores, processes

Records = Iterable[dict[str, Any]]
# Model ids and tasks, each with its rows. Those travel as MessagePack, as pickles would be slow.
_Batch = list[tuple[str, str | None, bytes]]

_ALWAYS_JSON = ("choices", "params", "response")
_TYPES = {"draw": pa.int64(), "verified": pa.bool_(), "migrated": pa.bool_()}
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_SCHEMA = pa.schema((name, _TYPES.get(name, pa.string())) for name in COLUMNS)
_BATCH_BYTES = 4 << 20
# Starting processes would take longer than rendering this many.
_ROWS_IN_PROCESS = 20_000
# The one process that reads and checks the rows keeps no more busy.
_MOST_WORKERS = 3
_REPEATED = ["model", "model_id", "task", "split", "method", "draw", "time"]
_pack_rows, _unpack_rows = msgspec.msgpack.encode, msgspec.msgpack.decode
_dump = functools.partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


def export(
    places: Iterable[Placed], path: Path, expected: int, advance: Callable[[int], None]
) -> int:
    """Write rows to a file, whole or not at all, and return their number.

    The file's ending chooses the format. `expected` is about how many rows will come.
    """
    if path.suffix.lower() not in _FORMATS:
        raise EvalcacheError(f"Name a file that ends in {', '.join(_FORMATS)}, not {path.name}.")
    render, write = _FORMATS[path.suffix.lower()]
    count = 1 if expected < _ROWS_IN_PROCESS else min(cores(), _MOST_WORKERS)
    rows = 0

    def parts(workers: Workers) -> Iterator[Any]:
        nonlocal rows
        for _, (size, part) in workers.map(_rendered, _batches(places), ahead=2):
            yield part
            rows += size
            advance(size)

    with (
        whole_or_nothing(path) as temporary,
        processes(render, count, "Allow the command more, and run it again.") as workers,
        temporary.open("wb") as file,
    ):
        write(parts(workers), file)
    return rows


def _batches(places: Iterable[Placed]) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for model_id, task, rows in places:
        part = []
        for row in rows:
            part.append(row)
            size += 1024 + len(row.request) + len(row.payload)
            if size >= _BATCH_BYTES:
                yield [*batch, (model_id, task, _pack_rows(part))]
                batch, part, size = [], [], 0
        batch.append((model_id, task, _pack_rows(part)))
    if size:
        yield batch


def _rendered(render: Callable[[Records], Any], batch: _Batch) -> tuple[int, Any]:
    parts = [
        (model_id, task, list(map(Row._make, _unpack_rows(rows)))) for model_id, task, rows in batch
    ]
    return sum(len(rows) for _, _, rows in parts), render(records(map(Placed._make, parts)))


def _to_json(value: Any) -> bytes:
    try:
        spelled = _dump(value, allow_nan=False, default=jsonable)
    except (ValueError, TypeError):  # It holds a NaN, or a dict whose keys JSON lacks.
        spelled = _dump(jsonable(value))
    return _as_utf8(spelled)  # A lone surrogate becomes \\udXXX, which is also its JSON escape.


def _as_utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _flat(found: Records) -> Iterator[dict[str, Any]]:
    """Yield the records with each nested value as the bytes of its JSON."""
    for record in found:
        for name in _ALWAYS_JSON if type(record["query"]) is str else (*_ALWAYS_JSON, "query"):
            record[name] = _to_json(record[name])
        yield record


def _as_jsonl(found: Records) -> bytes:
    return b"\n".join([*map(_to_json, found), b""])


def _as_csv(found: Records) -> bytes:
    return _csv_lines(map(_as_text_cell, record.values()) for record in _flat(found))


def _csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return _as_utf8(text.getvalue())


def _as_text_cell(value: Any) -> Any:
    value = value.decode() if type(value) is bytes else value
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + value.replace("\0", "\\x00")


def _as_table(found: Records) -> Any:
    columns = zip(*map(operator.itemgetter(*COLUMNS), _flat(found)), strict=True)
    return pa.table(list(map(_as_column, columns, _SCHEMA.types)), schema=_SCHEMA)


def _as_column(values: Sequence[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array([_as_utf8(v) if type(v) is str else v for v in values], kind)


def _write_csv(parts: Iterable[bytes], file: BinaryIO) -> None:
    file.writelines(itertools.chain([codecs.BOM_UTF8, _csv_lines([COLUMNS])], parts))


def _write_parquet(tables: Iterable[Any], file: BinaryIO) -> None:
    options = {"compression": "zstd", "use_dictionary": _REPEATED, "write_statistics": _REPEATED}
    with pq.ParquetWriter(file, _SCHEMA, **options) as writer, ThreadPoolExecutor(1) as compressor:
        writing = None  # Its thread must start after the workers, which may be forks.
        for table in tables:
            if writing:
                writing.result()
            writing = compressor.submit(writer.write_table, table)
        if writing:
            writing.result()


# Each format has a function that renders records as a part of the file, and one that joins parts.
_FORMATS: dict[str, tuple[Callable[[Records], Any], Callable[[Iterable[Any], BinaryIO], None]]] = {
    ".jsonl": (_as_jsonl, lambda parts, file: file.writelines(parts)),
    ".csv": (_as_csv, _write_csv),
    ".parquet": (_as_table, _write_parquet),
}
