"""Writes records as JSONL, CSV or parquet, without holding them all."""

import contextlib
import csv
import functools
import itertools
import json
import math
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.canonical import Described, jsonable
from evalcache.errors import EvalcacheError
from evalcache.store.records import COLUMNS

Records = Iterable[dict[str, Any]]

_ALWAYS_JSON = ("choices", "params", "response")
_TYPES = {"draw": pa.int64(), "verified": pa.bool_(), "migrated": pa.bool_()}
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_PARQUET_BATCH_BYTES = 8 << 20
_REPEATED = ["model", "model_id", "task", "split", "method", "draw", "time"]
_encode_json = msgspec.json.Encoder().encode
_dump = functools.partial(json.dumps, ensure_ascii=False, separators=(",", ":"))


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


def _to_json(value: Any) -> bytes:
    if _is_ordinary(value):
        with contextlib.suppress(UnicodeEncodeError, TypeError):
            return _encode_json(value)
    try:
        spelled = _dump(value, allow_nan=False, default=jsonable)
    except (ValueError, TypeError):
        spelled = _dump(jsonable(value))
    return _as_utf8(spelled)  # A lone surrogate becomes \\udXXX, which is also its JSON escape.


def _is_ordinary(value: Any) -> bool:
    """msgspec is ten times as fast, but writes NaN as null and a Described as any dataclass."""
    if (kind := type(value)) is dict:
        return all(map(_is_ordinary, value.values()))
    if kind is list or kind is tuple:
        if value and type(value[0]) in (int, float):
            with contextlib.suppress(TypeError, OverflowError):
                return math.isfinite(sum(value))
        return all(map(_is_ordinary, value))
    return math.isfinite(value) if kind is float else kind is not Described


def _as_utf8(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def _flat(records: Records) -> Iterator[dict[str, Any]]:
    """Nested values become the bytes of their JSON."""
    for record in records:
        for name in _ALWAYS_JSON if type(record["query"]) is str else (*_ALWAYS_JSON, "query"):
            record[name] = _to_json(record[name])
        yield record


def _write_jsonl(records: Records, path: Path) -> None:
    with path.open("wb", buffering=1 << 20) as file:
        file.writelines(_to_json(record) + b"\n" for record in records)


def _write_csv(records: Records, path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_ALL)
        writer.writerow(COLUMNS)
        writer.writerows(map(_as_text_cell, record.values()) for record in _flat(records))


def _as_text_cell(value: Any) -> Any:
    value = value.decode() if type(value) is bytes else value
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    return ("'" if is_formula else "") + value.replace("\0", "\\x00")


def _write_parquet(records: Records, path: Path) -> None:
    schema = pa.schema((name, _TYPES.get(name, pa.string())) for name in COLUMNS)
    options = {"compression": "zstd", "use_dictionary": _REPEATED, "write_statistics": _REPEATED}
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, **options) as writer,
        ThreadPoolExecutor(1) as compressor,
    ):
        writing = compressor.submit(lambda: None)
        for batch in _batches(_flat(records)):
            columns = zip(*map(operator.itemgetter(*COLUMNS), batch), strict=True)
            table = pa.table(list(map(_as_column, columns, schema.types)), schema=schema)
            writing.result()
            writing = compressor.submit(writer.write_table, table)
        writing.result()


def _batches(rows: Iterator[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += 1024 + len(row["query"]) + len(row["params"]) + len(row["response"])
        if size >= _PARQUET_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _as_column(values: Sequence[Any], kind: Any) -> Any:
    try:
        return pa.array(values, kind)
    except UnicodeEncodeError:
        return pa.array([_as_utf8(v) if type(v) is str else v for v in values], kind)


_WRITERS: dict[str, Callable[[Records, Path], None]] = {
    ".jsonl": _write_jsonl,
    ".csv": _write_csv,
    ".parquet": _write_parquet,
}
