"""Writes the training rows that leak nothing, each as it was."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs import shards
from evalcache.leaks.inputs.blocks import Block
from evalcache.leaks.inputs.sources import Source
from evalcache.store.export import whole_or_nothing

# Each block, with a flag for each row that stays.
Kept = Iterable[tuple[Block, list[bool]]]


def check_target(path: str, train: Sequence[Source], inputs: Collection[str]) -> Source:
    target = Source.of(path)
    kinds = {"csv" if source.format == "tsv" else source.format for source in train}
    allowed = (
        {"tokens"} if "tokens" in kinds else {"jsonl", "json", *(() if len(kinds) > 1 else kinds)}
    )
    if not target or ("csv" if target.format == "tsv" else target.format) not in allowed:
        ending = ".bin" if "tokens" in kinds else ".jsonl, or like all the training files"
        raise EvalcacheError(
            f"Cannot write these rows to {path}. Name a file that ends in {ending}."
        )
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise EvalcacheError(f"{path} is an input. Name a new file for --write-clean.")
    return target


def write_clean(target: Source, blocks: Kept, bos: int) -> None:
    with whole_or_nothing(Path(target.path)) as temporary, contextlib.ExitStack() as stack:
        file = stack.enter_context(temporary.open("wb"))
        if target.codec:
            file = stack.enter_context(pa.CompressedOutputStream(file, target.codec))
        if target.format == "tokens":
            _write_tokens(file, blocks, bos)
        elif target.format == "parquet":
            _write_parquet(file, blocks)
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
            _write_text(file, blocks)


def _write_text(file: Any, blocks: Kept) -> None:
    for block, kept in blocks:
        flags = iter(kept)
        # Blank lines are no rows, but they part paragraphs and documents.
        lines = [line for line in block.data.splitlines(True) if not line.strip() or next(flags)]
        file.write(b"".join(lines) + b"\n" * bool(lines and not lines[-1].endswith((b"\n", b"\r"))))


def _json_lines(blocks: Kept) -> Iterator[bytes]:
    for block, kept in blocks:
        if isinstance(block.data, bytes) and block.source.format != "text":
            yield from itertools.compress(filter(bytes.strip, block.data.splitlines()), kept)
        else:
            for row in itertools.compress(block.rows(), kept):
                text = json.dumps(row, ensure_ascii=False, default=_as_json)
                yield text.encode(errors="backslashreplace")


def _as_json(value: Any) -> str:
    if isinstance(value, bytes):
        raise EvalcacheError("The training rows hold binary data. Write them to a .parquet file.")
    return str(value)


def _write_table(file: Any, blocks: Kept, separator: str) -> None:
    # Readers of TSV often know no quoting, so there a quote inside a cell stays bare.
    needs_quotes = re.compile(r'[",\r\n]' if separator == "," else r'^"|[\t\r\n]').search

    def write(cells: Iterable[str]) -> None:
        quoted = ('"{}"'.format(c.replace('"', '""')) if needs_quotes(c) else c for c in cells)
        file.write(f"{separator.join(quoted)}\n".encode())

    columns: dict[str, str] = {}
    for block, kept in blocks:
        if not columns:
            write(columns := dict.fromkeys(max(block.data, key=len), ""))
        for row in itertools.compress(block.data, kept):
            if not row.keys() <= columns.keys():
                raise _other_columns(block)
            write((columns | row).values())


def _write_parquet(file: Any, blocks: Kept) -> None:
    with contextlib.ExitStack() as stack:
        writer = None
        for block, kept in blocks:
            writer = writer or stack.enter_context(pq.ParquetWriter(file, block.data.schema))
            if not block.data.schema.equals(writer.schema):
                raise _other_columns(block)
            writer.write_table(block.data.filter(kept))


def _other_columns(block: Block) -> EvalcacheError:
    return EvalcacheError(
        f"{block.source.path} has other columns than the files before it. Write to a .jsonl file."
    )


def _write_tokens(file: Any, blocks: Kept, bos: int) -> None:
    file.write(shards.header(0))
    count = 0
    for block, kept in blocks:
        starts, sizes = shards.documents(block.data, bos)
        tokens = block.data[np.repeat(kept, sizes + (starts > 0))]
        count += len(tokens)
        if count >= 2**31:
            raise EvalcacheError("One shard cannot hold so many tokens. Clean a few at a time.")
        file.write(tokens.tobytes())
    file.seek(0)
    file.write(shards.header(count))
