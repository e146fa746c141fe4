"""The training side, which is streamed, and all that was found in it."""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from evalcache.engine.progress import byte_progress
from evalcache.engine.report import plural
from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import Block, read_blocks
from evalcache.leaks.inputs.items import Items
from evalcache.leaks.inputs.questions import no_such_field, no_text
from evalcache.leaks.inputs.sources import Source, find_sources
from evalcache.leaks.matching.near import Near
from evalcache.leaks.matching.scan import Found, Job, NearHit
from evalcache.leaks.options import Options

MOST_TAGS = 10_000
_NEAR_ROWS_KEPT = 4
_SAMPLE_ROWS = 100


class Leak(NamedTuple):
    """The first training row that leaks an item in one way."""

    file: str
    row: int
    evidence: str
    rows: int | None = None
    similarity: float | None = None


class Training:
    def __init__(self, options: Options, warnings: list[str]) -> None:
        self._options = options
        self.by_path = {path: find_sources(path, warnings) for path in options.train}
        found = [source for sources in self.by_path.values() for source in sources]
        self.sources = list({os.path.realpath(s.path): s for s in found}.values())

    def jobs(self, items: Items, doing: str) -> Iterator[Job]:
        options = self._options
        eval_fields = [name for each in items.sets for name in each.fields]
        expected = [*options.train_fields, *options.label_fields, *eval_fields]
        # Room for an item's words, however they are spaced and wrapped.
        overlap = 4 * max((len(text.encode(errors="replace")) for text in items.texts), default=0)
        blocks = read_blocks(self.sources, expected, bos=options.bos, overlap=overlap)
        total = sum(Path(source.path).stat().st_size for source in self.sources)
        labels = {"id", *map(fields.plain_name, options.label_fields)}
        chosen: dict[Source, list[str]] = {}
        with byte_progress(doing, total) as advance:
            for block in blocks:
                if block.source not in chosen:
                    chosen[block.source] = self._fields(block, eval_fields)
                yield Job(block, chosen[block.source], None if options.train_fields else labels)
                advance(block.size)

    def _fields(self, block: Block, eval_fields: list[str]) -> list[str]:
        if block.source.format in ("text", "tokens"):
            return ["text"]
        if self._options.train_fields:
            return list(self._options.train_fields)
        if isinstance(block.data, bytes):
            sample = b"\n".join(block.data.split(b"\n", _SAMPLE_ROWS)[:_SAMPLE_ROWS])
        else:
            sample = block.data[:_SAMPLE_ROWS]
        rows = dataclasses.replace(block, data=sample).rows()
        names = [*fields.CONTENT, *eval_fields]
        if set(map(fields.plain_name, fields.names_in(rows))).isdisjoint(fields.QUESTIONS):
            names += filter(None, [fields.longest(rows)])  # Its short texts count too.
        return list(dict.fromkeys(map(fields.plain_name, names)))


class Tally:
    def __init__(self, near: Near | None) -> None:
        self._near = near
        self.files: dict[Source, Found] = defaultdict(Found)
        self.leaks: dict[tuple[str, int], Leak] = {}
        self.tags: Counter[str] = Counter()
        self.tagged_rows = 0
        self._marks = np.zeros(near.size if near else 0, np.uint64)
        self._near_rows: dict[int, list[tuple[str, NearHit]]] = defaultdict(list)

    def add(self, source: Source, found: Found) -> None:
        file = self.files[source]
        for key, hit in found.hits.items():
            first = self.leaks.get(key) or Leak(source.path, file.rows + hit.row, hit.evidence, 0)
            self.leaks[key] = first._replace(rows=(first.rows or 0) + hit.rows)
        for near in found.near:
            kept = self._near_rows[near.item]
            kept.append((source.path, near._replace(row=file.rows + near.row)))
            # By content, so that the order of the rows does not decide which are kept.
            kept.sort(key=lambda pair: (-len(pair[1].grams), pair[1].grams.tobytes()))
            del kept[_NEAR_ROWS_KEPT:]
        if found.marks:
            np.bitwise_or.at(self._marks, *found.marks)
        self.tags += found.tags
        self.tagged_rows += found.tagged_rows
        if len(self.tags) > MOST_TAGS:
            raise InputError(f"--tag-field has over {MOST_TAGS:,} values. Name a field of themes.")
        file.rows += found.rows
        file.blank_rows += found.blank_rows
        file.used |= found.used
        if len(file.present) < MOST_TAGS:
            file.present |= found.present

    def near_share(self, hit: NearHit) -> float | None:
        """Known only after the whole scan, which shows what is boilerplate."""
        return self._near.share(hit.item, hit.grams, self._marks) if self._near else None

    def finish(self, training: Training, options: Options, warnings: list[str]) -> None:
        for item, kept in self._near_rows.items():
            share, path, hit = max(
                ((self.near_share(hit) or 0, path, hit) for path, hit in kept), key=lambda t: t[0]
            )
            if share:
                self.leaks["near", item] = Leak(path, hit.row, hit.evidence, None, round(share, 3))
        read = {os.path.realpath(source.path) for source, file in self.files.items() if file.rows}
        for path, sources in training.by_path.items():
            is_sidecar = read and not sources and "_bytes_" in path
            if read.isdisjoint(os.path.realpath(s.path) for s in sources) and not is_sidecar:
                raise InputError(f"{path} has no rows, so nothing could be checked against it.")
        if empty := [s.path for s in training.sources if os.path.realpath(s.path) not in read]:
            warnings.append(f"No row begins in {plural(len(empty), 'file')}, such as {empty[0]}.")
        for source, file in self.files.items():
            if file.rows and source.format != "tokens":
                _check_fields(source, file, options, warnings)


def _check_fields(source: Source, file: Found, options: Options, warnings: list[str]) -> None:
    named = [] if source.format == "text" else list(options.train_fields)
    for name in named + options.label_fields:
        if name not in file.used:
            raise no_such_field(source, name, file.present)
    has_only_answers = not named and file.used - set(options.label_fields) == {"answer"}
    if file.blank_rows == file.rows or has_only_answers:
        raise no_text(source, file.present)
    if file.blank_rows and source.format != "text":
        rows = plural(file.blank_rows, "row")
        warnings.append(f"Not checked, for lack of text: {rows} of {source.path}.")
