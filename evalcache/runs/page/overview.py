"""Builds the page's Overview: what each run was, what it reused, and what it cost."""

import dataclasses
import datetime
import shlex
from collections import Counter
from typing import Any

from evalcache.runs.comparison import Comparison
from evalcache.runs.diff import diff_answers
from evalcache.terminal import plural

_SHORT_TEXT = 40
_DIFFERENCES_NAMED = 12
_PLAIN_WORDS = {"query": "prompt", "fewshot_samples": "few-shot examples"}


@dataclasses.dataclass(frozen=True)
class Card:
    """What the Overview shows of one run."""

    # A record of an earlier release lacks some fields, which the template allows for.
    record: dict[str, Any]
    is_pack: bool
    repeat: int
    time: str
    command: str
    # Lines about the calls that the cache did not handle, under a title for each kind.
    uncached: dict[str, list[str]]
    # A phrase for each field in which its models or requests differ from the first run's.
    differences: list[str]


def run_names(comparison: Comparison) -> list[str]:
    """Name each run. Where several have one name, add its id, and if need be its position."""
    counts = Counter(run.name for run in comparison.runs)
    names = [
        f"{run.name} ({run.id})" if counts[run.name] > 1 else run.name for run in comparison.runs
    ]
    return [f"{name} #{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def earlier_runs_with_same_answers(comparison: Comparison) -> list[int | None]:
    """For each run, return the index of an earlier run that has the same receipt, or None."""
    receipts = [run.record.get("receipt") for run in comparison.runs]
    return [
        receipts.index(receipt) if receipt and receipt in receipts[:index] else None
        for index, receipt in enumerate(receipts)
    ]


def build_cards(comparison: Comparison) -> list[Card]:
    """Return a card for each run."""
    return [
        Card(
            record=run.record,
            is_pack=run.pack is not None,
            repeat=run.repeat,
            time=_date(run.record["time"]),
            command=shlex.join(run.record.get("command") or ()),
            uncached=_uncached_calls(run.record),
            differences=_differences_from_first(comparison, index) if index else [],
        )
        for index, run in enumerate(comparison.runs)
    ]


def _uncached_calls(record: dict[str, Any]) -> dict[str, list[str]]:
    return {
        "Uncached": _as_lines(record.get("uncached_models"))
        + _call_counts(record.get("uncached", ())),
        "Ignored": _as_lines(record.get("ignored")),
    }


def _call_counts(uncached: Any) -> list[str]:
    try:
        return [
            f"{each['host']}{each['path']}: {plural(each['calls'], 'call')}" for each in uncached
        ]
    except (LookupError, TypeError, ValueError):  # A stranger's pack may hold anything here.
        return _as_lines(uncached)


def _as_lines(value: Any) -> list[str]:
    """Spell a count, a list or a table, with a line for each entry."""
    if isinstance(value, dict):
        return [
            f"{name}: {', '.join(_as_lines(member))}" for name, member in value.items() if member
        ]
    if isinstance(value, list):
        return [", ".join(_as_lines(member)) for member in value]
    return [str(value)] if value else []


def _date(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc):%Y-%m-%d %H:%M} UTC"


def _differences_from_first(comparison: Comparison, run: int) -> list[str]:
    found = diff_answers(comparison, run)
    changes = (
        change for each in found["models"] + found["prompts"] for change in each["differences"]
    )
    return list(dict.fromkeys(map(_phrase, changes)))[:_DIFFERENCES_NAMED]


def _phrase(change: dict[str, Any]) -> str:
    name, values = change["field"].removeprefix("config."), (change["first"], change["second"])
    if name not in _PLAIN_WORDS and all(map(_is_short, values)):
        return f"{name}: {values[0]} \u2192 {values[1]}"
    return str(_PLAIN_WORDS.get(name, name))


def _is_short(value: Any) -> bool:
    if isinstance(value, str):  # A digest, which starts with "#", tells a reader nothing.
        return len(value) <= _SHORT_TEXT and not value.startswith("#")
    return value is None or isinstance(value, int | float)
