"""Reads the texts of training rows: every field, and of a chat every message."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import Block, read_blocks
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.shards import Documents, Shard
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.text.hashing import Indices

_TOKEN_FIELD = "input_ids"


class RowTexts(NamedTuple):
    """The texts of one block of training rows, in one flat list."""

    texts: list[str]
    # Row n has texts[bounds[n] : bounds[n + 1]].
    bounds: Indices
    # The parsed rows, if the format has fields. Then the names of all their fields, and of those
    # that had text.
    rows: Sequence[Row] = ()
    present_fields: Collection[str] = ()
    used_fields: Collection[str] = ()
    # Whether the rows are cut from running text, so that a copy may run across them.
    is_running_text: bool = False
    # This many rows at the start repeat the end of the block before.
    overlap_rows: int = 0

    def is_label(self, row: int, text: str) -> bool:
        """Return whether a row has this text only in a field of labels, such as its category."""
        if row >= len(self.rows) or _TOKEN_FIELD in self.used_fields:
            return False
        own = [self.rows[row]]
        columns = (fields.column(own, name, fields.names_in(own)) for name in self.used_fields)
        return not any(text in fields.texts_in(values) for values in columns)


@dataclasses.dataclass(frozen=True)
class TrainingReader:
    """Knows how to read the training files. It can be sent to a worker process."""

    # The fields that the user named. If there are any, no others are read.
    named: Sequence[str]
    # The fields of ids, sources and tags.
    labels: Sequence[str]
    # Fields in which even a word or two are text, as the eval side has its items there.
    expected: Sequence[str]
    # The number of bytes by which blocks of running text overlap.
    overlap: int
    decoder: Decoder | None

    @property
    def names(self) -> list[str]:
        """The field names that help to find a table's header."""
        return [*self.named, *self.labels, *self.expected]

    def blocks(self, source: Source) -> Iterator[Block]:
        """Yield a file's blocks. The first block of a shard is checked against the tokenizer."""
        for number, block in enumerate(read_blocks(source, self.names, self.overlap)):
            if self.decoder and isinstance(source, Shard) and not number:
                self.decoder.check(block.data, source.path)
            yield block

    def row_texts(self, block: Block) -> RowTexts:
        """Parse a block, and return its texts."""
        source = block.source
        if isinstance(source, Shard) and self.decoder:
            texts = self.decoder.texts(block.data, source.path)
            return RowTexts(*_flatten(texts), is_running_text=bool(source.file.width))
        if source.format == "text":
            earlier = block.lines(block.overlap)
            lines = earlier + block.lines()
            return RowTexts(
                lines,
                np.arange(len(lines) + 1),
                present_fields=["text"],
                used_fields=["text"],
                is_running_text=True,
                overlap_rows=len(earlier),
            )
        if source.format == "code":
            bounds = np.arange(len(block.data) + 1)
            return RowTexts(block.data, bounds, present_fields=["text"], used_fields=["text"])
        rows = block.rows()
        present = fields.names_in(rows)
        columns, used = self._columns(rows, present)
        if _TOKEN_FIELD in present and not self.named and used.isdisjoint(fields.CONTENT):
            columns[_TOKEN_FIELD] = self._decode_tokens(rows, source.path)
            used.add(_TOKEN_FIELD)
        return RowTexts(*_texts_of(list(columns.values()), len(rows)), rows, present, used)

    def _columns(self, rows: list[Row], present: set[str]) -> tuple[dict[str, list[Any]], set[str]]:
        """Return the values of each field to search, and the names of those that hold real text.

        A field of short labels is searched too, as it may hold an item's options.
        """
        usual = self.named or [*fields.CONTENT, *map(fields.plain_name, self.expected)]
        names = {fields.plain_name(name) for name in present}
        others = sorted(names - {*usual, *map(fields.plain_name, self.labels), "id", _TOKEN_FIELD})
        in_order = self.named or [*(n for n in dict.fromkeys(usual) if n in names), *others]
        columns, used = {}, set()
        for name in in_order:
            values = fields.column(rows, name, present) or []
            if not set(map(type, values)) <= {int, float, bool, type(None)}:
                columns[name] = values
                texts = itertools.chain.from_iterable(map(fields.texts_in, values))
                if any(texts if name in usual else map(fields.is_prose, texts)):
                    used.add(name)
        return columns, used

    def _decode_tokens(self, rows: list[Row], path: str) -> list[list[str]]:
        """Decode each row's `input_ids`."""
        if not self.decoder:
            raise InputError(
                f"The rows of {path} hold tokens and no text. Its fields are: "
                f"{', '.join(sorted(fields.names_in(rows)))}. Add: --tokenizer NAME"
            )
        lists = [fields.parse_json(row.get(_TOKEN_FIELD)) or [] for row in rows]
        try:
            tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{_TOKEN_FIELD} in {path} is not a list of numbers.") from error
        documents = Documents(tokens, np.cumsum([0, *map(len, lists)]), None)
        self.decoder.check(documents, path)
        return self.decoder.texts(documents, path)


def _texts_of(columns: list[list[Any]], count: int) -> tuple[list[str], Indices]:
    """Return the texts of `count` rows, and each row's bounds. Usual shapes have a fast path."""
    cells = list(itertools.chain.from_iterable(zip(*columns, strict=True)))
    if fields.are_plain_texts(cells):
        return cells, np.arange(count + 1) * len(columns)
    if len(columns) == 1 and (messages := fields.plain_chats(cells)):
        return messages, np.cumsum([0, *map(len, cells)])
    return _flatten([fields.texts_in(row) for row in zip(*columns, strict=True)])


def _flatten(rows: list[list[str]]) -> tuple[list[str], Indices]:
    return list(itertools.chain.from_iterable(rows)), np.cumsum([0, *map(len, rows)])
