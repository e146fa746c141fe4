"""The report of a run, and its summary for the terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from evalcache.engine.settings import Settings

COUNTS = ("requests", "hits", "misses", "stored", "failed")
_MODELS_IN_SUMMARY = 5


def build_report(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    report: dict[str, Any] = dict.fromkeys(COUNTS, 0)
    models: dict[str, dict[str, Any]] = {}
    messages: dict[str, dict[str, None]] = {"warning": {}, "error": {}}
    for event in events:
        for kind in messages.keys() & event.keys():
            messages[kind][event[kind]] = None
        if "counts" not in event:
            continue
        zeros = dict.fromkeys(COUNTS, 0)
        model = models.setdefault(event["model"]["id"], {**event["model"], **zeros, "tasks": {}})
        task = model["tasks"].setdefault(event["task"], {"name": event["task"], **zeros})
        for level in (report, model, task):
            for name, number in event["counts"].items():
                level[name] += number
    report["models"] = [
        {**model, "tasks": [task for _, task in sorted(model["tasks"].items())]}
        for model in models.values()
    ]
    report["warnings"] = list(messages["warning"])
    report["errors"] = list(messages["error"])
    return report


def summary(report: dict[str, Any], settings: Settings) -> Iterator[str]:
    if not report["requests"]:
        if not report["errors"]:
            yield (
                "no request reached the cache. If the command did run a model, it used a harness "
                "or a Python process that evalcache does not cover."
            )
    elif settings.off:
        yield f"off: {plural(report['requests'], 'request')}, nothing read or stored"
    else:
        yield _counts(report)
        for model in report["models"][:_MODELS_IN_SUMMARY]:
            share = f": {model['hits']:,} of {model['requests']:,} reused"
            trust = "" if model["verified"] else " (identity unverified)"
            yield f"  model {model['name']}{trust}{share if report['models'][1:] else ''}"
        if more := report["models"][_MODELS_IN_SUMMARY:]:
            yield f"  and {plural(len(more), 'other model')}"
        yield f"  store {settings.store}"
    if report["failed"]:
        yield (
            f"WARNING: {plural(report['failed'], 'call')} failed, and the scores count an empty "
            "answer for each. None was stored: run the same command to retry them."
        )
    yield from (f"WARNING: {message}" for message in report["warnings"])
    yield from (f"ERROR: {message}" for message in report["errors"])


def plural(number: int, noun: str) -> str:
    ending = "" if number == 1 else "es" if noun.endswith("s") else "s"
    return f"{number:,} {noun}{ending}"


def _counts(totals: dict[str, Any]) -> str:
    return (
        f"{plural(totals['requests'], 'request')}: {plural(totals['hits'], 'hit')}, "
        f"{plural(totals['misses'], 'miss')}, {totals['stored']:,} stored, "
        f"{totals['failed']:,} failed"
    )
