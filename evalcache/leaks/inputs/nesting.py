"""Flattens eval rows that have fields inside fields, or several questions under one passage."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.fields import Row

# A field with one of these words in its name holds a question.
QUESTION_TERMS = {"question", "questions", "prompt", "problem", "query", "instruction"}
_SAMPLE = 200
_TOOL_FIELDS = {"tools", "functions", "function"}
_SIGNATURES = {"parameters", "input_schema", "inputSchema", "required_parameters"}


def leaves(row: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is not an object, under its dotted name. Tool schemas are left out."""
    for name, raw in row.items():
        if _declares_tools(name, raw):
            continue
        value = fields.parse_nested(raw)
        if (
            isinstance(value, dict)
            and not fields.role(value)
            and prefix.count(".") < fields.MAX_DEPTH
        ):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _declares_tools(name: str, value: Any) -> bool:
    """Return whether a field lists tools. A copy of the question may offer other tools."""
    if isinstance(value, str) and not fields.may_be_nested(value):
        return False
    if name.casefold() in _TOOL_FIELDS:
        return True
    value = fields.parse_json(value)
    tool = fields.parse_json(value[0]) if isinstance(value, list) and value else value
    if not isinstance(tool, dict) or not QUESTION_TERMS.isdisjoint(tool):
        return False
    return tool.get("type") == "function" or ("name" in tool and not _SIGNATURES.isdisjoint(tool))


def leaf_name(name: str) -> str:
    """Return the part of a dotted field name after its last dot, as `plain_name` spells it."""
    return fields.plain_name(name.rpartition(".")[2])


def one_row_per_question(rows: list[Row]) -> list[Row]:
    """Give each question that is listed under a passage a row, with a copy of the passage."""
    for _ in range(fields.MAX_DEPTH):
        if not (name := _list_of_questions(rows[:: len(rows) // _SAMPLE + 1])):
            break
        rows = [inner for row in rows for inner in _rows_from_list(dict(leaves(row)), name)]
    return rows


def _list_of_questions(rows: list[Row]) -> str | None:
    """Return the name of the field that lists each row's questions, if there is one.

    If the rows have a question of their own, their lists are examples or options.
    """
    asked = set()
    lists: dict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for name, value in leaves(row):
            if isinstance(value, list):
                lists[name] += value
            elif isinstance(value, str) and leaf_name(name) in QUESTION_TERMS:
                asked.add(value)
    if len(asked) > len(rows) / 2:
        return None
    for name, members in lists.items():
        if members and (leaf_name(name) == "questions" or _are_questions(members)):
            return name if len(set(map(repr, members))) > len(members) / 2 else None
    return None


def _are_questions(members: list[Any]) -> bool:
    """Return whether most members of a list are objects that hold a question."""

    def is_question(name: str, value: Any) -> bool:
        if fields.is_records(value):
            return _are_questions(value)
        return leaf_name(name) in QUESTION_TERMS or (
            isinstance(value, str) and value.rstrip()[-1:] == "?"
        )

    records: Iterator[Row] = (each if fields.is_records([each]) else {} for each in members)
    return statistics.fmean(any(is_question(*leaf) for leaf in leaves(r)) for r in records) > 0.5


def _rows_from_list(row: Row, name: str) -> Iterator[Row]:
    """Yield a row for each member of the list in field `name`."""
    members = row.get(name)
    if not isinstance(members, list):
        yield row
        return
    # A list as long as that of the questions has a member for each.
    parallel_lists = {
        k: v for k, v in row.items() if isinstance(v, list) and len(v) == len(members)
    }
    outer = {k: v for k, v in row.items() if k not in parallel_lists and k != "id"}
    for number, member in enumerate(members):
        own = member if isinstance(member, dict) else {"question": member}
        shared = outer | {
            key: values[number] for key, values in parallel_lists.items() if key != name
        }
        yield {f"outer.{key}" if key in own else key: value for key, value in shared.items()} | own
