"""What a store keeps of a run, beside its report."""

import time
from typing import TYPE_CHECKING, Any

from evalcache.canonical import map_text
from evalcache.hooks import credentials
from evalcache.hooks.messages import Close
from evalcache.identity.commands import command_without_secrets
from evalcache.identity.runtime import version_of

if TYPE_CHECKING:
    from evalcache.owner.state import RunState


def record_of(state: "RunState", report: dict[str, Any], close: Close) -> dict[str, Any]:
    """Return the report with all else that `runs`, `pack` and a replay need of the run."""
    run, events = state.run, state.ledger.events()
    versions = {"evalcache": version_of("llm-evalcache")}
    versions |= {
        name: version for event in events for name, version in event.get("versions", {}).items()
    }
    # A script may have opened other stores, in which a pack must look for its answers too.
    stores = {event["store"] for event in events if "store" in event}
    checkpoints: dict[str, list[Any]] = {}
    for checkpoint in (event["checkpoint"] for event in events if "checkpoint" in event):
        if checkpoint not in (known := checkpoints.setdefault(checkpoint["name"], [])):
            known.append(checkpoint)
    uncached = [event for event in events if event.get("list") == "uncached" and event["is_shown"]]
    record = report | {
        "time": time.time(),
        "tag": run.tag,
        "command": command_without_secrets(close.command),
        "options": {
            "strict": run.strict,
            "model_version": run.model_version,
            "reuse_across": list(run.reuse_across),
            "repeat": run.repeat,
            "routes": list(run.routes),
            "allow": list(run.allow),
        },
        "versions": versions,
        "sources": [*close.sources, *sorted(stores - {run.store, *close.sources})],
        "enclosing": list(run.enclosing),
        "score_files": list(dict.fromkeys(f for e in events for f in e.get("score_files", ()))),
        "earlier_receipts": sorted({event["stamped"] for event in events if event.get("stamped")}),
        "servers": dict(event["server_note"] for event in events if "server_note" in event),
        "checkpoints": [each for known in checkpoints.values() for each in known],
        # Only the names. An SDK will not start without its key, even for a replay.
        "key_variables": list(close.key_variables),
        # The placeholder of each variable whose value stood in a request or a reply.
        "masked_variables": credentials.masked_variables(),
        # What a replay would miss or refuse.
        "unanswered": state.ledger.unanswered,
        "uncached_model_calls": [event["host"] + event["path"] for event in uncached],
        # By the key that was asked for, the draw under which an answer that lost a race is stored.
        "moved_draws": dict(event["moved"] for event in events if "moved" in event),
    }
    return dict(map_text(record, credentials.mask))
