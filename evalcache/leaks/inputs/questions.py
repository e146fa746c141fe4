"""Which part of an eval row is the item, if the user has not said."""

from collections import Counter
from typing import Any

from evalcache.errors import InputError
from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.fields import Row
from evalcache.leaks.inputs.sources import Source

# They complete an instruction, or a stem such as "Which of these is true?".
_COMPANIONS = ("input", "context", "passage", "choices", "options")


def default_questions(source: Source, rows: list[Row]) -> list[dict[str, list[str]]]:
    """For each row, the texts of each field that belongs to its item."""
    present = fields.names_in(rows)

    def texts(name: str) -> list[list[str]]:
        values = fields.column(rows, name, present)
        return list(map(fields.question_in, values)) if values else [[]] * len(rows)

    columns = {name: texts(name) for name in (*fields.QUESTIONS, *_COMPANIONS)}
    known = [name for name in fields.QUESTIONS if any(columns[name])]
    if not known:
        name = _unknown_field(source, rows)
        known, columns[name] = [name], texts(name)
    firsts = [next((name for name in known if columns[name][n]), None) for n in range(len(rows))]
    stems = [tuple(columns[name][n]) if name else () for n, name in enumerate(firsts)]
    counts = Counter(stems)

    def chosen(number: int, first: str) -> list[str]:
        repeats = counts[stems[number]]
        if repeats > max(len(rows) / 2, 1):
            return [first, *known, *_COMPANIONS]
        return [
            first,
            *(_COMPANIONS if repeats > 1 else _COMPANIONS[:2] * (first == "instruction")),
        ]

    return [
        {name: columns[name][n] for name in chosen(n, first) if columns[name][n]} if first else {}
        for n, first in enumerate(firsts)
    ]


def _unknown_field(source: Source, rows: list[Row]) -> str:
    name = fields.longest(rows)
    if not name:
        raise no_text(source, fields.names_in(rows))
    values: list[Any] = [fields.parsed(row.get(name)) for row in rows]
    if nested := [value for value in values if isinstance(value, dict)]:
        present = fields.names_in(nested)
        inner = next((n for n in fields.QUESTIONS if fields.column(nested, n, present)), None)
        return f"{name}.{inner or _unknown_field(source, nested)}"
    if any(map(fields.is_records, values)):
        raise InputError(
            f"Each row of {source.path} holds several records in {name!r}. Save it with one item "
            "in each row."
        )
    return name


def no_such_field(source: Source, name: str, present: set[str]) -> InputError:
    return InputError(f"No row of {source.path} has a value in {name!r}. {_listing(present)}")


def no_text(source: Source, present: set[str]) -> InputError:
    return InputError(
        f"No field of {source.path} looks like its text. {_listing(present)} "
        "Name one with: --field NAME"
    )


def _listing(present: set[str]) -> str:
    return f"Its fields are: {', '.join(sorted(filter(None, present))[:20]) or 'none'}."
