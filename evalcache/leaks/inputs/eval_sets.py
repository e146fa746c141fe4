"""Finds the eval sets, and loads all their items into memory."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields, harness_logs, prompts
from evalcache.leaks.inputs.blocks import read_blocks, read_rows
from evalcache.leaks.inputs.decoding import Decoder
from evalcache.leaks.inputs.fields import Row, no_such_field
from evalcache.leaks.inputs.item import Item
from evalcache.leaks.inputs.layout import Layout
from evalcache.leaks.inputs.nesting import one_row_per_question
from evalcache.leaks.inputs.passages import with_passages
from evalcache.leaks.inputs.shards import Documents, with_shards
from evalcache.leaks.inputs.sources import SUPPORTED_FORMATS, Source, list_files
from evalcache.leaks.inputs.workbooks import read_workbook
from evalcache.leaks.options import Options
from evalcache.leaks.text.excerpts import Excerpt
from evalcache.leaks.text.hashing import Sequences, concat_ranges

_TOKENS_SHOWN = 24


@dataclasses.dataclass
class EvalSet:
    """The files behind one path after `--eval`, or the requests of one `--eval-run`."""

    name: str
    sources: list[Source]
    # The requests of a recorded run, which has no files.
    records: Iterable[Row] = ()
    # `load_items` sets these: its items' numbers, and the fields that they were read from.
    items: range = range(0)
    fields: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class EvalItems:
    """The items of all eval sets. An item's number is its index in each of these lists.

    The items are `text_items`, or else `tokens` if they come from shards that are not decoded.
    """

    sets: list[EvalSet]
    text_items: list[Item] = dataclasses.field(default_factory=list)
    tokens: Sequences | None = None
    ids: list[Any] = dataclasses.field(default_factory=list)
    answers: list[Any] = dataclasses.field(default_factory=list)
    tags: list[list[str]] = dataclasses.field(default_factory=list)
    # By the kind of finding: each item's values in --id-field or --source-field.
    labels: dict[str, list[list[str]]] = dataclasses.field(default_factory=dict)

    def excerpt(self, item: int, *, with_answers: bool = False) -> Excerpt:
        """Return an item's text for a report."""
        if self.tokens:
            return show_tokens(np.frombuffer(self.tokens.text(item), self.tokens.values.dtype))
        own = self.text_items[item]
        texts = [*own.question, *itertools.chain(*own.contexts), *own.options]
        if with_answers:
            texts += itertools.chain(own.answers, *own.others)
        return Excerpt.of("\n".join(texts))

    def identifying_texts(self, eval_set: EvalSet) -> dict[int, Sequence[str]]:
        """Return each item's question, or its whole prompt if another item has that question."""
        if not self.text_items:
            return {}
        members = {item: self.text_items[item] for item in eval_set.items}
        counts = Counter(tuple(each.question) for each in members.values())
        return {
            item: each.question if counts[tuple(each.question)] == 1 else each.prompt
            for item, each in members.items()
        }


def show_tokens(tokens: Any) -> Excerpt:
    """Return the first token ids of a document, for a report."""
    more = f" ... ({len(tokens):,} tokens)" if len(tokens) > _TOKENS_SHOWN else ""
    return Excerpt(" ".join(map(str, tokens[:_TOKENS_SHOWN].tolist())) + more)


def find_sets(options: Options, decoder: Decoder | None, warnings: list[str]) -> list[EvalSet]:
    """List the files of each eval set.

    Each path is a set, but the shards that a shell has expanded from one pattern are one set.
    """
    sets: list[EvalSet] = []
    for path in dict.fromkeys(options.evals):
        listing = list_files(path, warnings, options.exclude, formats={".xlsx": "xlsx"})
        if not (sources := listing.sources):
            if listing.is_one_file:
                continue
            raise InputError(f"{path} holds no file with rows. Give {SUPPORTED_FORMATS}.")
        previous = sets[-1].sources if sets else []
        series = {source.series for source in sources + previous}
        if sets and sources[0].format == "tokens" and len(series) == 1:
            sets[-1].sources += sources
            sets[-1].name = series.pop().replace("#", "*")
        else:
            sets.append(EvalSet(path, sources))
    for each in sets:
        each.sources = with_shards(each.sources, options.bos, decoder.special if decoder else None)
    sets += [EvalSet(name, [], asked) for name, asked in options.eval_runs.items()]
    if not sets:
        raise InputError(f"No file after --eval holds rows or tokens. Give {SUPPORTED_FORMATS}.")
    return sets


class _FileItems(NamedTuple):
    """The items of one file, each with its row, and the fields that they were read from."""

    items: list[tuple[Row, Item]]
    fields: list[str]


