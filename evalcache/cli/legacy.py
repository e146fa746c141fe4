"""The commands `audit`, `repair` and `migrate`, for the files of lighteval's own cache.

This file parses their arguments and prints their results. `evalcache.legacy.jobs` does the work.
"""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.errors import EvalcacheError
from evalcache.terminal import plural

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[PATH] [-- COMMAND]",
        help="A stock cache, a folder in it or a file (default: lighteval's own), then your "
        "usual lighteval command. The command's evaluation is not run.",
    ),
]
_LONGEST_SHOWN_QUERY = 100


def audit(words: Words = None, as_json: options.Json = False) -> None:
    """Check a stock lighteval cache, or results. Changes nothing."""
    from evalcache.legacy import jobs

    path, command = _path_and_command(words)
    result = jobs.audit(path, command)
    if as_json:
        output.print_json(result)
    else:
        _print_audit(result, has_command=command is not None)
    raise typer.Exit(1 if result["findings"] else 0)


def _print_audit(result: dict[str, Any], *, has_command: bool) -> None:
    for file in result["files"]:
        if file["findings"] or not file["skipped"]:
            _print_audited_file(file)
    checked = [file for file in result["files"] if not file["skipped"]]
    output.line(
        f"{plural(len(checked), 'file')} checked, {plural(len(result['findings']), 'finding')}."
    )
    if skipped := len(result["files"]) - len(checked):
        output.line(f"{plural(skipped, 'file')} of other models, tasks or configs skipped.")
    if has_command and not checked:
        output.wrapped(result["findings"][-1]["detail"], "")
    elif not has_command and any("verdicts" in file for file in checked):
        output.line("To check which question each row answers, add: -- YOUR LIGHTEVAL COMMAND")


def _print_audited_file(file: dict[str, Any]) -> None:
    output.line(file["path"])
    verdicts = ", ".join(f"{n:,} {name}" for name, n in (file.get("verdicts") or {}).items() if n)
    output.line(f"  rows: {file['rows']:,}" + (f" ({verdicts})" if verdicts else ""))
    for finding in file["findings"]:
        output.wrapped(f"{finding['kind']}: {finding['detail']}", "  ", "    ")
    for example in file["examples"]:
        for role in ("asked", "answered"):
            split, query = example[role]["split"], str(example[role]["query"] or "(no current doc)")
            shown = (
                query
                if len(query) <= _LONGEST_SHOWN_QUERY
                else f"... {query[-_LONGEST_SHOWN_QUERY:]}"
            )
            output.wrapped(f"[{split}] {shown}" if split else shown, f"    {role + ':':<10}")
    for metric, score in file.get("scores", {}).items():
        if score["low"] is None:
            output.line(f"  {metric}: no range, as it is not a mean of values from 0 to 1")
        elif score["low"] == score["high"]:
            output.line(f"  {metric}: published {score['published']:.4f}, which holds")
        else:
            bounds = f"the true score is from {score['low']:.4f} to {score['high']:.4f}"
            output.line(f"  {metric}: published {score['published']:.4f}; {bounds}")
    output.line()


def repair(
    words: Words = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Put the original files back.")] = False,
    as_json: options.Json = False,
) -> None:
    """Make a stock lighteval cache safe for stock lighteval, in place."""
    from evalcache.legacy import jobs

    path, command = _path_and_command(words)
    steps = jobs.plan_undo(path) if undo else jobs.plan_repair(path, command)
    changes = [step for step in steps if step["action"] != "none"]
    if not as_json:
        for step in steps:
            if step["action"] != "none" or step["note"]:
                _print_step(step)
    if not dry_run:
        jobs.carry_out(changes)
    errors = [step for step in changes if step.get("error")]
    if as_json:
        files = [{k: v for k, v in step.items() if k not in ("ids", "stamp")} for step in steps]
        output.print_json({"dry_run": dry_run, "files": files})
    else:
        for step in changes:
            if step.get("error") or step.get("kept_as"):
                output.line(step["path"])
                output.wrapped(step.get("error") or f"Newer rows are in {step['kept_as']}", "  ")
        done = plural(len(changes) - len(errors), "file")
        output.line(f"{'Would change' if dry_run else 'Changed'} {done} of {len(steps):,}.")
        if changes and not (undo or dry_run):
            output.line("The originals lie beside them. To put them back, add --undo.")
    raise typer.Exit(2 if errors else 0)


def _print_step(step: dict[str, Any]) -> None:
    output.line(step["path"])
    if step["action"] == "rewrite":
        output.line(
            f"  keep {step['kept']:,} of {step['rows']:,} rows, {step['renumbered']:,} renumbered"
        )
    elif step["action"] != "none":
        output.line("  restore it" if step["action"] == "restore" else "  set the file aside")
    for reason, count in step.get("set_aside", {}).items():
        output.line(f"  set aside {count:,}: {reason}")
    if step.get("note"):
        output.wrapped(step["note"], "  ")


def migrate(
    words: Words = None,
    store: options.Store = None,
    trust_model: Annotated[
        bool, typer.Option("--trust-model", help="Recompute no rows, and take sampled ones too.")
    ] = False,
    model_version: options.ModelVersion = None,
    as_json: options.Json = False,
) -> None:
    """Import the provable rows of a stock lighteval cache into a store."""
    from evalcache.legacy import jobs

    path, command = _path_and_command(words)
    if not command:
        raise EvalcacheError("Rows are proved against your docs. Add: -- YOUR LIGHTEVAL COMMAND")
    result = jobs.migrate(path, command, store, trust_model, model_version)
    if as_json:
        output.print_json(result)
    else:
        _print_migration(result, store)
    rescued = result["imported"] or result["already_stored"]
    raise typer.Exit(0 if rescued and not any(file["refusal"] for file in result["files"]) else 1)


def _print_migration(result: dict[str, Any], store: str | None) -> None:
    for file in result["files"]:
        if file["refusal"]:
            output.line(file["path"])
            output.wrapped(file["refusal"], "  ")
    output.line(f"Imported {plural(result['imported'], 'row')} into {result['store']}")
    if result["already_stored"]:
        output.line(f"{result['already_stored']:>9,}  already stored")
    for reason, count in result["left"].items():
        hint = " (add --trust-model)" if reason in ("sampled", "another task config") else ""
        output.line(f"{count:>9,}  left behind: {reason}{hint}")
    if result["imported"]:
        flags = shlex.join(["--store", store]) + " " if store else ""
        output.line(f"To use them, run: evalcache run {flags}-- YOUR LIGHTEVAL COMMAND")


def _path_and_command(words: list[str] | None) -> tuple[Path, Callable[[], int] | None]:
    """Return the PATH among the arguments, and a function that runs their COMMAND, if any.

    Only `--` tells the two apart. The parser drops it, so this finds it in `sys.argv`.
    """
    from evalcache.legacy.stock import resolve

    words = words or []
    count = len(sys.argv) - sys.argv.index("--") - 1 if "--" in sys.argv else 0
    paths, command = words[: len(words) - count], words[len(words) - count :]
    if len(paths) > 1:
        raise EvalcacheError("Give one PATH, and put -- before your lighteval command.")
    return resolve(paths[0] if paths else None), _runner(command) if command else None


def _runner(command: list[str]) -> Callable[[], int]:
    """Return a function that runs a command. Its output goes to stderr, to keep `--json` clean."""
    from evalcache.cli.process import run_command

    def run() -> int:
        try:
            return run_command(command, stdout=sys.stderr)
        except OSError as error:
            raise EvalcacheError(f"Cannot run {command[0]}: {error.strerror}.") from error

    return run
