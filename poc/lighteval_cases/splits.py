"""The cache's id for a doc is its row number, which restarts in each split."""

from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq

from poc.lighteval_cases.world import Oracle, describe, evaluate, new_config, publish, sums, task

BOTH = ("validation", "test")


def crash(evidence):
    publish(validation=sums(10, 3), test=sums(20, 3))
    config, all_right = new_config(), True
    for attempt in ("first run", "next run"):
        model = Oracle(config)
        try:
            run = evaluate(model, task(splits=BOTH))
        except TypeError as error:
            if "multiple values" not in str(error):
                raise
            evidence.append(f"{attempt}: crashed after {len(model.asked)} model calls")
            evidence.append(f"  {describe(error)}")
            all_right = False
        else:
            evidence.append(f"{attempt}: {run}")
            all_right &= run.score == 1
    evidence.append(f"sample_ids that occur twice in a cache file: {_duplicate_ids() or 'none'}")
    return all_right


def _duplicate_ids():
    files = Path("cache").rglob("*.parquet")
    ids = Counter(id_ for file in files for id_ in pq.read_table(file)["sample_id"].to_pylist())
    return sorted(id_ for id_, count in ids.items() if count > 1)


def rebind(evidence):
    config = new_config()
    unlabelled = [{"q": question, "a": ""} for question in sums(10, 3)]
    publish(validation=unlabelled, test=sums(20, 3))
    before = evaluate(Oracle(config), task(splits=BOTH))
    evidence += [f"while the validation rows have no labels: {before}", *before.table()]

    publish(validation=sums(10, 3))
    after = evaluate(Oracle(config), task(splits=BOTH))
    evidence += [f"once their labels are released: {after}", *after.table()]
    return before.score == after.score == 1


def rebind_max_samples(evidence):
    publish(validation=sums(100, 20), test=sums(200, 20))
    config, all_right = new_config(), True
    for max_samples in (3, 6, 9):
        run = evaluate(Oracle(config), task(splits=BOTH), max_samples=max_samples)
        evidence.append(f"--max-samples {max_samples}: {run}")
        all_right &= run.score == 1
    evidence += run.table()
    return all_right