def load_items(
    sets: list[EvalSet], options: Options, decoder: Decoder | None, warnings: list[str]
) -> EvalItems:
    """Read the items of all sets, and set each set's `items` and `fields`."""
    items = EvalItems(sets)
    undecoded: list[Documents] = []
    for eval_set in sets:
        start = len(items.ids)
        for source in eval_set.sources:
            if source.format != "tokens":
                found = _items_in(source, _read_eval_file(source, options, warnings), options)
                _add_items(items, eval_set, source.path, start, options, found)
                continue
            for number, block in enumerate(read_blocks(source)):
                if decoder:
                    if number == 0:
                        decoder.check(block.data, source.path)
                    items.text_items += map(Item, decoder.texts(block.data, source.path))
                else:
                    undecoded.append(block.data)
                first_id = len(items.ids) - start
                items.ids += range(first_id, first_id + block.count())
        recorded = _FileItems(harness_logs.items_in_records(eval_set.records), ["query"])
        _add_items(items, eval_set, eval_set.name, start, options, recorded)
        items.text_items[start:] = with_passages(items.text_items[start:])
        eval_set.items = range(start, len(items.ids))
        if not eval_set.items:
            raise InputError(f"{eval_set.name} has no rows with text, so nothing could be checked.")
    if undecoded:
        items.tokens = _join_documents(undecoded)
    return items


def _join_documents(blocks: list[Documents]) -> Sequences:
    """Put the documents end to end, without their separators, in the smallest type that fits."""
    tokens, sizes = [], []
    for documents in blocks:
        starts, lengths = documents.without_separators()
        tokens.append(documents.tokens[concat_ranges(starts, lengths)])
        sizes.append(lengths)
    values = np.concatenate(tokens)
    # The highest value stays free, to stand for the training tokens that do not fit.
    fits_16_bits = 0 <= values.min(initial=0) <= values.max(initial=0) < 65535
    dtype = np.uint16 if fits_16_bits else np.uint32
    return Sequences(values.astype(dtype), np.cumsum(np.concatenate([[0], *sizes])))


def _read_eval_file(source: Source, options: Options, warnings: list[str]) -> list[Row]:
    expected = [*options.eval_fields, *options.eval_labels]
    if source.format == "xlsx":
        return read_workbook(source, expected, warnings)
    return read_rows(source, expected)


def _items_in(source: Source, rows: list[Row], options: Options) -> _FileItems:
    """Make a file's items: from the named fields, a harness's log, or the detected layout."""
    if not rows:
        return _FileItems([], [])
    if options.eval_fields and source.format != "text":
        names = list(options.eval_fields)
        if not all(fields.column(rows, name, fields.names_in(rows)) for name in names):
            rows = harness_logs.lm_eval_docs(rows) or one_row_per_question(rows)
        columns = [_required_column(rows, name, source.path) for name in names]
        items = [_item_from_fields(names, cells) for cells in zip(*columns, strict=True)]
    else:
        rows = harness_logs.lighteval_as_records(rows)
        if harness_logs.are_records(rows):
            return _FileItems(harness_logs.items_in_records(rows), ["query"])
        rows = one_row_per_question(harness_logs.lm_eval_docs(rows) or rows)
        layout = Layout(rows, options.eval_labels, options.answer_field, source.path)
        items = list(layout.items())
        names = list(layout.fields_read)
    return _FileItems(list(zip(rows, prompts.strip_templates(items), strict=True)), names)


def _item_from_fields(names: list[str], cells: Sequence[Any]) -> Item:
    texts = list(itertools.chain(*map(fields.question_in, cells)))
    is_conversation = len(cells) == 1 and (
        "turn" in names[0].casefold() or fields.user_turns(fields.parse_nested(cells[0]))
    )
    return Item(texts, turns=texts if is_conversation else ())


def _required_column(rows: list[Row], name: str, path: str) -> list[Any]:
    present = fields.names_in(rows)
    values = fields.column(rows, name, present) or []
    if not any(map(fields.label, values)):
        raise no_such_field(path, name, present)
    return values


def _add_items(
    items: EvalItems,
    into: EvalSet,
    path: str,
    start: int,
    options: Options,
    found: _FileItems,
) -> None:
    """Append a file's items, ids, answers and labels. Their set begins at item `start`."""
    if not (rows := [row for row, _ in found.items]):
        return
    present = fields.names_in(rows)

    missing = [None] * len(rows)
    into.fields = list(dict.fromkeys(into.fields + found.fields))
    items.text_items += (item for _, item in found.items)
    numbered = enumerate(fields.column(rows, "id", present) or missing, len(items.ids) - start)
    # The documents of any token shards before this file have ids and no answers.
    items.answers += [None] * (len(items.ids) - len(items.answers))
    items.ids += [_as_id(given) if fields.label(given) else number for number, given in numbered]
    if options.answer_field:
        items.answers += _required_column(rows, options.answer_field, path)
    else:
        items.answers += fields.first_column(rows, fields.ANSWERS, present) or missing
    if options.tag_field:
        items.tags += map(fields.tags_in, _required_column(rows, options.tag_field, path))
    for kind, sides in options.shared_fields.items():
        values = _required_column(rows, sides.eval, path)
        items.labels.setdefault(kind, []).extend(map(fields.labels_in, values))


def _as_id(given: Any) -> Any:
    return given if type(given) is int else fields.label(given)
