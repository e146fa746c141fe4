"""The eval side, which is held in memory."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from evalcache.engine.report import plural
from evalcache.errors import InputError
from evalcache.leaks.inputs import fields, shards
from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.questions import default_questions, no_such_field
from evalcache.leaks.inputs.sources import KINDS, Source, find_sources
from evalcache.leaks.options import Options
from evalcache.leaks.words import Symbols, excerpt, to_symbols

_TOKENS_SHOWN = 24


@dataclasses.dataclass
class EvalSet:
    name: str
    sources: list[Source]
    # Its items' numbers among those of all sets.
    items: range = range(0)
    fields: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Items:
    """The items of all eval sets, column by column."""

    sets: list[EvalSet]
    symbols: Symbols = dataclasses.field(init=False)
    ids: list[Any] = dataclasses.field(default_factory=list)
    texts: list[str] = dataclasses.field(default_factory=list)
    # The fields, turns or list members that each text is joined from.
    pieces: list[list[str]] = dataclasses.field(default_factory=list)
    answers: list[Any] = dataclasses.field(default_factory=list)
    tags: list[list[str]] = dataclasses.field(default_factory=list)
    # By the kind of finding: each item's values in --id-field or --source-field.
    labels: dict[str, list[list[str]]] = dataclasses.field(default_factory=dict)

    @property
    def are_tokens(self) -> bool:
        return self.sets[0].sources[0].format == "tokens"

    def shown(self, item: int) -> str:
        if not self.are_tokens:
            return excerpt(self.texts[item])
        return show_tokens(np.frombuffer(self.symbols.text(item), shards.TOKEN))


def show_tokens(tokens: Any) -> str:
    more = f" ... ({len(tokens):,} tokens)" if len(tokens) > _TOKENS_SHOWN else ""
    return " ".join(map(str, tokens[:_TOKENS_SHOWN].tolist())) + more


def find_sets(paths: Sequence[str], warnings: list[str]) -> list[EvalSet]:
    """Each path is a set, but the shards that a shell has expanded from one pattern are one."""
    sets: list[EvalSet] = []
    for path in dict.fromkeys(paths):
        sources = find_sources(path, warnings)
        if not sources and "_bytes_" in path:
            continue
        if not sources:
            raise InputError(f"{path} holds no file with rows. Give {KINDS}.")
        series = {source.series for source in sources + (sets[-1].sources if sets else [])}
        if sets and sources[0].format == "tokens" and len(series) == 1:
            sets[-1].sources += sources
            sets[-1].name = series.pop().replace("#", "*")
        else:
            sets.append(EvalSet(path, sources))
    if not sets:
        raise InputError(f"{paths[0]} holds no tokens. Name the shards beside it.")
    return sets


def load_items(sets: list[EvalSet], options: Options, warnings: list[str]) -> Items:
    items, runs = Items(sets), []
    for each in sets:
        start = len(items.ids)
        if items.are_tokens:
            for _, tokens in shards.whole_documents(each.sources, options.bos):
                runs.append(tokens)
                done = len(items.ids) - start
                items.ids += range(done, done + len(shards.documents(tokens, options.bos)[0]))
        else:
            for source in each.sources:
                _add_rows(items, each, source, start, options)
        each.items = range(start, len(items.ids))
    items.symbols = shards.to_symbols(runs, options.bos) if runs else to_symbols(items.texts)
    for each in sets:
        blank = int((np.diff(items.symbols.bounds)[each.items] == 0).sum()) if each.items else 0
        if blank == len(each.items):
            raise InputError(f"{each.name} has no rows with text, so nothing could be checked.")
        if blank:
            warnings.append(
                f"Not checked, for lack of text: {plural(blank, 'row')} of {each.name}."
            )
    return items


def _add_rows(items: Items, into: EvalSet, source: Source, start: int, options: Options) -> None:
    rows = read_rows(source, [*options.eval_fields, *options.label_fields])
    if not rows:
        return
    present = fields.names_in(rows)

    def optional(*names: str) -> list[Any]:
        found = (fields.column(rows, name, present) for name in names)
        return next(filter(None, found), [None] * len(rows))

    def required(name: str) -> list[Any]:
        values = optional(name)
        if not any(map(fields.label, values)):
            raise no_such_field(source, name, present)
        return values

    if options.eval_fields and source.format != "text":
        columns = {name: required(name) for name in options.eval_fields}
        questions = [
            {name: fields.question_in(values[number]) for name, values in columns.items()}
            for number in range(len(rows))
        ]
    else:
        questions = default_questions(source, rows)
    into.fields = list(dict.fromkeys(itertools.chain(into.fields, *questions)))
    pieces = [list(itertools.chain(*question.values())) for question in questions]
    items.pieces += pieces
    items.texts += map("\n".join, pieces)
    numbered = enumerate(optional("id"), len(items.ids) - start)
    items.ids += [_as_id(given) if fields.label(given) else number for number, given in numbered]
    items.answers += (
        required(options.answer_field) if options.answer_field else optional(*fields.ANSWERS)
    )
    if options.tag_field:
        items.tags += map(fields.tags_in, required(options.tag_field))
    for kind, name in options.shared_fields.items():
        items.labels.setdefault(kind, []).extend(map(fields.labels_in, required(name)))


def _as_id(given: Any) -> Any:
    return given if type(given) is int else fields.label(given)
