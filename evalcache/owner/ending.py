"""Sums a run up: its report and receipt, and at its end its record and summary."""

from collections.abc import Sequence
from typing import Any

from evalcache.canonical import map_text
from evalcache.errors import EvalcacheError
from evalcache.hooks import credentials
from evalcache.hooks.messages import Close, Ending, Event
from evalcache.owner import lookup
from evalcache.owner.costs import with_costs
from evalcache.owner.receipt import receipt_of
from evalcache.owner.record import record_of
from evalcache.owner.report import build_report, calls_in_summary, summary
from evalcache.owner.state import RunState
from evalcache.store import layout, removal, runs
from evalcache.terminal import plural

_FAILED_FIRST = "The command failed first, so no request reached the cache."
_COPIES = (
    "The repeats of each sampled request are all copies of one another, so they count as one "
    "sample. Check for a fixed seed that is sent with every request."
)
_UNUSED = (
    "The command ended and no request reached the cache. If it did call a model, it did so in a "
    "way that evalcache does not cover. For a program that is not Python, add --proxy."
)


def flush(state: RunState, **how: bool) -> None:
    """Store what is pending in a run, and in the sessions inside it."""
    for member in list(state.shared.members):
        if state in member.chain:
            lookup.commit_unnamed(member, is_last=True)
            member.flush(**how)


def stamp(state: RunState) -> dict[str, Any]:
    """Return the receipt so far, for a harness's results, and let the run be found by it."""
    flush(state)  # An answer that loses a race gets another key.
    receipt = _receipt(state, build_report("", state.ledger.events()), state.ledger.used())
    state.note({"stamped": receipt})
    return {"receipt": receipt}


def report_so_far(state: RunState) -> dict[str, Any]:
    flush(state)
    return _report(state, state.ledger.events(), state.ledger.used())


def close(state: RunState, message: Close) -> Ending:
    """End a run: store what waits, save its record, and return its report and summary."""
    state.has_ended = True
    flush(state, probes_again=True, is_last=True)
    events, used = state.ledger.events(), state.ledger.used()
    report = _report(state, events, used)
    is_used, cleared = report["requests"] or report["stored"], []
    if is_used and state.run.writes:
        _record(state, report, used, message)
        cleared = _keep_within_size(state, report)
    elif is_used and state.run.tag:
        report["warnings"].append(f"The run was not recorded, so it has no tag {state.run.tag}.")
    if not is_used and any("follower" in event for event in events):
        return Ending(report, [])  # Rank 0 counts for all, so this rank has nothing to sum up.
    if not (is_used or report["errors"] or report["uncached_models"]):
        report["warnings"].append(_FAILED_FIRST if message.has_failed else _UNUSED)
    told = {event["warning"] for event in events if event.get("in_summary") is False}
    untold = [warning for warning in report["warnings"] if warning not in told]
    errors = [error for error in report["errors"] if error != message.raised]
    lines = (
        list(summary(report | {"warnings": untold}, state.run, calls_in_summary(events))) + cleared
    )
    return Ending(report, lines + [f"ERROR: {e}" for e in errors if state.is_first_to_tell(e)])


def _record(state: RunState, report: dict[str, Any], used: runs.Used, message: Close) -> None:
    """Save the run's record. If that fails, drop the receipt, which nobody could look up."""
    try:
        runs.save(
            state.stores()[0], record_of(state, report, message), used, state.ledger.failures()
        )
    except (OSError, EvalcacheError) as error:
        report["receipt"] = None
        tag = f" and no tag {state.run.tag}" if state.run.tag else ""
        report["warnings"].append(
            f"The run has no receipt{tag}, because what it used cannot be recorded in "
            f"{state.run.store}: {getattr(error, 'strerror', None) or error}. To use a store that "
            "you cannot write, give it as --from, or add --replay."
        )


def _keep_within_size(state: RunState, report: dict[str, Any]) -> list[str]:
    """Apply the config's `max-size`, and return the summary's lines about that."""
    if (most_bytes := state.run.max_size) is None:
        return []
    files = state.stores()[0]
    try:
        removed, size = removal.keep_within(files, most_bytes), removal.size_of(files)
    except (OSError, EvalcacheError) as error:
        report["warnings"].append(f"The store could not be held to max-size: {error}")
        return []
    if size > most_bytes:
        report["warnings"].append(
            "The store is still larger than max-size, as tagged runs' answers and the records of "
            f"runs stay. See: {layout.command(files, 'runs')}"
        )
    if not removed:
        return []
    return [f"  removed the {plural(removed, 'least recently used answer')}, to keep to max-size"]


def _report(state: RunState, events: Sequence[Event], used: runs.Used) -> dict[str, Any]:
    run = state.run
    report = with_costs(build_report(run.id, events), state.spending, events)
    receipt = _receipt(state, report, used)
    for name in sorted({event["vouched"] for event in events if "vouched" in event}):
        report["warnings"].append(f"The identity of {name} is taken on the pack's word.")
        for model in report["models"]:
            model.update(verified=False, identified="on the pack's word")
    if _are_all_copies(events):
        report["warnings"].append(_COPIES)
    report |= {
        "repeat": run.repeat,
        "ignored": {"text": list(run.ignore_text), "fields": list(run.ignore_field)},
        "receipt": receipt,
        "packs": [
            {"file": pack.file, "receipt": pack.receipt, "matches": pack.receipt == receipt}
            for pack in state.packs
        ],
        "config": run.config_file,
        "lower_bound": bool(report["misses"]) and any("stopped" in event for event in events),
    }
    return dict(map_text(report, credentials.mask))


def _receipt(state: RunState, report: dict[str, Any], used: runs.Used) -> str | None:
    # The hits of a replay that has missed could pass for the whole of another run.
    is_partial = report["uncached_models"] or (state.run.replay and report["misses"])
    was_refused = state.ledger.events("refused") or state.ledger.events("over_budget")
    return (
        None
        if state.run.off or is_partial or was_refused
        else receipt_of(used, state.ledger.failures())
    )


def _are_all_copies(events: Sequence[Event]) -> bool:
    samples: dict[str, dict[str, str]] = {}
    for question, key, answer in (each for event in events for each in event.get("samples", ())):
        samples.setdefault(question, {})[key] = answer
    kinds = [len(set(answers.values())) for answers in samples.values() if len(answers) > 1]
    return set(kinds) == {1}
