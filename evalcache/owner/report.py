"""The report of a run, and its summary for the terminal."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from evalcache.hooks.run import Run
from evalcache.ignoring import IgnoreRules
from evalcache.keys import names_task
from evalcache.owner.costs import in_words
from evalcache.terminal import plural

COUNTS = ("requests", "hits", "misses", "stored", "failed", "rechecked")
EXAMPLES_FOR_REASON = 2
_MODELS_IN_SUMMARY = _REASONS_IN_SUMMARY = _PATHS_IN_SUMMARY = 5


def build_report(run: str, events: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Add a run's events up, in total and for each model and task."""
    report: dict[str, Any] = _zeros()
    models: dict[str, dict[str, Any]] = {}
    examples: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    messages: dict[str, dict[str, None]] = {"warning": {}, "error": {}}
    borrowed: dict[str, dict[str, Any]] = {}
    # A model's first requests are counted before any reply has completed its identity.
    completed = {k: v for event in events for k, v in event.get("completed", {}).items()}
    for event in events:
        if lender := event.get("borrowed"):
            borrowed.setdefault(lender["id"], lender | {"hits": 0})["hits"] += lender["hits"]
        for kind in messages.keys() & event.keys():
            messages[kind][event[kind]] = None
        if "counts" not in event:
            continue
        in_brief = completed.get(event["model"]["id"], event["model"])
        model_id, name = in_brief["id"], event["task"]
        if model_id not in models:
            models[model_id] = {**in_brief, **_zeros(), "tasks": {}}
        model = models[model_id]
        task = model["tasks"].get(name) or model["tasks"].setdefault(name, _zeros(name=name))
        for level in (report, model, task):
            for counted, number in event["counts"].items():
                level[counted] += number
            if reasons := event.get("reasons"):
                level["reasons"] = dict(
                    (Counter(level["reasons"]) + Counter(reasons)).most_common()
                )
        for example in event.get("examples", ()):
            kept = examples.setdefault((model_id, name, example["reason"]), [])
            if len(kept) < EXAMPLES_FOR_REASON:
                kept.append({"model_id": model_id, "task": name, **example})
    report["models"] = [
        {**model, "tasks": [task for _, task in sorted(model["tasks"].items(), key=str)]}
        for model in models.values()
    ]
    return report | {
        "run": run,
        "retried": sum(event.get("retried", 0) for event in events),
        "reused_samples": sum(event.get("reused_samples", 0) for event in events),
        "borrowed": list(borrowed.values()),
        "alias_calls": [event["alias_call"] for event in events if "alias_call" in event],
        **{kind: _calls(events, kind) for kind in ("uncached", "allowed")},
        "uncached_models": sorted({e["uncached_model"] for e in events if "uncached_model" in e}),
        "warnings": list(messages["warning"]),
        "errors": list(messages["error"]),
        "explanations": [example for kept in examples.values() for example in kept],
    }


def _calls(events: Sequence[dict[str, Any]], kind: str) -> list[dict[str, Any]]:
    """Return one list of the requests that went past the cache, the most frequent first."""
    found = [event for event in events if event.get("list") == kind]
    found.sort(key=lambda event: -event["calls"])
    return [{name: event[name] for name in ("host", "path", "calls")} for event in found]


