"""`--draw`: reads lists of ids, each of which names a subset of an eval set."""

import dataclasses
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.eval_sets import EvalItems, EvalSet
from evalcache.leaks.inputs.sources import Source, list_files
from evalcache.leaks.options import Options


class Draw(NamedTuple):
    """A subset of an eval set: the path of the file that lists it, and its items' numbers."""

    name: str
    eval_set: EvalSet
    items: list[int]


def items_by_id(items: EvalItems, eval_set: EvalSet) -> dict[str, list[int]]:
    """Return the items that each id names. A value of `--id-field` wins over an `id` or number."""
    own: dict[str, list[int]] = defaultdict(list)
    named: dict[str, list[int]] = defaultdict(list)
    for item in eval_set.items:
        own[fields.label(items.ids[item])].append(item)
        if "shared_id" in items.labels:
            for name in items.labels["shared_id"][item]:
                named[name].append(item)
    return {**own, **named}


def read_draws(items: EvalItems, options: Options, warnings: list[str]) -> list[Draw]:
    """Read the files after `--draw`, and match each to the eval set that has its ids."""
    if not options.draws:
        return []
    ids_by_set = [(eval_set, items_by_id(items, eval_set)) for eval_set in items.sets]
    draws = []
    for path in options.draws:
        if not (sources := list_files(path, warnings, options.exclude, "text").sources):
            raise InputError(f"{path} holds no list of ids.")
        draws += [_read_draw(source, ids_by_set, options) for source in sources]
    return draws


def _read_draw(
    source: Source, ids_by_set: list[tuple[EvalSet, dict[str, list[int]]]], options: Options
) -> Draw:
    known = set().union(*(ids for _, ids in ids_by_set))
    drawn = _ids_in(source, known, options)
    if not drawn:
        raise InputError(f"{source.path} lists no ids.")
    fitting = [(eval_set, ids) for eval_set, ids in ids_by_set if ids.keys() >= set(drawn)]
    if not fitting:
        if absent := next((name for name in drawn if name not in known), None):
            raise InputError(
                f"{source.path} lists the id {absent!r}, which no eval row has. A row goes by its "
                "`id`, or else by its number from 0; for another field, give: --id-field NAME"
            )
        raise InputError(
            f"{source.path} lists ids of several eval sets. Give them as one folder or glob."
        )
    eval_set, ids = fitting[0]
    if len(fitting) > 1 or any(len(ids[name]) > 1 for name in drawn):
        raise InputError(
            f"The ids in {source.path} fit more than one eval row. Give one eval set, with "
            "an id of its own for each row."
        )
    return Draw(source.path, eval_set, [ids[name][0] for name in drawn])


def _ids_in(source: Source, known: set[str], options: Options) -> list[str]:
    """Return the ids in a file of lines, a table or JSON. `known` has all ids of the eval sets."""
    names = [*options.eval_ids, "id", "eval_id"]
    is_table = source.format in ("csv", "tsv")
    as_lines = dataclasses.replace(source, format="text")
    if source.format == "text" or is_table:
        lines = [fields.label(row["text"]) for row in read_rows(as_lines)]
        listed = [name for line in lines for name in _ids_on_line(line, known)]
        if not is_table or known.issuperset(listed):
            is_headed = listed and listed[0] not in known and fields.plain_name(listed[0]) in names
            return listed[1:] if is_headed else listed
    rows = read_rows(source, names)
    present = fields.names_in(rows)
    if len(present) == 1:  # A single column holds the ids, whatever its name.
        names += present
    for name in names:
        if values := fields.column(rows, name, present):
            flat = itertools.chain.from_iterable(map(fields.as_list, values))
            return list(filter(None, map(fields.label, flat)))
    if rows:
        raise InputError(f"{source.path} has no column of ids. Name it `id`.")
    return []


def _ids_on_line(line: str, known: set[str]) -> list[str]:
    if line in known:
        return [line]
    if line.startswith("#"):
        return []
    return [fields.label(part.strip("\"'")) for part in re.findall(r"[^\s,;]+", line)]
