"""Checks one block of training data against the eval items. Any process can do that."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.leaks.inputs import fields, shards
from evalcache.leaks.inputs.blocks import Block
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.items import Items, show_tokens
from evalcache.leaks.matching.copies import SHORTEST_TOKENS, Copies
from evalcache.leaks.matching.near import Near
from evalcache.leaks.matching.pieces import Pieces
from evalcache.leaks.options import Options
from evalcache.leaks.words import Hashes, Places, Symbols, excerpt, to_symbols


class Job(NamedTuple):
    block: Block
    # The fields that hold a row's text, where it has them.
    fields: Sequence[str]
    # If set, any other field is read too where it holds prose, except these.
    prose_except: Collection[str] | None = None


@dataclasses.dataclass
class Hit:
    """The first row that leaks an item in one way."""

    row: int
    evidence: str
    rows: int = 1


class NearHit(NamedTuple):
    item: int
    row: int
    grams: Places
    evidence: str


@dataclasses.dataclass
class Found:
    rows: int = 0
    blank_rows: int = 0
    # The fields that the rows have, and those that were read and had a value.
    present: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    hits: dict[tuple[str, int], Hit] = dataclasses.field(default_factory=dict)
    leaking: set[int] = dataclasses.field(default_factory=set)
    near: list[NearHit] = dataclasses.field(default_factory=list)
    marks: tuple[Places, Hashes] | None = None
    tags: Counter[str] = dataclasses.field(default_factory=Counter)
    tagged_rows: int = 0
    noted: set[tuple[int, int, str]] = dataclasses.field(default_factory=set)

    def note(self, kind: str, items: list[int], row: int, evidence: Callable[..., str]) -> None:
        """`evidence` makes the text, which only an item's first row needs."""
        self.leaking.add(row)
        for item in items:
            hit = self.hits.get((kind, item))
            if hit is None:
                self.hits[kind, item] = Hit(row, evidence())
            elif (item, row, kind) not in self.noted:
                hit.rows += 1
                if row < hit.row:
                    hit.row, hit.evidence = row, evidence()
            self.noted.add((item, row, kind))


class Parts(NamedTuple):
    """The texts of some rows: their fields, or the messages of a chat."""

    texts: list[str]
    # Row n has texts[bounds[n] : bounds[n + 1]].
    bounds: Places
    used: set[str]


def parts_of(rows: list[Row], job: Job, present: set[str]) -> Parts:
    found = {name: fields.column(rows, name, present) for name in job.fields}
    if job.prose_except is not None:
        skipped = {*job.fields, *job.prose_except}
        for name in sorted(name for name in present if fields.plain_name(name) not in skipped):
            values = [row.get(name) for row in rows]
            if not set(map(type, values)) <= {int, float, bool, type(None)}:
                found[fields.plain_name(name)] = list(map(fields.prose_in, values))
    columns = {name: values for name, values in found.items() if values and any(values)}
    cells = list(itertools.chain.from_iterable(zip(*columns.values(), strict=True)))
    if fields.are_plain_texts(cells):
        return Parts(cells, np.arange(len(rows) + 1) * len(columns), set(columns))
    if len(columns) == 1 and (said := fields.plain_chats(cells)):
        return Parts(said, np.cumsum([0, *map(len, cells)]), set(columns))
    texts = [fields.texts_in(row) for row in zip(*columns.values(), strict=True)]
    used = {name for name, values in columns.items() if any(map(fields.texts_in, values))}
    return Parts(list(itertools.chain(*texts)), np.cumsum([0, *map(len, texts)]), used)


