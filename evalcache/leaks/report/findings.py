"""Builds the findings, rates and tables of the JSON report from the results of the scan."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.leaks.inputs import fields
from evalcache.leaks.inputs.eval_sets import EvalItems, EvalSet
from evalcache.leaks.matching.corpus import CorpusResult
from evalcache.leaks.matching.scan_result import Leak
from evalcache.leaks.options import LEAK_KINDS, TEXT_KINDS, Options
from evalcache.leaks.report.families import families_of

# An entry of the JSON report. `docs/reference/leaks.md` lists its fields.
Finding = dict[str, Any]
_SHORTEST_RANGE = 3


def leaks_by_item(corpus_result: CorpusResult) -> dict[int, dict[str, Leak]]:
    """Return each leaked item's leaks by kind. Of the text kinds, only the strongest is kept."""
    found: dict[int, dict[str, Leak]] = defaultdict(dict)
    for (kind, item), leak in sorted(
        corpus_result.leaks.items(), key=lambda e: LEAK_KINDS.index(e[0].kind)
    ):
        if kind not in TEXT_KINDS or found[item].keys().isdisjoint(TEXT_KINDS):
            found[item][kind] = leak
    return dict(found)


def _item_fields(kind: str, items: EvalItems, eval_set: EvalSet, item: int) -> Finding:
    return {
        "kind": kind,
        "eval": eval_set.name,
        "eval_id": items.ids[item],
        "eval_row": item - eval_set.items.start,
        "eval_text": items.excerpt(item).brief,
    }


def leak_findings(
    items: EvalItems, eval_set: EvalSet, leaks: dict[int, dict[str, Leak]]
) -> Iterator[Finding]:
    """Yield a finding for each leak of each item of an eval set."""
    for item in eval_set.items:
        for kind, leak in leaks.get(item, {}).items():
            yield _item_fields(kind, items, eval_set, item) | {
                "train_file": leak.file,
                "train_row": leak.row,
                "train_rows": leak.rows,
                "similarity": leak.similarity,
                "evidence": leak.evidence.brief,
            }


def duplicates(items: EvalItems, eval_set: EvalSet, originals: Sequence[int]) -> Iterator[Finding]:
    """Yield a finding for each item that repeats an earlier one of its set.

    `originals` has, for each item, the first one with the same words and symbols.
    """
    for item in eval_set.items:
        if (first := originals[item]) == item:
            continue
        answers = []
        if item < len(items.answers):  # The documents of a token shard have no answers.
            answers = [fields.label(items.answers[n]) for n in (first, item)]
        differ = all(answers) and len({answer.casefold() for answer in answers}) > 1
        how = f", with the answer {answers[1]!r} for {answers[0]!r}" if differ else ""
        yield _item_fields("duplicate", items, eval_set, item) | {
            "train_file": None,
            "train_row": None,
            "duplicate_of": items.ids[first],
            "answers_differ": differ,
            "evidence": f"repeats {items.ids[first]}{how}",
        }


def rates(
    members: Sequence[int], leaks: dict[int, dict[str, Leak]], blocking: Sequence[str]
) -> dict[str, Any]:
    """Count how many of these items leak, in all and by kind, and how many of them block."""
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


def leaked_ranges(eval_set: EvalSet, leaks: dict[int, dict[str, Leak]]) -> list[list[int]]:
    """Return the first and last row of each run of leaked rows. A long one suggests a bad split."""
    runs = (
        [item - eval_set.items.start for item in run]
        for is_leaked, run in itertools.groupby(eval_set.items, leaks.__contains__)
        if is_leaked
    )
    return [[run[0], run[-1]] for run in runs if len(run) >= _SHORTEST_RANGE]


def tag_table(
    items: EvalItems, members: Sequence[int], corpus_result: CorpusResult, limit: float
) -> list[Finding]:
    """Compare each tag's share of these items with its share of the training rows.

    Shares are of the rows that have any tag. The most skewed tags come first.
    """
    tagged = [items.tags[item] for item in members if items.tags and items.tags[item]]
    counts = Counter(itertools.chain(*tagged))
    table = []
    for tag in sorted(counts.keys() | corpus_result.tags.keys()):
        # Cross-multiply the shares, so that rounding cannot push a ratio over the limit.
        low, high = sorted(
            [counts[tag] * corpus_result.tagged_rows, corpus_result.tags[tag] * len(tagged)]
        )
        table.append(
            {
                "tag": tag,
                "eval_rows": counts[tag],
                "eval_share": counts[tag] / max(len(tagged), 1),
                "train_rows": corpus_result.tags[tag],
                "train_share": corpus_result.tags[tag] / corpus_result.tagged_rows,
                "ratio": high / low if low else None,
                "skewed": not low or high / low > limit,
            }
        )
    return sorted(table, key=lambda row: -(row["ratio"] or math.inf))


def tag_findings(table: list[Finding], where: Finding) -> Iterator[Finding]:
    """Yield a finding for each skewed tag. `where` names the eval set and the draw."""
    for row in table:
        if row["skewed"]:
            shares = f"{row['eval_share']:.1%} of eval rows, {row['train_share']:.1%} of training"
            about = {"tag": row["tag"], "ratio": row["ratio"]}
            yield {"kind": "tag_skew", **where, **about, "evidence": f"{row['tag']}: {shares}"}


def model_families(options: Options) -> list[Finding]:
    """Return the family of each `--teacher` and `--judge`."""
    roles = {"teacher": options.teachers, "judge": options.judges}
    return [
        {"model": model, "role": role, "family": "+".join(families_of(model)) or "unknown"}
        for role, models in roles.items()
        for model in models
    ]


def family_findings(options: Options) -> Iterator[Finding]:
    """Yield a finding for each teacher and judge that are one model, or of one family."""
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
