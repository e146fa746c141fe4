"""Puts the three views together in one HTML file."""

from pathlib import Path
from typing import Any

from evalcache.errors import InputError
from evalcache.pages.render import render
from evalcache.runs.comparison import Comparison
from evalcache.runs.page import overview, table
from evalcache.runs.page.charts import charts_of
from evalcache.runs.score_files import plain_task
from evalcache.store.export import whole_or_nothing
from evalcache.terminal import as_dollars, plural


def check_target(path: Path) -> None:
    """Refuse any other ending, so that a slip cannot overwrite a pack or a score file."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out takes a file that ends in .html, not {path}.")


def write(comparison: Comparison, path: Path, task: str | None = None) -> dict[str, Any]:
    """Write the page, whole or not at all, and return what went in."""
    answers = table.table_of(comparison)
    names = overview.run_names(comparison)
    tasks = list(dict.fromkeys(row["task"] for row in answers.rows))
    warnings = [
        f"Of the scores of {name}, {len(lost):,} could not be matched to a prompt, such as "
        f"that of {' '.join(lost[0].texts)[:60]!r}. The charts count them all the same."
        for name, lost in zip(names, answers.unmatched_scores, strict=True)
        if lost
    ]
    charts = charts_of(comparison)
    # A chart links to the answers of its task, which a score file may spell otherwise.
    spelled = {plain_task(name): name for name in tasks}
    page = render(
        __package__,
        "report",
        scripts=["words.js", "rows.js"],
        filters={"counted": plural, "dollars": as_dollars},
        names=names,
        only_task=task,
        tasks=tasks,
        cards=overview.cards(comparison),
        same_answers=overview.same_answers(comparison),
        charts=[(chart, spelled.get(plain_task(chart.task), "")) for chart in charts],
        metrics=list(dict.fromkeys(chart.metric for chart in charts)),
        scored=list(map(bool, comparison.scores)),
        table=answers,
        largest_megabytes=table.LARGEST_DATA // 1_000_000,
        warnings=comparison.warnings + warnings,
        data={"runs": names, "paragraphs": answers.paragraphs, "rows": answers.rows},
    )
    with whole_or_nothing(path) as temporary:
        temporary.write_bytes(page)
    return {
        "file": str(path),
        "runs": [run.id for run in comparison.runs],
        "questions": answers.questions,
        "left_out": answers.left_out,
        "warnings": comparison.warnings + warnings,
    }
