"""Writes the page of `evalcache report`: its Overview, Scores and Answers, in one HTML file."""

import dataclasses
from pathlib import Path

from evalcache.atomic import whole_or_nothing
from evalcache.errors import InputError
from evalcache.pages.render import render
from evalcache.runs.comparison import Comparison
from evalcache.runs.page import overview, table
from evalcache.runs.page.charts import build_charts
from evalcache.runs.score_files import normalise_task
from evalcache.terminal import as_dollars, plural


@dataclasses.dataclass(frozen=True)
class WrittenPage:
    """What went into a page. The names of the fields are those of `evalcache report --json`."""

    file: str
    # The ids of the runs.
    runs: list[str]
    # The number of all their questions, and of those among them that the page had no room for.
    questions: int
    left_out: int
    warnings: list[str]


def require_html_suffix(path: Path) -> None:
    """Refuse a path that is not an HTML file's, so that a slip cannot overwrite a pack."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out takes a file that ends in .html, not {path}.")


def write_page(comparison: Comparison, path: Path, task: str | None = None) -> WrittenPage:
    """Write the page, whole or not at all. `task` names the task that was selected, if one was."""
    answers = table.build_table(comparison)
    names = overview.run_names(comparison)
    tasks = list(dict.fromkeys(row["task"] for row in answers.rows))
    warnings = comparison.warnings + [
        f"Of the scores of {name}, {len(lost):,} could not be matched to a prompt, such as "
        f"that of {' '.join(lost[0].texts)[:60]!r}. The charts count them all the same."
        for name, lost in zip(names, answers.unmatched_scores, strict=True)
        if lost
    ]
    charts = build_charts(comparison)
    # A chart links to the answers of its task, which a score file may spell otherwise.
    task_names = {normalise_task(name): name for name in tasks}
    page = render(
        __package__,
        "report",
        scripts=["words.js", "rows.js"],
        filters={"counted": plural, "dollars": as_dollars},
        names=names,
        only_task=task,
        tasks=tasks,
        cards=overview.build_cards(comparison),
        same_answers=overview.earlier_runs_with_same_answers(comparison),
        charts=[(chart, task_names.get(normalise_task(chart.task), "")) for chart in charts],
        metrics=list(dict.fromkeys(chart.metric for chart in charts)),
        scored=list(map(bool, comparison.scores)),
        table=answers,
        largest_megabytes=table.LARGEST_DATA // 1_000_000,
        warnings=warnings,
        data={"runs": names, "paragraphs": answers.paragraphs, "rows": answers.rows},
    )
    with whole_or_nothing(path) as temporary:
        temporary.write_bytes(page)
    run_ids = [run.id for run in comparison.runs]
    return WrittenPage(str(path), run_ids, answers.questions, answers.left_out, warnings)
