"""What a store keeps of a run, beside its report."""

import time
from typing import TYPE_CHECKING, Any

from evalcache.hooks.messages import Close
from evalcache.identity.runtime import version_of
from evalcache.identity.secrets import command_without_secrets

if TYPE_CHECKING:
    from evalcache.owner.state import RunState


def record_of(state: "RunState", report: dict[str, Any], close: Close) -> dict[str, Any]:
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
    return report | {
        "time": time.time(),
        "tag": run.tag,
        "command": command_without_secrets(close.command),
        "options": {
            "strict": run.strict,
            "model_version": run.model_version,
            "reuse_across": list(run.reuse_across),
            "repeat": run.repeat,
            "routes": list(run.routes),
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
        # By the key that was asked for, the draw under which an answer that lost a race is stored.
        "moved_draws": dict(event["moved"] for event in events if "moved" in event),
    }
