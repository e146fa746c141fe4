"""Lists of ids that were drawn from an eval set."""

import dataclasses
import re
from collections import defaultdict
from typing import NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.blocks import read_rows
from evalcache.leaks.inputs.items import EvalSet, Items
from evalcache.leaks.inputs.sources import Source, list_files
from evalcache.leaks.options import Options


class Draw(NamedTuple):
    name: str
    pool: EvalSet
    items: list[int]


def items_by_id(items: Items, pool: EvalSet) -> dict[str, list[int]]:
    """An item goes by its value in --id-field, and by its `id` or number."""
    own: dict[str, list[int]] = defaultdict(list)
    named: dict[str, list[int]] = defaultdict(list)
    for item in pool.items:
        own[fields.label(items.ids[item])].append(item)
        for name in items.labels["shared_id"][item] if "shared_id" in items.labels else ():
            named[name].append(item)
    return {**own, **named}


def read_draws(items: Items, options: Options, warnings: list[str]) -> list[Draw]:
    pools = [(pool, items_by_id(items, pool)) for pool in items.sets] if options.draws else []
    draws = []
    for path in options.draws:
        if not (sources := list_files(path, warnings, options.exclude, "text").sources):
            raise InputError(f"{path} holds no list of ids.")
        draws += [_draw(source, pools, options) for source in sources]
    return draws


def _draw(
    source: Source, pools: list[tuple[EvalSet, dict[str, list[int]]]], options: Options
) -> Draw:
    known = set().union(*(ids for _, ids in pools))
    drawn = _ids_in(source, known, options)
    if not drawn:
        raise InputError(f"{source.path} lists no ids.")
    fitting = [(pool, ids) for pool, ids in pools if ids.keys() >= set(drawn)]
    if not fitting:
        absent = next((name for name in drawn if name not in known), None)
        raise InputError(
            f"{source.path} lists the id {absent!r}, which no eval row has. A row goes by its "
            "`id`, or else by its number from 0; for another field, give: --id-field NAME"
            if absent
            else f"{source.path} lists ids of several eval sets. Give them as one folder or glob."
        )
    pool, ids = fitting[0]
    if fitting[1:] or any(ids[name][1:] for name in drawn):
        raise InputError(
            f"The ids in {source.path} fit more than one eval row. Give one eval set, with "
            "an id of its own for each row."
        )
    return Draw(source.path, pool, [ids[name][0] for name in drawn])


def _ids_in(source: Source, known: set[str], options: Options) -> list[str]:
    names = [*options.eval_ids, "id", "eval_id"]
    is_table = source.format in ("csv", "tsv")
    as_lines = dataclasses.replace(source, format="text")
    if source.format == "text" or is_table:
        lines = [fields.label(row["text"]) for row in read_rows(as_lines)]
        listed = [name for line in lines for name in _split(line, known)]
        if not is_table or known.issuperset(listed):
            is_headed = listed and listed[0] not in known and fields.plain_name(listed[0]) in names
            return listed[1:] if is_headed else listed
    rows = read_rows(source, names)
    present = fields.names_in(rows)
    for name in [*names, *(present if len(present) == 1 else ())]:
        if values := fields.column(rows, name, present):
            flat = [v for value in values for v in (value if isinstance(value, list) else [value])]
            return list(filter(None, map(fields.label, flat)))
    if rows:
        raise InputError(f"{source.path} has no column of ids. Name it `id`.")
    return []


def _split(line: str, known: set[str]) -> list[str]:
    """A line holds one id, or several."""
    if line in known or line.startswith("#"):
        return [line] if line in known else []
    return [fields.label(part.strip("\"'")) for part in re.findall(r"[^\s,;]+", line)]
