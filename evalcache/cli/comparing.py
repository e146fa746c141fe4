"""Defines the commands that compare runs: `evalcache report` and `evalcache diff`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evalcache.cli import explain, options, output
from evalcache.errors import InputError

if TYPE_CHECKING:
    from evalcache.runs.comparison import Comparison

_SHOWN = 10
_LONGEST_QUERY = 120

RunName = Annotated[str, typer.Argument(metavar="RUN", help="An id, tag, receipt or pack.")]


def report(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN]...",
            help="Ids, tags, receipts or packs. The others are compared with the first. "
            "Default: the latest run.",
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE.html", help="The page to write.")
    ] = Path("evalcache-report.html"),
    open_page: Annotated[bool, typer.Option("--open", help="Open the page in a browser.")] = False,
    scores: Annotated[
        list[str] | None,
        typer.Option(
            "--scores",
            metavar="PATH...",
            help="Each run's per-sample results, if not where its harness wrote them.",
        ),
    ] = None,
    task: options.Task = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show runs side by side, in one HTML file that opens offline."""
    import webbrowser

    from evalcache.hooks.stderr import say
    from evalcache.runs.page.write import require_html_suffix, write_page
    from evalcache.terminal import plural

    out = out.expanduser()
    require_html_suffix(out)
    page = write_page(_compare(store, names or [None], task, scores or ()), out, task)
    if as_json:
        output.print_json(dataclasses.asdict(page))
    else:
        runs, questions = len(page.runs), page.questions - page.left_out
        output.line(f"Wrote {plural(runs, 'run')} and {plural(questions, 'question')} to {out}")
    for warning in page.warnings:
        say(f"WARNING: {warning}")
    if page.left_out:
        say(
            f"WARNING: The page had no room for {plural(page.left_out, 'more question')}. "
            "Changed answers came first. To see one task whole, add: --task TASK"
        )
    if open_page and not webbrowser.open(out.resolve().as_uri()):
        say(f"WARNING: No browser could be started. Open {out.resolve()} in one.")


def diff(
    first: RunName,
    second: RunName,
    scores: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="FIRST SECOND",
            help="Each run's per-sample results, if not where its harness wrote them.",
        ),
    ] = None,
    task: options.Task = None,
    show_all: Annotated[
        bool, typer.Option("--all", help=f"List every change, not the first {_SHOWN} of a kind.")
    ] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Compare the models, prompts, answers and scores of two runs."""
    result = _diff_runs(store, [first, second], task, scores or ())
    if as_json:
        output.print_json(result)
        return
    shown = None if show_all else _SHOWN
    _print_answers(result, shown)
    if "scores" in result:
        _print_scores(result["scores"], shown)


def _diff_runs(
    store: str | None, names: Sequence[str], task: str | None, scores: Sequence[str]
) -> dict[str, Any]:
    """Return what differs between two runs, in the form that `--json` prints."""
    from evalcache.hooks.stderr import say
    from evalcache.runs.diff import diff_answers, diff_scores

    comparison = _compare(store, names, task, scores)
    for warning in comparison.warnings:
        say(f"WARNING: {warning}")
    result = diff_answers(comparison)
    if compared_scores := diff_scores(*comparison.scores):
        result["scores"] = compared_scores
    elif scores:
        raise InputError(f"{scores[0]} and {scores[1]} have no question in common.")
    return result


def _compare(
    store: str | None, names: Sequence[str | None], task: str | None, scores: Sequence[str]
) -> "Comparison":
    from evalcache.runs import recorded
    from evalcache.runs.comparison import compare

    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(recorded.opened(store, name)) for name in names]
        return compare(runs, task, scores)


def _print_answers(result: dict[str, Any], shown: int | None) -> None:
    from evalcache.runs.conversations import as_text
    from evalcache.terminal import plural

    output.line(
        f"{plural(result['paired'], 'request')} paired: {plural(result['changed'], 'answer')} and "
        f"{plural(len(result['prompts']), 'prompt')} changed. {result['only_first']:,} only in the "
        f"first run, {result['only_second']:,} only in the second."
    )
    for each in result["models"]:
        output.line()
        output.wrapped(f"Model {each['first']} -> {each['second']}", "", "  ")
        _print_differences(each["differences"])
    for each in _listed(result["prompts"], "Prompts", shown):
        _print_query(each["task"], each["query"])
        _print_differences(each["differences"])
    for each in _listed(result["answers"], "Answers", shown):
        _print_query(each["task"], each["query"])
        explain.print_diff(as_text(each["first"]), as_text(each["second"]))


def _print_scores(scores: dict[str, Any], shown: int | None) -> None:
    for each in _listed(scores["flips"], "Questions whose score changed", shown):
        _print_query(each["task"], each["question"])
        output.line(f"    {each['metric']}: {each['first']:g} -> {each['second']:g}")
    output.line()
    output.line(
        f"Scores, on {scores['questions']:,} shared questions. {scores['only_first']:,} only in "
        f"the first, {scores['only_second']:,} only in the second."
    )
    for each in scores["metrics"]:
        ends = each["interval"]
        interval = f"95% interval {ends[0]:+.3f} to {ends[1]:+.3f}" if ends else "no interval"
        output.line(
            f"  {each['task']} {each['metric']}: {each['first']:.3f} -> {each['second']:.3f}, "
            f"{each['difference']:+.3f} ({interval})"
        )


def _listed(items: list[Any], title: str, shown: int | None) -> Iterator[Any]:
    """Print a title, yield the first `shown` items, and then print how many more there are."""
    if items:
        output.line()
        output.line(title)
    yield from items[:shown]
    if shown is not None and len(items) > shown:
        output.line(f"  and {len(items) - shown:,} more; --all lists them all.")


def _print_query(task: str, query: Any) -> None:
    text = str(query)
    if len(text) > _LONGEST_QUERY:  # The question comes last, after any examples.
        text = f"... {text[-_LONGEST_QUERY:]}"
    output.wrapped(f"{task or '-'}: {text}", "  ", "    ")


def _print_differences(differences: list[dict[str, Any]]) -> None:
    from evalcache.canonical import jsonable
    from evalcache.identity.wording import describe_change

    for each in differences:
        if words := describe_change(each["field"], each["first"], each["second"]):
            output.wrapped(words, "    ", "      ")
        else:
            output.line(f"    {each['field']}:")
            explain.print_diff(jsonable(each["first"]), jsonable(each["second"]))
