"""Checks whether a published score was computed on the right responses.

The evidence is a details file from `lighteval --save-details`, which holds each doc beside the
response that it was scored on.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from evalcache.adapters.lighteval.evidence import PromptBuilder, doc_from_details
from evalcache.errors import EvalcacheError
from evalcache.legacy import stock
from evalcache.legacy.audit import EXAMPLES, Finding, as_json
from evalcache.legacy.matching import Matcher
from evalcache.store.segment import UNPARSED
from evalcache.terminal import plural

_NAME = re.compile(r"details_(.+)_(\d{4}-\d\d-\d\dT[\d.-]+)\.parquet")
_SAME_SCORE = 1e-6


class _Score(NamedTuple):
    """One row's value of a metric, and whether that row is proved to answer its doc."""

    value: Any
    is_right: bool


def find_files(root: Path) -> list[Path]:
    """Return the details files in a folder and below it, or `root` itself if it is one."""
    paths = stock.walk(root) if root.is_dir() else [root]
    return [path for path in paths if _NAME.fullmatch(path.name)]


def results_of(path: Path) -> dict[str, Any]:
    """Return the content of the results file that lighteval wrote with these details, or {}."""
    date = _NAME.fullmatch(path.name)[2]  # type: ignore[index]
    for folder in path.parents:
        if folder.name == "details":
            model = path.parent.parent.relative_to(folder)
            results = folder.parent / "results" / model / f"results_{date}.json"
            try:
                return dict(json.loads(results.read_bytes()))
            except (OSError, ValueError, TypeError):
                continue
    return {}


def report(path: Path, prompter_for: Callable[[dict[str, Any]], PromptBuilder]) -> dict[str, Any]:
    """Return a details file's entry in the audit, with the range of each true score.

    `prompter_for` is given the model's config from the results file.
    """
    task, results = _NAME.fullmatch(path.name)[1], results_of(path)  # type: ignore[index]
    entry: dict[str, Any] = {"path": str(path), "task": task, "rows": 0, "wrong_rows": []}
    entry |= {"unprovable": 0, "scores": {}, "findings": [], "examples": []}
    try:
        prompter = prompter_for(results.get("config_general", {}).get("model_config") or {})
        docs = [doc_from_details(row["doc"]) for row in stock.read_rows(path)]
    except EvalcacheError as error:
        return entry | {"findings": as_json([Finding("unprovable_rows", 1, str(error))])}
    except UNPARSED:
        unreadable = Finding("unreadable", 1, "It cannot be read as a details file.")
        return entry | {"findings": as_json([unreadable])}

    matcher = Matcher(prompter, docs)
    wrong_rows, unprovable, failed = [], [], 0
    scores: dict[str, list[_Score]] = defaultdict(list)
    for number, row in enumerate(stock.read_rows(path)):
        response = row["model_response"]
        is_generated = response["text"] or not response["logprobs"]
        match = matcher.match(response, "GENERATIVE" if is_generated else "LOGPROBS")
        is_right = number in match.docs and not stock.is_failure(response)
        if stock.is_failure(response):
            failed += 1
        elif match.why_unprovable:
            unprovable.append(match.why_unprovable)
        elif not is_right:
            wrong_rows.append(number)
            if len(wrong_rows) <= EXAMPLES:
                if match.docs:
                    verdict, answered = "rebound", docs[match.docs[0]].query
                else:
                    verdict, answered = "stale", prompter.prompt_of(response)
                entry["examples"].append(_example(verdict, docs[number].query, answered))
        for metric, value in (row["metric"] or {}).items():
            if value is not None:
                scores[metric].append(_Score(value, is_right))

    published = results.get("results", {}).get(task, {})
    return entry | {
        "rows": len(docs),
        "wrong_rows": wrong_rows,
        "unprovable": len(unprovable),
        "scores": {name: _bounds(rows, published.get(name)) for name, rows in scores.items()},
        "findings": as_json(_findings(len(wrong_rows), failed, unprovable)),
    }


def _example(verdict: str, asked: Any, answered: Any) -> dict[str, Any]:
    return {
        "verdict": verdict,
        "asked": {"split": None, "query": asked},
        "answered": {"split": None, "query": answered},
    }


def _findings(wrong: int, failed: int, unprovable: list[str]) -> list[Finding]:
    """Describe the wrong, failed and unprovable rows. `unprovable` has the reason for each."""
    findings = [
        Finding(
            "wrong_answers", wrong, f"{plural(wrong, 'row')} scored on another question's answer."
        ),
        Finding("failed_rows", failed, f"{plural(failed, 'row')} scored on a failed API call."),
    ]
    if unprovable:
        detail = f"{plural(len(unprovable), 'row')} unprovable: {unprovable[0]}."
        findings.append(Finding("unprovable_rows", len(unprovable), detail))
    return findings


def _bounds(scored: list[_Score], published: float | None) -> dict[str, float | None]:
    """Return the range of the true score, if the metric is a mean of values from 0 to 1.

    Each row that is not proved right might have scored anything in that range.
    """
    unknown = {"published": published, "low": None, "high": None}
    if not all(isinstance(value, int | float) and 0 <= value <= 1 for value, _ in scored):
        return unknown
    mean = sum(value for value, _ in scored) / len(scored)
    if published is not None and abs(published - mean) > _SAME_SCORE:
        return unknown
    proved = [value for value, is_right in scored if is_right]
    low = sum(proved) / len(scored)
    return {
        "published": mean,
        "low": low,
        "high": (sum(proved) + len(scored) - len(proved)) / len(scored),
    }
