"""`--write-clean FILE`: writes the training rows that leak nothing to one file, unchanged.

`clean_folder` uses the same writers for each of its files.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.atomic import whole_or_nothing
from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs import storage, token_files
from evalcache.leaks.inputs.blocks import Block, is_arrow_file, read_blocks
from evalcache.leaks.inputs.shards import Shard
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.tables import UNNAMED
from evalcache.leaks.inputs.training_texts import TrainingReader
from evalcache.leaks.matching.scan_result import ScanResult
from evalcache.terminal import tracked


class FilteredBlock(NamedTuple):
    """A block of training data, and for each of its rows whether it stays."""

    block: Block
    kept: list[bool]


def is_folder(path: str) -> bool:
    """Return whether the path after `--write-clean` means a folder, and not a file."""
    if storage.is_remote(path):
        raise EvalcacheError("--write-clean writes to this machine. Name a local file or folder.")
    return path.endswith(("/", os.sep)) or Path(path).is_dir() or not Path(path).suffix


def check_target(path: str, train: Sequence[Source], inputs: Collection[str]) -> Source:
    """Return the file to write. Refuse an input, or a format that cannot hold the rows."""
    target = Source.of(path)
    shards = [source for source in train if isinstance(source, Shard)]
    if not target or _kind(target) not in _writable_kinds(train, shards):
        ending = (
            "like all the training files" if shards else "in .jsonl, or like all the training files"
        )
        raise EvalcacheError(
            f"Cannot write these rows to {path}. Name a folder, with a slash at its end, or a "
            f"file that ends {ending}."
        )
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise EvalcacheError(f"{path} is an input. Name a new file for --write-clean.")
    return target


def _writable_kinds(train: Sequence[Source], shards: Sequence[Shard]) -> set[str]:
    """Return the formats in which one file can hold the rows of all the training files."""
    shapes = {(shard.file.dtype, shard.file.width) for shard in shards}
    if len(shapes) > 1 or any(shard.file.index for shard in shards):
        return set()
    kinds = set(map(_kind, train))
    writable = kinds if len(kinds) == 1 else set()
    return writable if shards else writable | {"jsonl", "json"}


def _kind(source: Source) -> str:
    if source.format == "tokens":
        return Path(source.path).suffix.lower()
    return "csv" if source.format == "tsv" else source.format


def check_unchanged(source: Source) -> None:
    """Refuse a file that has changed since it was listed, as its rows may have moved."""
    if storage.stamp_of(source.location) != source.stamp:
        raise EvalcacheError(
            f"{source.path} has changed since it was checked. Run the command again."
        )


def filtered_blocks(
    reader: TrainingReader, source: Source, found: ScanResult
) -> Iterator[FilteredBlock]:
    """Read a training file again, and mark the rows that the scan did not remove."""
    start = 0
    for block in read_blocks(source, reader.names):
        if not block.is_json_wrapper:
            end = start + block.count()
            yield FilteredBlock(block, [row not in found.removed for row in range(start, end)])
            start = end
    check_unchanged(source)


def write_file(target: Source, reader: TrainingReader, files: Mapping[Source, ScanResult]) -> None:
    """Write the remaining rows of all training files to `target`, whole or not at all."""
    each = tracked(files.items(), len(files))
    blocks = (block for source, found in each for block in filtered_blocks(reader, source, found))
    with (
        whole_or_nothing(Path(target.path)) as temporary,
        temporary.open("wb") as packed,
        storage.with_codec(target.codec, packed, "wb") as file,
    ):
        if isinstance(first := next(iter(files)), Shard):
            write_tokens(file, first, blocks)
        elif target.format in ("parquet", "arrow"):
            write_columns(file, target.format, blocks)
        elif target.format in ("csv", "tsv"):
            _write_table(file, blocks, "\t" if target.format == "tsv" else ",")
        elif target.format == "json":
            file.write(b"[")
            for number, line in enumerate(_json_lines(blocks)):
                file.write((b",\n" if number else b"\n") + line)
            file.write(b"\n]\n")
        elif target.format == "jsonl":
            for line in _json_lines(blocks):
                file.write(line + b"\n")
        else:
            write_lines(file, blocks)


def write_lines(file: Any, blocks: Iterable[FilteredBlock]) -> None:
    """Write the remaining lines of a text or JSONL file, byte for byte."""
    for block, kept in blocks:
        flags = iter(kept)
        # Blank lines are not rows, but they stay, as they separate paragraphs and documents.
        lines = [line for line in block.data.splitlines(True) if not line.strip() or next(flags)]
        file.write(b"".join(lines))
        if lines and not lines[-1].endswith((b"\n", b"\r")):
            file.write(b"\n")


def _json_lines(blocks: Iterable[FilteredBlock]) -> Iterator[bytes]:
    for block, kept in blocks:
        if isinstance(block.data, bytes) and block.source.format != "text":
            yield from itertools.compress(filter(bytes.strip, block.data.splitlines()), kept)
        else:
            yield from map(as_json, itertools.compress(block.rows(), kept))


def as_json(value: Any) -> bytes:
    """Encode a row as JSON. Dates and the like become strings, and binary data is an error."""
    return json.dumps(value, ensure_ascii=False, default=_as_text).encode(errors="backslashreplace")


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        raise EvalcacheError("The training rows hold binary data. Write them to a .parquet file.")
    return str(value)


def _write_table(file: Any, blocks: Iterable[FilteredBlock], separator: str) -> None:
    # Readers of TSV often know no quoting, so there a quote inside a cell stays bare.
    needs_quotes = re.compile(r'[",\r\n]' if separator == "," else r'^"|[\t\r\n]').search

    def write(cells: Iterable[str]) -> None:
        quoted = ('"{}"'.format(c.replace('"', '""')) if needs_quotes(c) else c for c in cells)
        file.write(f"{separator.join(quoted)}\n".encode())

    columns: dict[str, str] = {}
    for block, kept in blocks:
        if not columns:
            columns = dict.fromkeys(max(block.data, key=len), "")
            if f"{UNNAMED}1" not in columns:
                write(columns)
        for row in itertools.compress(block.data, kept):
            if not row.keys() <= columns.keys():
                raise _other_columns(block)
            write((columns | row).values())


def write_columns(file: Any, kind: str, blocks: Iterable[FilteredBlock]) -> None:
    """Write the remaining rows as "parquet" or "arrow". All blocks must have one schema."""
    with contextlib.ExitStack() as stack:
        writer = schema = None
        for block, kept in blocks:
            if not writer:
                schema = block.data.schema
                writer = stack.enter_context(_column_writer(kind, block.source)(file, schema))
            if not block.data.schema.equals(schema):
                raise _other_columns(block)
            writer.write_table(block.data.filter(kept))


def _column_writer(kind: str, like: Source) -> Any:
    if kind == "parquet":
        return pq.ParquetWriter
    with like.open() as (file, _):
        return pa.ipc.new_file if is_arrow_file(file) else pa.ipc.new_stream


def _other_columns(block: Block) -> EvalcacheError:
    return EvalcacheError(
        f"{block.source.path} has other columns than the files before it. Write to a folder."
    )


def write_tokens(file: Any, like: Shard, blocks: Iterable[FilteredBlock]) -> None:
    """Write the remaining documents as a token shard in the format of `like`."""
    runs = (b.data.tokens[np.repeat(kept, np.diff(b.data.bounds))] for b, kept in blocks)
    token_files.write_tokens(file, like.file, runs)