def calls_in_summary(events: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Name what --allow has let through, and the uncached requests that look like model calls."""
    named: set[tuple[str, str]] = set()
    for kind, words in (("allowed", "let through"), ("uncached", "not cached")):
        shown = _calls([event for event in events if event.get("is_shown")], kind)
        shown = [each for each in shown if (each["host"], each["path"]) not in named]
        named |= {(each["host"], each["path"]) for each in shown}
        for each in shown[:_PATHS_IN_SUMMARY]:
            yield f"  {words}: {plural(each['calls'], 'call')} to {each['host']}{each['path']}"
        if rest := sum(each["calls"] for each in shown[_PATHS_IN_SUMMARY:]):
            yield f"  {words}: {plural(rest, 'call')} to other paths"


def narrowed(report: dict[str, Any], model: str | None, task: str | None) -> dict[str, Any]:
    """Return the report as if only this model and task had run."""
    events = [
        {
            "model": {k: v for k, v in each.items() if k not in (*COUNTS, "reasons", "tasks")},
            "task": entry["name"],
            "counts": {name: entry[name] for name in COUNTS},
            "reasons": entry["reasons"],
            "examples": [
                example
                for example in report["explanations"]
                if (example["model_id"], example["task"]) == (each["id"], entry["name"])
            ],
        }
        for each in report["models"]
        if model in (None, each["name"]) or each["id"].startswith(model)
        for entry in each["tasks"]
        if task is None or names_task(task, entry["name"])
    ]
    part = build_report(report["run"], events)
    return report | {name: part[name] for name in (*COUNTS, "reasons", "models", "explanations")}


def _zeros(**first: Any) -> dict[str, Any]:
    return {**first, **dict.fromkeys(COUNTS, 0), "reasons": {}}


def summary(report: dict[str, Any], run: Run, calls: Iterable[str]) -> Iterator[str]:
    """Yield the lines that end a run. `calls` holds those about what went past the cache."""
    if run.off and report["requests"]:
        yield f"off: {plural(report['requests'], 'request')}, nothing read or stored"
    elif report["requests"] or report["stored"]:
        yield _counts(report)
        reasons = list(report["reasons"].items())
        for reason, number in reasons[:_REASONS_IN_SUMMARY]:
            yield f"  {plural(number, 'miss')}: {reason}"
        if rest := sum(number for _, number in reasons[_REASONS_IN_SUMMARY:]):
            yield f"  {plural(rest, 'miss')} for other reasons"
        if run.writes and any(each["differences"] for each in report["explanations"]):
            yield f"  to see the changes: evalcache explain {report['run']}"
        if report["retried"]:
            yield f"  {plural(report['retried'], 'attempt')} went wrong, and then got a retry"
        if rules := IgnoreRules(run.ignore_text, run.ignore_field):
            yield f"  left out of the keys: {shlex.join(rules.options)}"
        if (samples := report["reused_samples"]) and not run.replay:
            yield (
                f"  {plural(samples, 'sampled answer')} came from earlier runs; "
                f"for new ones, add: --repeat {report['repeat'] + 1}"
            )
        for lender in report["borrowed"]:
            yield (
                f"  {plural(lender['hits'], 'hit')} borrowed from {lender['name']} "
                f"({lender['id'][:12]}), across {' and '.join(lender['across'])}"
            )
        for call in report["alias_calls"]:
            outcome = "which failed" if call["snapshot"] is None else call["snapshot"] or "no name"
            yield f"  1 small call to resolve the alias {call['name']}: {outcome}"
        if run.recheck:
            yield f"  {plural(report['rechecked'], 'deterministic hit')} rechecked"
        for model in report["models"][:_MODELS_IN_SUMMARY]:
            share = f": {model['hits']:,} of {model['requests']:,} reused"
            trust = "" if model["verified"] else " (identity unverified)"
            yield f"  model {model['name']}{trust}{share if report['models'][1:] else ''}"
            yield f"    identified {model.get('identified', 'by its name')}"
        if more := report["models"][_MODELS_IN_SUMMARY:]:
            yield f"  and {plural(len(more), 'other model')}"
        if costs := in_words(report):
            yield f"  {costs}"
        yield f"  store {run.store}"
        if report["receipt"] and not run.dry_run:
            yield f"  receipt {report['receipt']}"
        for pack in report["packs"]:
            if pack["matches"]:
                yield f"  the receipt matches that of {pack['file']}"
            else:
                yield f"  this run DOES NOT MATCH {pack['file']}"
                yield f"    which has the receipt {pack['receipt']}"
    yield from calls
    if report["uncached_models"]:
        yield f"no receipt, as {' and '.join(report['uncached_models'])} answered uncached"
    if report["config"]:
        yield f"  settings from {report['config']}"
    if run.dry_run:
        yield "dry run: evalcache saw no model call go out, and stored nothing"
    if report["lower_bound"]:
        yield "  the counts are a lower bound: later requests may depend on the missing answers"
    if report["failed"] and run.replay:
        yield f"WARNING: {plural(report['failed'], 'call')} failed again, as in the recorded run."
    elif report["failed"]:
        yield (
            f"WARNING: {plural(report['failed'], 'call')} failed, and the scores may count an "
            "empty answer for each. None was stored: run the same command to retry them."
        )
    yield from (f"WARNING: {message}" for message in report["warnings"])


def _counts(totals: dict[str, Any]) -> str:
    return (
        f"{plural(totals['requests'], 'request')}: {plural(totals['hits'], 'hit')}, "
        f"{plural(totals['misses'], 'miss')}, {totals['stored']:,} stored, "
        f"{totals['failed']:,} failed"
    )
