"""Prints the report of `evalcache leaks` in the terminal."""

import itertools
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

from evalcache.cli.output import line, wrapped
from evalcache.hooks.stderr import printable, say
from evalcache.leaks.options import LEAK_KINDS
from evalcache.leaks.report.verdict import summary
from evalcache.terminal import plural

# The terminal shows only so many of each. `--json` and `--html` have them all.
_MAX_RANGES = _MAX_DUPLICATES = 3
_MAX_FINDINGS_PER_KIND = 2
_MAX_TEXT_LINES = 4
_MAX_TAGS = 20
_WIDEST_CELL = 36


def print_report(report: dict[str, Any]) -> None:
    """Print the report that `leaks.gate.check` returned. The verdict comes last."""
    train = report["train"]
    about = f"{plural(train['rows'], 'row')} in {plural(train['files'], 'file')}"
    wrapped(about + _read_from(train), "train: ")
    for each in report["evals"]:
        _print_eval_set(each, report)
    for scores in report["scores"]:
        _print_scores(scores)
    line()
    for model in report["families"]:
        wrapped(f"{model['model']} (family: {model['family']})", f"{model['role']}: ")
    for finding in report["findings"]:
        if finding["kind"] == "same_family":
            wrapped(finding["evidence"], "same_family: ")
    if clean := report["clean"]:
        wrote = f"Wrote {plural(clean['rows'], 'row')} to {clean['file']}"
        listed = f", as listed in {clean['list']}" if "list" in clean else ""
        wrapped(f"{wrote}, and left out {clean['removed']:,}{listed}.", "")
    for warning in report["warnings"]:
        say(f"WARNING: {warning}")
    _print_verdict(report)


def _read_from(side: dict[str, Any]) -> str:
    return f", read from: {', '.join(side['fields'])}" if side["fields"] else ""


def _rate(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / whole:.1%})"


def _print_eval_set(eval_set: dict[str, Any], report: dict[str, Any]) -> None:
    name, items, unchecked = eval_set["name"], eval_set["items"], eval_set["unchecked"]
    line()
    wrapped(f"{name}: {plural(items, 'item')}{_read_from(eval_set)}", "eval: ")
    not_at_all = f", and {unchecked:,} of them not at all" if unchecked else ""
    line(f"  too short to check inside a longer text: {eval_set['too_short']:,}{not_at_all}")
    line(f"  leaked: {_rate(eval_set['leaked'], items)}")
    for kind, count in eval_set["kinds"].items():
        line(f"    {kind}: {_rate(count, items)}")
    if ranges := sorted(eval_set["ranges"], key=lambda ends: ends[0] - ends[1]):
        longest = ", ".join(f"{first:,}-{last:,}" for first, last in ranges[:_MAX_RANGES])
        more = f" and {len(ranges) - _MAX_RANGES:,} shorter" if len(ranges) > _MAX_RANGES else ""
        wrapped(longest + more, "  leaked rows in a run: ")
    findings = [finding for finding in report["findings"] if finding.get("eval") == name]
    for kind in LEAK_KINDS:
        of_kind = [finding for finding in findings if finding["kind"] == kind]
        for finding in of_kind[:_MAX_FINDINGS_PER_KIND]:
            _print_side_by_side(finding)
    if repeats := [finding for finding in findings if finding["kind"] == "duplicate"]:
        differing = sum(finding["answers_differ"] for finding in repeats)
        line(f"  duplicate: {plural(len(repeats), 'repeat')}, {differing:,} with another answer")
        for finding in sorted(repeats, key=lambda f: not f["answers_differ"])[:_MAX_DUPLICATES]:
            wrapped(f"{finding['eval_id']} {finding['evidence']}", "    ")
    _print_tags(eval_set["tags"])
    for draw in report["draws"]:
        if draw["eval"] != name:
            continue
        blocking = f", {draw['blocking']:,} blocking" if draw["blocking"] != draw["leaked"] else ""
        wrapped(
            f"{draw['name']}: {_rate(draw['leaked'], draw['items'])} leaked{blocking}", "  draw "
        )
        _print_tags([row for row in draw["tags"] if row["skewed"]])


def _print_side_by_side(finding: dict[str, Any]) -> None:
    """Print a finding with the eval item on the left and the training text on the right."""
    alike = f" ({finding['similarity']:.2f})" if finding["similarity"] else ""
    where = f"{finding['train_file']}, row {finding['train_row']:,}"
    wrapped(f"item {finding['eval_id']} | {where}", f"  {finding['kind']}{alike}: ", "    ")
    width = max(shutil.get_terminal_size().columns - 7, 40) // 2
    sides = [
        textwrap.wrap(printable(" ".join(text.split())), width, max_lines=_MAX_TEXT_LINES)
        for text in (finding["eval_text"], finding["evidence"])
    ]
    for left, right in itertools.zip_longest(*sides, fillvalue=""):
        line(f"    {left:<{width}} | {right}".rstrip())


def _print_tags(table: list[dict[str, Any]]) -> None:
    if not table:
        return
    # The skewed tags come first, and may take more rows than the others.
    skewed = sum(row["skewed"] for row in table)
    shown = table[: max(_MAX_TAGS, min(skewed, 5 * _MAX_TAGS))]
    rows = [
        (
            row["tag"],
            f"{row['eval_rows']:,} ({row['eval_share']:.1%})",
            f"{row['train_rows']:,} ({row['train_share']:.1%})",
            f"{row['ratio']:.2f}x" if row["ratio"] else "one side",
            "tag_skew" if row["skewed"] else "",
        )
        for row in shown
    ]
    _print_table([("tag", "eval", "train", "apart", ""), *rows])
    if len(table) > len(shown):
        line(f"    and {plural(len(table) - len(shown), 'closer tag')}; --json lists all")


def _print_scores(scores: dict[str, Any]) -> None:
    def cells(means: dict[str, Any]) -> list[str]:
        groups = (means[name] for name in ("all", "clean", "leaked"))
        return [f"{g['score']:.4f} ({g['rows']:,})" if g["rows"] else "-" for g in groups]

    line()
    wrapped(f"{scores['file']}, on {scores['eval']}", "scores: ")
    rows = [["", "all", "clean", "leaked"]]
    for name, means in scores["metrics"].items():
        rows.append([name, *cells(means)])
        rows += [[f"  {tag}", *cells(each)] for tag, each in means["by_tag"].items()]
    _print_table(rows)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    names = [printable(row[0])[:_WIDEST_CELL] for row in rows]
    widths = [max(map(len, column)) for column in zip(*(row[1:] for row in rows), strict=True)]
    for name, row in zip(names, rows, strict=True):
        cells = "  ".join(cell.rjust(width) for cell, width in zip(row[1:], widths, strict=True))
        line(f"    {name:<{max(map(len, names))}}  {cells}".rstrip())


def _print_verdict(report: dict[str, Any]) -> None:
    # The verdict is not wrapped, so that a search of the log finds all of it on one line.
    line(f"{'PASSED' if report['passed'] else 'BLOCKED'}: {summary(report)}")
    has_leaks = any(each["leaked"] for each in report["evals"])
    if has_leaks and not (report["passed"] or report["clean"]):
        line("To write the training rows without the leaks, add: --write-clean FOLDER")
