"""`--html`: writes the report as one page, with each item beside its training text."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from evalcache.atomic import whole_or_nothing
from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs import storage
from evalcache.leaks.inputs.eval_sets import EvalItems
from evalcache.leaks.matching.scan_result import Leak
from evalcache.leaks.options import KINDS, TEXT_KINDS
from evalcache.leaks.report.findings import Finding
from evalcache.leaks.report.verdict import summary
from evalcache.leaks.text.excerpts import highlight_shared
from evalcache.terminal import plural


def check_target(path: str, inputs: Collection[str], folders: Iterable[str]) -> None:
    """Refuse a path for the page that is no local file, is an input, or is inside `folders`."""
    if storage.is_remote(path) or path.endswith(("/", os.sep)) or Path(path).is_dir():
        raise EvalcacheError("--html writes one file on this machine. Name it, as in leaks.html.")
    target = Path(path).resolve()
    if str(target) in map(os.path.realpath, inputs):
        raise EvalcacheError(f"{path} is an input. Name a new file for --html.")
    # The page quotes the eval items, so among training files it would be a leak itself.
    if inside := [folder for folder in folders if target.is_relative_to(Path(folder).resolve())]:
        raise EvalcacheError(f"{path} is inside {inside[0]}. Name a file beside it for --html.")


def write(
    path: str, report: dict[str, Any], items: EvalItems, leaks: dict[int, dict[str, Leak]]
) -> None:
    """Write the page to `path`, whole or not at all."""
    from evalcache.pages.render import render

    train = report["train"]
    findings = sorted(report["findings"], key=lambda f: (not f["blocking"], KINDS.index(f["kind"])))
    page = render(
        __package__,
        "leaks",
        report=report,
        summary=summary(report),
        training=f"{plural(train['rows'], 'row')} in {plural(train['files'], 'file')}",
        findings=[_card(finding, items, leaks) for finding in findings],
    )
    with whole_or_nothing(Path(path)) as temporary:
        temporary.write_bytes(page)


def _card(finding: Finding, items: EvalItems, leaks: dict[int, dict[str, Leak]]) -> dict[str, Any]:
    """Return the data from which leaks.js draws one finding."""
    kind = finding["kind"]
    card = {"kind": kind, "blocking": finding["blocking"], "eval": finding.get("eval", "")}
    if "eval_row" not in finding:
        draw = f", in the draw {finding['draw']}" if finding.get("draw") else ""
        return card | {"title": finding["evidence"] + draw, "where": "", "item": [], "evidence": []}
    [eval_set] = [each for each in items.sets if each.name == finding["eval"]]
    item = eval_set.items[finding["eval_row"]]
    card["title"] = f"Item {finding['eval_id']}"
    shown = items.excerpt(item, with_answers=kind == "answer").text
    if kind == "duplicate":
        return card | {"where": "In its set", "item": [shown], "evidence": [finding["evidence"]]}
    leak = leaks[item][kind]
    card["where"] = f"{leak.file}, row {leak.row:,}"
    if leak.similarity:
        card["where"] += f" · similarity {leak.similarity:.2f}"
    elif leak.rows and leak.rows > 1:
        card["where"] += f", and {plural(leak.rows - 1, 'more row')}"
    if kind not in TEXT_KINDS:
        return card | {"item": [shown], "evidence": [leak.evidence.text]}
    card["item"], card["evidence"] = highlight_shared(shown, leak.evidence.text)
    return card
