"""Compares hits with new answers, to catch a model that was swapped behind its name."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from evalcache.errors import RecheckError
from evalcache.hooks.messages import Count
from evalcache.hooks.run import Run
from evalcache.keys import Entry, ModelIdentity, describe_request

ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.01, 0.001
_EXAMPLES = 3


def conclude(
    run: Run,
    model: ModelIdentity,
    compared: Sequence[tuple[Entry, Any, Any]],
    *,
    failures: bool,
    store: str | None = None,
) -> None:
    """Count rechecks, and raise if any entry's stored and fresh responses differ."""
    if failures:
        run.warn("Some hits were not rechecked, as their calls failed.")
    for task, number in Counter(entry.task for entry, _, _ in compared).items():
        run.ask(Count(model, task, {"rechecked": number}))
    differing = [each for each in compared if not agree(each[1], each[2])]
    if differing:
        examples = " ".join(
            f"For {describe_request(e.request)} it said {_brief(old)} and now says {_brief(new)}."
            for e, old, new in differing[:_EXAMPLES]
        )
        raise RecheckError(
            f"{model.name} no longer gives {len(differing)} of {len(compared)} stored responses. "
            f"{examples} Nothing was overwritten. If the model has changed, run again with "
            "--model-version NAME, or drop the old responses with: "
            f"evalcache rm --model {model.id[:12]} --store {shlex.quote(store or run.store)}"
        )


def agree(old: Any, new: Any) -> bool:
    """Return whether two responses are equal, but for noise in their floats."""
    if isinstance(old, float) and isinstance(new, float):
        close = math.isclose(old, new, rel_tol=RELATIVE_TOLERANCE, abs_tol=ABSOLUTE_TOLERANCE)
        return close or (math.isnan(old) and math.isnan(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(agree(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(agree, old, new))
    return bool(old == new)


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
