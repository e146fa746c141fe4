"""Eval rows with fields inside fields, and with several questions under one passage."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.fields import Row

ASKING = {"question", "questions", "prompt", "problem", "query", "instruction"}
_SAMPLE = 200
_TOOL_FIELDS = {"tools", "functions", "function"}
_SIGNATURES = {"parameters", "input_schema", "inputSchema", "required_parameters"}


def leaves(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no object, under its name with dots. Tool schemas are left out."""
    for name, raw in row.items():
        if _declares_tools(name, raw):
            continue
        value = fields.parsed(raw)
        if (
            isinstance(value, dict)
            and not fields.role(value)
            and prefix.count(".") < fields.DEEPEST
        ):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _declares_tools(name: str, value: Any) -> bool:
    """Tools are what a model may answer with, and a copy of the question may offer others."""
    if isinstance(value, str) and not fields.may_be_nested(value):
        return False
    if name.casefold() in _TOOL_FIELDS:
        return True
    value = fields.decoded(value)
    tool = fields.decoded(value[0]) if isinstance(value, list) and value else value
    if not isinstance(tool, dict) or not ASKING.isdisjoint(tool):
        return False
    return tool.get("type") == "function" or ("name" in tool and not _SIGNATURES.isdisjoint(tool))


def last_name(name: str) -> str:
    return fields.plain_name(name.rpartition(".")[2])


def one_for_each_question(rows: list[Row]) -> list[Row]:
    """Questions that are listed under a passage get a row each, with a copy of the passage."""
    for _ in range(fields.DEEPEST):
        if not (name := _list_of_questions(rows[:: len(rows) // _SAMPLE + 1])):
            break
        rows = [inner for row in rows for inner in _spread(dict(leaves(row)), name)]
    return rows


def _list_of_questions(rows: list[Row]) -> str | None:
    """None if the rows ask something themselves, as their lists are then examples or options."""
    asked = set()
    lists: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for name, value in leaves(row):
            if isinstance(value, list):
                lists[name] += value
            elif isinstance(value, str) and last_name(name) in ASKING:
                asked.add(value)
    if len(asked) > len(rows) / 2:
        return None
    for name, members in lists.items():
        if members and (last_name(name) == "questions" or _asks(members)):
            return name if len(set(map(repr, members))) > len(members) / 2 else None
    return None


def _asks(members: list[Any]) -> bool:
    def is_question(name: str, value: Any) -> bool:
        if fields.is_records(value):
            return _asks(value)
        return last_name(name) in ASKING or (isinstance(value, str) and value.rstrip()[-1:] == "?")

    records: Iterator[Row] = (each if fields.is_records([each]) else {} for each in members)
    return statistics.fmean(any(is_question(*leaf) for leaf in leaves(r)) for r in records) > 0.5


def _spread(row: Row, name: str) -> Iterator[Row]:
    members = row.get(name)
    if not isinstance(members, list):
        yield row
        return
    # A list as long as that of the questions has a member for each.
    beside = {k: v for k, v in row.items() if isinstance(v, list) and len(v) == len(members)}
    outer = {k: v for k, v in row.items() if k not in beside and k != "id"}
    for number, member in enumerate(members):
        own = member if isinstance(member, dict) else {"question": member}
        shared = outer | {key: values[number] for key, values in beside.items() if key != name}
        yield {f"outer.{key}" if key in own else key: value for key, value in shared.items()} | own
