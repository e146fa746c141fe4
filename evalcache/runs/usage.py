"""Adds up what a store's runs have spent and saved."""

from collections import defaultdict
from typing import Any

import msgspec

from evalcache.owner.costs import totals
from evalcache.store import runs, usage
from evalcache.store.files import Files


def usage_since(files: Files, since: float) -> dict[str, Any]:
    """Add up the runs that ended at the Unix time `since` or later, and each model by its name."""
    # The records are read first, as `compact` archives one before it removes it.
    recorded = [(record, usage.of_record(record)) for record in runs.newest_first(files)]
    every = usage.distinct([*filter(None, (own for _, own in recorded)), *usage.archived(files)])
    ids = {each.run for each in every}
    counted = [each for each in every if each.time >= since and ids.isdisjoint(each.enclosing)]
    by_name = defaultdict(list)
    for each in counted:
        for model in each.models:
            by_name[model.name].append(msgspec.to_builtins(model))
    models = [
        {"name": name}
        | {count: sum(part[count] for part in parts) for count in ("hits", "misses", "stored")}
        | totals(parts)
        for name, parts in sorted(by_name.items())
    ]
    return {
        "runs": len(counted),
        "uncounted_runs": sum(not own and record["time"] >= since for record, own in recorded),
        **totals(models),
        "models": models,
    }
