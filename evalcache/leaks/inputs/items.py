"""The eval side, which is held in memory."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.excerpts import Excerpt
from evalcache.leaks.garbage import without_collection
from evalcache.leaks.inputs import fields, prompts, records
from evalcache.leaks.inputs.blocks import read_blocks, read_rows
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.layout import Item, Layout, no_such_field
from evalcache.leaks.inputs.nesting import one_for_each_question
from evalcache.leaks.inputs.passages import with_passages
from evalcache.leaks.inputs.shards import with_shards
from evalcache.leaks.inputs.sources import KINDS, Source, list_files
from evalcache.leaks.inputs.workbooks import read_workbook
from evalcache.leaks.options import Options
from evalcache.leaks.words import Symbols, ranges

_TOKENS_SHOWN = 24


@dataclasses.dataclass
class EvalSet:
    name: str
    sources: list[Source]
    # Of a recorded run, which has no files.
    records: Iterable[Row] = ()
    # Its items' numbers among those of all sets.
    items: range = range(0)
    fields: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Items:
    """The items of all eval sets, column by column. They are either `parts` or `tokens`."""

    sets: list[EvalSet]
    parts: list[Item] = dataclasses.field(default_factory=list)
    tokens: Symbols | None = None
    ids: list[Any] = dataclasses.field(default_factory=list)
    answers: list[Any] = dataclasses.field(default_factory=list)
    tags: list[list[str]] = dataclasses.field(default_factory=list)
    # By the kind of finding: each item's values in --id-field or --source-field.
    labels: dict[str, list[list[str]]] = dataclasses.field(default_factory=dict)

    def shown(self, item: int, *, with_answers: bool = False) -> Excerpt:
        if self.tokens:
            return show_tokens(np.frombuffer(self.tokens.text(item), self.tokens.values.dtype))
        parts = self.parts[item]
        texts = [*parts.question, *itertools.chain(*parts.contexts), *parts.options]
        if with_answers:
            texts += itertools.chain(parts.answers, *parts.others)
        return Excerpt.of("\n".join(texts))

    def naming(self, pool: EvalSet) -> dict[int, Sequence[str]]:
        """The texts that tell each item from the others of its set: its question, if that does."""
        parts = {item: self.parts[item] for item in pool.items if self.parts}
        counts = Counter(tuple(each.question) for each in parts.values())
        return {
            item: each.question if counts[tuple(each.question)] == 1 else each.posed
            for item, each in parts.items()
        }


def show_tokens(tokens: Any) -> Excerpt:
    more = f" ... ({len(tokens):,} tokens)" if len(tokens) > _TOKENS_SHOWN else ""
    return Excerpt(" ".join(map(str, tokens[:_TOKENS_SHOWN].tolist())) + more)


def find_sets(options: Options, decoder: Decoder | None, warnings: list[str]) -> list[EvalSet]:
    """Each path is a set, but the shards that a shell has expanded from one pattern are one."""
    sets: list[EvalSet] = []
    for path in dict.fromkeys(options.evals):
        listing = list_files(path, warnings, options.exclude, formats={".xlsx": "xlsx"})
        if not (sources := listing.sources):
            if listing.is_one_file:
                continue
            raise InputError(f"{path} holds no file with rows. Give {KINDS}.")
        series = {source.series for source in sources + (sets[-1].sources if sets else [])}
        if sets and sources[0].format == "tokens" and len(series) == 1:
            sets[-1].sources += sources
            sets[-1].name = series.pop().replace("#", "*")
        else:
            sets.append(EvalSet(path, sources))
    for each in sets:
        each.sources = with_shards(each.sources, options.bos, decoder.special if decoder else None)
    sets += [EvalSet(name, [], asked) for name, asked in options.eval_runs.items()]
    if not sets:
        raise InputError(f"No file after --eval holds rows or tokens. Give {KINDS}.")
    return sets


@without_collection()
def load_items(
    sets: list[EvalSet], options: Options, decoder: Decoder | None, warnings: list[str]
) -> Items:
    items, tokens, sizes = Items(sets), [], []
    for each in sets:
        start = len(items.ids)
        for source in each.sources:
            if source.format != "tokens":
                rows = _read(source, [*options.eval_fields, *options.eval_labels], warnings)
                _add(items, each, source.path, start, options, *_items_in(source, rows, options))
                continue
            for number, block in enumerate(read_blocks(source)):
                if decoder:
                    if not number:
                        decoder.check(block.data, source.path)
                    items.parts += map(Item, decoder.texts(block.data, source.path))
                else:
                    starts, lengths = block.data.own()
                    tokens.append(block.data.tokens[ranges(starts, lengths)])
                    sizes.append(lengths)
                items.ids += range(len(items.ids) - start, len(items.ids) - start + block.count())
        _add(items, each, each.name, start, options, records.asked_in(each.records), ["query"])
        items.parts[start:] = with_passages(items.parts[start:])
        each.items = range(start, len(items.ids))
        if not each.items:
            raise InputError(f"{each.name} has no rows with text, so nothing could be checked.")
    if tokens:
        values = np.concatenate(tokens)
        # The highest value stays free, for training tokens that do not fit.
        dtype = (
            np.uint16 if 0 <= values.min(initial=0) <= values.max(initial=0) < 65535 else np.uint32
        )
        items.tokens = Symbols(values.astype(dtype), np.cumsum(np.concatenate([[0], *sizes])))
    return items


def _read(source: Source, expected: list[str], warnings: list[str]) -> list[Row]:
    if source.format == "xlsx":
        return read_workbook(source, expected, warnings)
    return read_rows(source, expected)


def _items_in(
    source: Source, rows: list[Row], options: Options
) -> tuple[list[tuple[Row, Item]], list[str]]:
    """Each item with its row, and the fields that pose the questions."""
    if not rows:
        return [], []
    if options.eval_fields and source.format != "text":
        names = list(options.eval_fields)
        if not all(fields.column(rows, name, fields.names_in(rows)) for name in names):
            rows = records.logged_docs(rows) or one_for_each_question(rows)
        columns = [_required(rows, name, source.path) for name in names]
        asked = [_named_item(names, cells) for cells in zip(*columns, strict=True)]
        return list(zip(rows, prompts.unframed(asked), strict=True)), names
    if records.are_records(rows := records.as_records(rows)):
        return records.asked_in(rows), ["query"]
    rows = one_for_each_question(records.logged_docs(rows) or rows)
    layout = Layout(rows, options.eval_labels, options.answer_field, source.path)
    return list(zip(rows, prompts.unframed(list(layout.items())), strict=True)), list(layout.posing)


def _named_item(names: list[str], cells: Sequence[Any]) -> Item:
    texts = list(itertools.chain(*map(fields.question_in, cells)))
    is_conversation = len(cells) == 1 and (
        "turn" in names[0].casefold() or fields.user_turns(fields.parsed(cells[0]))
    )
    return Item(texts, turns=texts if is_conversation else ())


def _required(rows: list[Row], name: str, path: str) -> list[Any]:
    present = fields.names_in(rows)
    values = fields.column(rows, name, present) or []
    if not any(map(fields.label, values)):
        raise no_such_field(path, name, present)
    return values


def _add(
    items: Items,
    into: EvalSet,
    path: str,
    start: int,
    options: Options,
    found: list[tuple[Row, Item]],
    names: list[str],
) -> None:
    if not (rows := [row for row, _ in found]):
        return
    present = fields.names_in(rows)

    def optional(*names: str) -> list[Any]:
        columns = (fields.column(rows, name, present) for name in names)
        return next(filter(None, columns), [None] * len(rows))

    into.fields = list(dict.fromkeys(into.fields + names))
    items.parts += (item for _, item in found)
    numbered = enumerate(optional("id"), len(items.ids) - start)
    items.answers += [None] * (len(items.ids) - len(items.answers))
    items.ids += [_as_id(given) if fields.label(given) else number for number, given in numbered]
    named = options.answer_field
    items.answers += _required(rows, named, path) if named else optional(*fields.ANSWERS)
    if options.tag_field:
        items.tags += map(fields.tags_in, _required(rows, options.tag_field, path))
    for kind, sides in options.shared_fields.items():
        values = _required(rows, sides.eval, path)
        items.labels.setdefault(kind, []).extend(map(fields.labels_in, values))


def _as_id(given: Any) -> Any:
    return given if type(given) is int else fields.label(given)