class Scanner:
    def __init__(self, items: Items, options: Options) -> None:
        self._options = options
        if items.are_tokens:
            self._copies = Copies(items.symbols, SHORTEST_TOKENS)
        else:
            self._copies = Copies.of_texts(items.texts)
            self._pieces = Pieces(items.pieces, [each.items for each in items.sets])
        sets = np.repeat(np.arange(len(items.sets)), [len(each.items) for each in items.sets])
        self.near = None if items.are_tokens else Near(items.symbols, sets)
        self._labelled: dict[str, dict[str, list[int]]] = {}
        for kind, labels in items.labels.items():
            self._labelled[kind] = defaultdict(list)
            for item, own in enumerate(labels):
                for label in own:
                    self._labelled[kind][label].append(item)

    def scan(self, job: Job) -> Found:
        found = self._scan_tokens(job.block.data) if self.near is None else self._scan_rows(job)
        found.noted.clear()
        return found

    def _scan_tokens(self, tokens: Any) -> Found:
        starts, sizes = shards.documents(tokens, self._options.bos)
        found = Found(len(starts))
        for row, items in self._copies.equal(tokens, starts, sizes):
            found.note(
                "exact",
                items,
                row,
                lambda row=row: show_tokens(tokens[starts[row] :][: sizes[row]]),
            )
        for start, end, items in self._copies.within(tokens):
            row = int(starts.searchsorted(start, "right")) - 1
            if end - start < sizes[row]:
                found.note("contained", items, row, lambda s=start, e=end: show_tokens(tokens[s:e]))
        return found

    def _scan_rows(self, job: Job) -> Found:
        block = job.block
        if block.source.format == "text":
            earlier, lines = block.lines(block.overlap), block.lines()
            found = Found(len(lines), present={"text"})
            parts = Parts(earlier + lines, np.arange(len(earlier) + len(lines) + 1), {"text"})
            self._search(_Texts(parts, found, len(earlier), flows=True))
            return found
        rows = block.rows()
        found = Found(len(rows), present=fields.names_in(rows))
        parts = parts_of(rows, job, found.present)
        self._search(_Texts(parts, found, 0, flows=False))
        self._scan_labels(rows, found)
        return found

    def _search(self, texts: "_Texts") -> None:
        texts.search(self._copies, self._pieces, self.near)

    def _scan_labels(self, rows: list[Row], found: Found) -> None:
        for kind, name in self._options.shared_fields.items():
            labels = list(map(fields.labels_in, fields.column(rows, name, found.present) or ()))
            found.used |= {name} if any(labels) else set()
            for row, label in ((row, label) for row, own in enumerate(labels) for label in own):
                if items := self._labelled[kind].get(label):
                    found.note(kind, items, row, lambda n=name, v=label: f"{n} is {v}")
        if name := self._options.tag_field or "":
            tags = list(
                filter(None, map(fields.tags_in, fields.column(rows, name, found.present) or ()))
            )
            found.tags, found.tagged_rows = Counter(itertools.chain(*tags)), len(tags)
            found.used |= {name} if tags else set()


class _Texts:
    """The first `skipped` rows belong to the block before. If it `flows`, rows are lines."""

    def __init__(self, parts: Parts, found: Found, skipped: int, *, flows: bool) -> None:
        self._texts = parts.texts
        self._found = found
        self._skipped = skipped
        self._flows = flows
        self._values, self._parts = to_symbols(parts.texts)
        self._rows = self._parts[parts.bounds]
        found.used |= parts.used
        found.blank_rows = int((np.diff(self._rows[skipped:]) == 0).sum())

    def search(self, copies: Copies, pieces: Pieces, near: Near | None) -> None:
        whole = self._find_equal(copies, self._parts)
        if len(self._rows) != len(self._parts):
            whole |= self._find_equal(copies, self._rows)
        for start, end, items in copies.within(self._values):
            first, last = self._row_at(start), self._row_at(end - 1)
            if (start, end) not in whole and last >= 0 and (first == last or self._flows):
                self._found.note("contained", items, first, lambda s=start: self._excerpt(s))
                self._found.leaking.update(range(first, last + 1))
        for item, start, is_exact in pieces.find(Symbols(self._values, self._parts), self._rows):
            if (row := self._row_at(start)) >= 0:
                kind = "exact" if is_exact else "contained"
                self._found.note(kind, [item], row, lambda s=start: self._excerpt(s))
        if near:
            self._find_near(near)

    def _find_equal(self, copies: Copies, bounds: Places) -> set[tuple[int, int]]:
        spans = set()
        for number, items in copies.equal(self._values, bounds[:-1], np.diff(bounds)):
            start, end = bounds[number : number + 2].tolist()
            spans.add((start, end))
            if (row := self._row_at(start)) >= 0:
                self._found.note("exact", items, row, lambda s=start: self._excerpt(s))
        return spans

    def _find_near(self, near: Near) -> None:
        found = self._found
        candidates, postings, marks = near.scan(Symbols(self._values, self._parts), self._rows)
        found.marks = postings, marks
        for item, number, word, grams in candidates:
            row = number - self._skipped
            if row >= 0 and not any(
                (item, row, kind) in found.noted for kind in ("exact", "contained")
            ):
                found.near.append(NearHit(item, row, grams, self._excerpt(word)))

    def _row_at(self, word: int) -> int:
        return int(self._rows.searchsorted(word, "right")) - 1 - self._skipped

    def _excerpt(self, word: int) -> str:
        part = int(self._parts.searchsorted(word, "right")) - 1
        return excerpt(self._texts[part], int(word - self._parts[part]))
