"""Writes records as JSONL, CSV or parquet, without holding them all."""

import contextlib
import csv
import itertools
import json
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.canonical import jsonable
from evalcache.errors import EvalcacheError
from evalcache.store.records import COLUMNS

Records = Iterable[dict[str, Any]]

_ALWAYS_JSON = ("choices", "params", "response")
_TYPES = {"draw": pa.int64(), "verified": pa.bool_(), "migrated": pa.bool_()}
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_PARQUET_BATCH_BYTES = 8 << 20


def export(records: Records, path: Path) -> int:
    """Returns the number of rows. The file appears whole or not at all."""
    write = _WRITERS.get(path.suffix.lower())
    if write is None:
        raise EvalcacheError(f"Name a file that ends in {', '.join(_WRITERS)}, not {path.name}.")
    counter = itertools.count()
    with whole_or_nothing(path) as temporary:
        write((record for record, _ in zip(records, counter, strict=False)), temporary)
    return next(counter)


@contextlib.contextmanager
def whole_or_nothing(path: Path) -> Iterator[Path]:
    """Yields a temporary file to write, which takes the path's place if all goes well."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise EvalcacheError(f"Cannot export to {path}: {error.strerror or error}.") from error


def _to_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=jsonable)
    except (ValueError, TypeError):
        return json.dumps(jsonable(value), ensure_ascii=False)


def _flat(records: Records) -> Iterator[dict[str, Any]]:
    for record in records:
        nested = [*_ALWAYS_JSON, *(() if isinstance(record["query"], str) else ["query"])]
        yield record | {name: _to_json(record[name]) for name in nested}


def _write_jsonl(records: Records, path: Path) -> None:
    # A lone surrogate becomes \udXXX, which is also its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(_to_json(record) + "\n" for record in records)


def _write_csv(records: Records, path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(COLUMNS)
        writer.writerows(map(_as_text_cell, record.values()) for record in _flat(records))


def _as_text_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + value.replace("\0", "\\x00")


def _write_parquet(records: Records, path: Path) -> None:
    schema = pa.schema((name, _TYPES.get(name, pa.string())) for name in COLUMNS)
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in _batches(_flat(records)):
            columns = [[_as_utf8(row[name]) for row in batch] for name in COLUMNS]
            writer.write_table(pa.table(columns, schema=schema))


def _batches(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    for first in rows:
        batch, size = [first], 0
        while size < _PARQUET_BATCH_BYTES and (row := next(rows, None)):
            batch.append(row)
            size += 1024 + sum(len(row[name]) for name in ("query", *_ALWAYS_JSON))
        yield batch


def _as_utf8(value: Any) -> Any:
    return value.encode("utf-8", "backslashreplace") if isinstance(value, str) else value


_WRITERS: dict[str, Callable[[Records, Path], None]] = {
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
}
