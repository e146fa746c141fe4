"""What each process did, noted as it happens, so that even a killed run can be reported."""

import contextlib
import itertools
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from evalcache.canonical import decode, jsonable
from evalcache.engine.reasons import Reason
from evalcache.engine.settings import Settings
from evalcache.keys import Entry, ModelIdentity

EXAMPLES_FOR_REASON = 2
_REASONS_WITH_EXAMPLES = 10

_warned: set[tuple[str, ...]] = set()


def count(
    settings: Settings,
    model: ModelIdentity,
    task: str,
    counts: dict[str, int],
    misses: Sequence[tuple[Entry, Reason]] = (),
) -> None:
    reasons = Counter(reason.text for _, reason in misses)
    examples = [
        _example(*miss)
        for text, _ in reasons.most_common(_REASONS_WITH_EXAMPLES)
        for miss in itertools.islice((m for m in misses if m[1].text == text), EXAMPLES_FOR_REASON)
    ]
    about = {"name": model.name, "id": model.id, "verified": model.verified}
    event = {"model": about, "task": task, "counts": counts}
    note(settings, event | {"reasons": reasons, "examples": examples})


def _example(entry: Entry, reason: Reason) -> Any:
    return jsonable(
        {
            "reason": reason.text,
            "key": entry.key.hex(),
            "split": entry.split,
            "query": decode(entry.request)["query"],
            "nearest_key": reason.nearest_key and reason.nearest_key.hex(),
            "differences": [difference._asdict() for difference in reason.differences],
        }
    )


def warn(settings: Settings, message: str) -> None:
    """Tell the user now, and again in the summary. Once for each run is enough."""
    mark = (*settings.journals, message)
    if mark not in _warned:
        _warned.add(mark)
        say(f"WARNING: {message}")
        note(settings, {"warning": message})


def note(settings: Settings, event: dict[str, Any]) -> None:
    for folder in settings.journals:
        # A rank on another machine has no such folder. Counts are not worth failing a run.
        with contextlib.suppress(OSError), Path(folder, f"{os.getpid()}.jsonl").open("a") as file:
            # The newline comes first, to end a line that a full disk cut short.
            file.write(f"\n{json.dumps(event)}")


def events(folder: str) -> Iterator[dict[str, Any]]:
    for path in sorted(Path(folder).glob("*.jsonl")):
        for line in path.read_text().splitlines():
            with contextlib.suppress(ValueError):  # Cut short by a kill.
                yield json.loads(line)


def say(message: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe or a full log must not end the run.
        # In one write, or the lines of several ranks run into each other.
        print(f"evalcache: {printable(message)}\n", end="", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Spell out control characters, so that a name or a prompt cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
