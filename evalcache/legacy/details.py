"""Was a published score computed on the right responses? A details file holds the evidence."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalcache.adapters.lighteval.evidence import Prompter, doc_from_details
from evalcache.errors import EvalcacheError
from evalcache.legacy import stock
from evalcache.legacy.audit import EXAMPLES
from evalcache.legacy.matching import Matcher
from evalcache.store.segment import UNPARSED
from evalcache.terminal import plural

_NAME = re.compile(r"details_(.+)_(\d{4}-\d\d-\d\dT[\d.-]+)\.parquet")
_SAME_SCORE = 1e-6


def find_files(root: Path) -> list[Path]:
    return [
        path
        for path in (stock.walk(root) if root.is_dir() else [root])
        if _NAME.fullmatch(path.name)
    ]


def results_of(path: Path) -> dict[str, Any]:
    """The results file that lighteval wrote with these details, or {}."""
    date = _NAME.fullmatch(path.name)[2]  # type: ignore[index]
    for folder in path.parents:
        if folder.name == "details":
            model = path.parent.parent.relative_to(folder)
            try:
                return dict(
                    json.loads(
                        (folder.parent / "results" / model / f"results_{date}.json").read_bytes()
                    )
                )
            except (OSError, ValueError, TypeError):
                continue
    return {}


def report(path: Path, prompter_for: Callable[[dict[str, Any]], Prompter]) -> dict[str, Any]:
    """`prompter_for` is given the model's config from the results file."""
    task, results = _NAME.fullmatch(path.name)[1], results_of(path)  # type: ignore[index]
    entry: dict[str, Any] = {"path": str(path), "task": task, "rows": 0, "wrong_rows": []}
    entry |= {"unprovable": 0, "scores": {}, "findings": [], "examples": []}
    try:
        prompter = prompter_for(results.get("config_general", {}).get("model_config") or {})
        docs = [doc_from_details(row["doc"]) for row in stock.read_rows(path)]
    except (EvalcacheError, *UNPARSED) as error:
        kind = "unprovable_rows" if isinstance(error, EvalcacheError) else "unreadable"
        detail = str(error) if kind != "unreadable" else "It cannot be read as a details file."
        return entry | {"findings": [{"kind": kind, "count": 1, "detail": detail}]}

    matcher, wrong, doubts = Matcher(prompter, docs), entry["wrong_rows"], []
    failed = 0
    values: dict[str, list[tuple[Any, bool]]] = defaultdict(list)
    for number, row in enumerate(stock.read_rows(path)):
        response = row["model_response"]
        is_generated = response["text"] or not response["logprobs"]
        match = matcher.match(response, "GENERATIVE" if is_generated else "LOGPROBS")
        is_right = number in match.owners and not stock.is_failure(response)
        if stock.is_failure(response):
            failed += 1
        elif match.doubt:
            doubts.append(match.doubt)
        elif not is_right:
            wrong.append(number)
            if len(wrong) <= EXAMPLES:
                answered = (
                    docs[match.owners[0]].query if match.owners else prompter.prompt_of(response)
                )
                entry["examples"].append({
                    "verdict": "rebound" if match.owners else "stale",
                    "asked": {"split": None, "query": docs[number].query},
                    "answered": {"split": None, "query": answered},
                })  # fmt: skip
        for metric, value in (row["metric"] or {}).items():
            if value is not None:
                values[metric].append((value, is_right))

    published = results.get("results", {}).get(task, {})
    entry |= {"rows": len(docs), "unprovable": len(doubts)}
    entry["scores"] = {
        name: _bounds(scored, published.get(name)) for name, scored in values.items()
    }
    if wrong:
        detail = f"{plural(len(wrong), 'row')} scored on another question's answer."
        entry["findings"].append({"kind": "wrong_answers", "count": len(wrong), "detail": detail})
    if failed:
        detail = f"{plural(failed, 'row')} scored on a failed API call."
        entry["findings"].append({"kind": "failed_rows", "count": failed, "detail": detail})
    if doubts:
        detail = f"{plural(len(doubts), 'row')} unprovable: {doubts[0]}."
        entry["findings"].append(
            {"kind": "unprovable_rows", "count": len(doubts), "detail": detail}
        )
    return entry


def _bounds(scored: list[tuple[Any, bool]], published: float | None) -> dict[str, float | None]:
    """Each row that is not proved right might have scored anything from 0 to 1."""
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
