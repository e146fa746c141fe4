"""The texts of training rows: every field, and of a chat every message."""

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
from evalcache.leaks.words import Places

_TOKEN_FIELD = "input_ids"


class Parts(NamedTuple):
    texts: list[str]
    # Row n has texts[bounds[n] : bounds[n + 1]].
    bounds: Places
    # The rows as they were read, if they have fields, and the fields that had text.
    rows: Sequence[Row] = ()
    present: Collection[str] = ()
    used: Collection[str] = ()
    # Whether the rows are cut from running text, and how many belong to the block before.
    flows: bool = False
    earlier: int = 0

    def is_label(self, row: int, text: str) -> bool:
        """Whether the row has it only in fields without text, such as its category."""
        own = self.rows[row : row + 1]
        columns = (fields.column(own, name, fields.names_in(own)) for name in self.used)
        is_decoded = not own or _TOKEN_FIELD in self.used
        return not (is_decoded or any(text in fields.texts_in(values) for values in columns))


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads the training files. Any process can use it."""

    # Only these fields, if there are any.
    named: Sequence[str]
    labels: Sequence[str]
    # Fields in which even a word or two are text, as the eval side has its items there.
    expected: Sequence[str]
    # The bytes that an item may take in running text.
    overlap: int
    decoder: Decoder | None

    @property
    def names(self) -> list[str]:
        return [*self.named, *self.labels, *self.expected]

    def blocks(self, source: Source) -> Iterator[Block]:
        for number, block in enumerate(read_blocks(source, self.names, self.overlap)):
            if self.decoder and isinstance(source, Shard) and not number:
                self.decoder.check(block.data, source.path)
            yield block

    def parts(self, block: Block) -> Parts:
        source = block.source
        if isinstance(source, Shard) and self.decoder:
            texts = self.decoder.texts(block.data, source.path)
            return Parts(*_joined(texts), flows=bool(source.file.width))
        if source.format == "text":
            earlier = block.lines(block.overlap)
            lines = earlier + block.lines()
            return Parts(
                lines, np.arange(len(lines) + 1), (), ["text"], ["text"], True, len(earlier)
            )
        if source.format == "code":
            return Parts(block.data, np.arange(len(block.data) + 1), (), ["text"], ["text"])
        rows = block.rows()
        present = fields.names_in(rows)
        columns, used = self._columns(rows, present)
        if _TOKEN_FIELD in present and not self.named and used.isdisjoint(fields.CONTENT):
            columns[_TOKEN_FIELD] = self._decoded(rows, source.path)
            used.add(_TOKEN_FIELD)
        return Parts(*_texts_of(list(columns.values()), len(rows)), rows, present, used)

    def _columns(self, rows: list[Row], present: set[str]) -> tuple[dict[str, list[Any]], set[str]]:
        """Each field with text. One of labels is read too, as it may hold an item's options."""
        usual = self.named or [*fields.CONTENT, *map(fields.plain_name, self.expected)]
        names = {fields.plain_name(name) for name in present}
        others = sorted(names - {*usual, *map(fields.plain_name, self.labels), "id", _TOKEN_FIELD})
        columns, used = {}, set()
        for name in self.named or [
            *(name for name in dict.fromkeys(usual) if name in names),
            *others,
        ]:
            values = fields.column(rows, name, present) or []
            if not set(map(type, values)) <= {int, float, bool, type(None)}:
                columns[name] = values
                texts = itertools.chain.from_iterable(map(fields.texts_in, values))
                if any(texts if name in usual else map(fields.is_prose, texts)):
                    used.add(name)
        return columns, used

    def _decoded(self, rows: list[Row], path: str) -> list[list[str]]:
        if not self.decoder:
            raise InputError(
                f"The rows of {path} hold tokens and no text. Its fields are: "
                f"{', '.join(sorted(fields.names_in(rows)))}. Add: --tokenizer NAME"
            )
        lists = [fields.decoded(row.get(_TOKEN_FIELD)) or [] for row in rows]
        try:
            tokens = np.fromiter(itertools.chain.from_iterable(lists), np.int64)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{_TOKEN_FIELD} in {path} is not a list of numbers.") from error
        documents = Documents(tokens, np.cumsum([0, *map(len, lists)]), None)
        self.decoder.check(documents, path)
        return self.decoder.texts(documents, path)


def _texts_of(columns: list[list[Any]], count: int) -> tuple[list[str], Places]:
    cells = list(itertools.chain.from_iterable(zip(*columns, strict=True)))
    if fields.are_plain_texts(cells):
        return cells, np.arange(count + 1) * len(columns)
    if len(columns) == 1 and (said := fields.plain_chats(cells)):
        return said, np.cumsum([0, *map(len, cells)])
    return _joined([fields.texts_in(row) for row in zip(*columns, strict=True)])


def _joined(rows: list[list[str]]) -> tuple[list[str], Places]:
    return list(itertools.chain.from_iterable(rows)), np.cumsum([0, *map(len, rows)])
