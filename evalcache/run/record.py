"""What a store keeps of a run, beside its report."""

import os
import platform
import re
import sys
import time
from collections.abc import Sequence
from typing import Any

from evalcache.identity.runtime import version_of
from evalcache.identity.secrets import command_without_secrets
from evalcache.run.state import Run

_PACKAGES = (
    "lighteval",
    "lm_eval",
    "inspect_ai",
    "transformers",
    "torch",
    "vllm",
    "openai",
    "anthropic",
    "litellm",
)


def note_versions(run: Run) -> None:
    """In the process that asks a model, which may have another environment than ours."""
    versions = {name: version_of(name) for name in _PACKAGES if name in sys.modules}
    run.note({"versions": versions | {"python": platform.python_version()}})


def record_of(
    run: Run,
    report: dict[str, Any],
    events: Sequence[dict[str, Any]],
    command: Sequence[str],
    sources: Sequence[str],
) -> dict[str, Any]:
    versions = {"evalcache": version_of("llm-evalcache")}
    versions |= {
        name: version for event in events for name, version in event.get("versions", {}).items()
    }
    checkpoints: dict[str, list[Any]] = {}
    for checkpoint in (event["checkpoint"] for event in events if "checkpoint" in event):
        if checkpoint not in (known := checkpoints.setdefault(checkpoint["name"], [])):
            known.append(checkpoint)
    return report | {
        "time": time.time(),
        "tag": run.tag,
        "command": command_without_secrets(command or sys.argv),
        "options": {
            "strict": run.strict,
            "model_version": run.model_version,
            "reuse_across": list(run.reuse_across),
        },
        "versions": versions,
        "sources": list(sources),
        "earlier_receipts": sorted({event["stamped"] for event in events if event.get("stamped")}),
        "servers": dict(event["server_note"] for event in events if "server_note" in event),
        "checkpoints": [each for known in checkpoints.values() for each in known],
        # Only the names. An SDK will not start without its key, even for a replay.
        "key_variables": sorted(name for name in os.environ if is_key_variable(name)),
    }


def is_key_variable(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z][A-Z0-9_]*_API_KEY", name))
