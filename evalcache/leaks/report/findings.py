"""Turns what the scan found into findings, rates and tables."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.items import EvalSet, Items
from evalcache.leaks.matching.found import Leak
from evalcache.leaks.matching.training import Tally
from evalcache.leaks.options import LEAK_KINDS, TEXT_KINDS, Options
from evalcache.leaks.report.families import families_of

Finding = dict[str, Any]
_SHORTEST_RANGE = 3


def leaks_by_item(tally: Tally) -> dict[int, dict[str, Leak]]:
    found: dict[int, dict[str, Leak]] = defaultdict(dict)
    for (kind, item), leak in sorted(tally.leaks.items(), key=lambda e: LEAK_KINDS.index(e[0][0])):
        if kind not in TEXT_KINDS or found[item].keys().isdisjoint(TEXT_KINDS):
            found[item][kind] = leak
    return dict(found)


def _about(kind: str, items: Items, pool: EvalSet, item: int) -> Finding:
    return {
        "kind": kind,
        "eval": pool.name,
        "eval_id": items.ids[item],
        "eval_row": item - pool.items.start,
        "eval_text": items.shown(item).brief,
    }


def leak_findings(
    items: Items, pool: EvalSet, leaks: dict[int, dict[str, Leak]]
) -> Iterator[Finding]:
    for item in pool.items:
        for kind, leak in leaks.get(item, {}).items():
            yield _about(kind, items, pool, item) | {
                "train_file": leak.file,
                "train_row": leak.row,
                "train_rows": leak.rows,
                "similarity": leak.similarity,
                "evidence": leak.evidence.brief,
            }


def duplicates(items: Items, pool: EvalSet, originals: Sequence[int]) -> Iterator[Finding]:
    """`originals` has, for each item, the first with the same words and signs."""
    for item in pool.items:
        if (first := originals[item]) == item:
            continue
        answers = [
            fields.label(items.answers[n]) for n in (first, item) if item < len(items.answers)
        ]
        differ = all(answers) and len({answer.casefold() for answer in answers}) > 1
        how = f", with the answer {answers[1]!r} for {answers[0]!r}" if differ else ""
        yield _about("duplicate", items, pool, item) | {
            "train_file": None,
            "train_row": None,
            "duplicate_of": items.ids[first],
            "answers_differ": differ,
            "evidence": f"repeats {items.ids[first]}{how}",
        }


def rates(
    members: Sequence[int], leaks: dict[int, dict[str, Leak]], blocking: Sequence[str]
) -> dict[str, Any]:
    leaked = [leaks[item] for item in members if item in leaks]
    counts = Counter(kind for kinds in leaked for kind in kinds)
    blocked = sum(not kinds.keys().isdisjoint(blocking) for kinds in leaked)
    return {
        "items": len(members),
        "leaked": len(leaked),
        "blocking": blocked,
        "overlap": blocked / len(members),
        "kinds": {kind: counts[kind] for kind in LEAK_KINDS if counts[kind]},
    }


def leaked_ranges(pool: EvalSet, leaks: dict[int, dict[str, Leak]]) -> list[list[int]]:
    """The first and last row of each run of leaked rows. A long one points to a bad split."""
    runs = (
        [item - pool.items.start for item in run]
        for is_leaked, run in itertools.groupby(pool.items, leaks.__contains__)
        if is_leaked
    )
    return [[run[0], run[-1]] for run in runs if len(run) >= _SHORTEST_RANGE]


def tag_table(items: Items, members: Sequence[int], tally: Tally, limit: float) -> list[Finding]:
    """Shares are of the rows that have any tag. The most skewed come first."""
    tagged = [items.tags[item] for item in members if items.tags and items.tags[item]]
    counts = Counter(itertools.chain(*tagged))
    table = []
    for tag in sorted(counts.keys() | tally.tags.keys()):
        # In whole numbers, so that a ratio of exactly the limit is not over it.
        low, high = sorted([counts[tag] * tally.tagged_rows, tally.tags[tag] * len(tagged)])
        table.append(
            {
                "tag": tag,
                "eval_rows": counts[tag],
                "eval_share": counts[tag] / max(len(tagged), 1),
                "train_rows": tally.tags[tag],
                "train_share": tally.tags[tag] / tally.tagged_rows,
                "ratio": high / low if low else None,
                "skewed": not low or high / low > limit,
            }
        )
    return sorted(table, key=lambda row: -(row["ratio"] or math.inf))


def tag_findings(table: list[Finding], where: Finding) -> Iterator[Finding]:
    for row in table:
        if row["skewed"]:
            shares = f"{row['eval_share']:.1%} of eval rows, {row['train_share']:.1%} of training"
            about = {"tag": row["tag"], "ratio": row["ratio"]}
            yield {"kind": "tag_skew", **where, **about, "evidence": f"{row['tag']}: {shares}"}


def model_families(options: Options) -> list[Finding]:
    roles = {"teacher": options.teachers, "judge": options.judges}
    return [
        {"model": model, "role": role, "family": "+".join(families_of(model)) or "unknown"}
        for role, models in roles.items()
        for model in models
    ]


def family_findings(options: Options) -> Iterator[Finding]:
    for teacher, judge in itertools.product(options.teachers, options.judges):
        shared = [family for family in families_of(teacher) if family in families_of(judge)]
        if shared or teacher.lower() == judge.lower():
            family = shared[0] if shared else "unknown"
            both = f"both {family} models" if shared else "one model"
            yield {
                "kind": "same_family",
                "teacher": teacher,
                "judge": judge,
                "family": family,
                "evidence": f"the teacher {teacher} and the judge {judge} are {both}",
            }
