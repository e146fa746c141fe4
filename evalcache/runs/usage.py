"""Adds up the tokens and dollars that a store's runs have spent, and that their hits have saved."""

from collections import defaultdict
from typing import Any

import msgspec

from evalcache.owner.costs import totals
from evalcache.store import runs, usage
from evalcache.store.files import Files


def usage_since(files: Files, since: float) -> dict[str, Any]:
    """Add up the runs that ended at the Unix time `since` or later, in all and by model name.

    The result has the form that `evalcache usage --json` prints.
    """
    # The records are read before the archive, as `compact` archives one before it removes it.
    recorded, uncounted = [], 0
    for record in runs.newest_first(files):
        if counts := usage.of_record(record):
            recorded.append(counts)
        elif record["time"] >= since:
            uncounted += 1
    all_runs = usage.distinct([*recorded, *usage.archived(files)])
    ids = {each.run for each in all_runs}
    # A session inside a run is left out, because that run's counts include it.
    counted = [each for each in all_runs if each.time >= since and ids.isdisjoint(each.enclosing)]

    by_name = defaultdict(list)
    for each in counted:
        for model in each.models:
            by_name[model.name].append(msgspec.to_builtins(model))
    models = [_model_totals(name, parts) for name, parts in sorted(by_name.items())]
    return {"runs": len(counted), "uncounted_runs": uncounted, **totals(models), "models": models}


def _model_totals(name: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    counts = {count: sum(part[count] for part in parts) for count in ("hits", "misses", "stored")}
    return {"name": name, **counts, **totals(parts)}
