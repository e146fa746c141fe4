"""The Overview: what each run was, what it reused, and what it cost."""

import datetime
import shlex
from collections import Counter
from typing import Any

from evalcache.runs import diff
from evalcache.runs.comparison import Comparison
from evalcache.terminal import plural

_SHORT_TEXT = 40
_PLAIN_WORDS = {"query": "prompt", "fewshot_samples": "few-shot examples"}


def run_names(comparison: Comparison) -> list[str]:
    """Name each run. Its id or its place is added where several have one name."""
    counts = Counter(run.name for run in comparison.runs)
    names = [
        f"{run.name} ({run.id})" if counts[run.name] > 1 else run.name for run in comparison.runs
    ]
    return [f"{name} #{n + 1}" if names.count(name) > 1 else name for n, name in enumerate(names)]


def same_answers(comparison: Comparison) -> list[int | None]:
    """For each run, return the place of an earlier run that has the same receipt."""
    receipts = [run.record.get("receipt") for run in comparison.runs]
    return [
        receipts.index(receipt) if receipt and receipt in receipts[:place] else None
        for place, receipt in enumerate(receipts)
    ]


def cards(comparison: Comparison) -> list[dict[str, Any]]:
    """Return what the template shows of each run. A record of an earlier release lacks some."""
    return [
        {
            "record": run.record,
            "is_pack": run.pack is not None,
            "repeat": run.repeat,
            "time": _date(run.record["time"]),
            "command": shlex.join(run.record.get("command") or ()),
            "passed_by": _passed_by(run.record),
            "differences": _differences(comparison, place) if place else [],
        }
        for place, run in enumerate(comparison.runs)
    ]


def _passed_by(record: dict[str, Any]) -> dict[str, list[str]]:
    """Describe the calls that the cache did not handle, under a title for each kind."""
    return {
        "Uncached": _lines(record.get("uncached_models")) + _calls(record.get("uncached", ())),
        "Ignored": _lines(record.get("ignored")),
    }


def _calls(uncached: Any) -> list[str]:
    try:
        return [
            f"{each['host']}{each['path']}: {plural(each['calls'], 'call')}" for each in uncached
        ]
    except (LookupError, TypeError, ValueError):  # A stranger's pack may hold anything here.
        return _lines(uncached)


def _lines(value: Any) -> list[str]:
    """Spell a count, a list or a table, with a line for each entry."""
    if isinstance(value, dict):
        return [f"{name}: {', '.join(_lines(member))}" for name, member in value.items() if member]
    if isinstance(value, list):
        return [", ".join(_lines(member)) for member in value]
    return [str(value)] if value else []


def _date(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc):%Y-%m-%d %H:%M} UTC"


def _differences(comparison: Comparison, place: int) -> list[str]:
    """Name what this run's models and requests have otherwise than the first run's."""
    found = diff.of_answers(comparison, place)
    changes = (
        change for each in found["models"] + found["prompts"] for change in each["differences"]
    )
    return list(dict.fromkeys(map(_phrase, changes)))[:12]


def _phrase(change: dict[str, Any]) -> str:
    name, values = change["field"].removeprefix("config."), (change["first"], change["second"])
    if name not in _PLAIN_WORDS and all(map(_is_short, values)):
        return f"{name}: {values[0]} \u2192 {values[1]}"
    return str(_PLAIN_WORDS.get(name, name))


def _is_short(value: Any) -> bool:
    if isinstance(value, str):  # A digest, which starts with "#", tells a reader nothing.
        return len(value) <= _SHORT_TEXT and not value.startswith("#")
    return value is None or isinstance(value, int | float)
