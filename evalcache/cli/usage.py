"""Defines `evalcache usage`, which prints what a store's runs have spent and saved."""

import time
from typing import Annotated, Any

import typer

from evalcache.cli import options, output


def usage(
    since: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Only the runs of the last 90m, 12h, 30d or 4w, say."),
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Add up the tokens and dollars that runs spent, and that hits saved."""
    from evalcache.owner.costs import in_words
    from evalcache.runs.usage import usage_since
    from evalcache.terminal import plural

    start = 0.0 if since is None else time.time() - options.seconds_of(since, "--since")
    with output.existing_store(store) as files:
        found = usage_since(files, start)
    if as_json:
        output.print_json({"store": files.location} | found)
        return
    output.line(f"{plural(found['runs'], 'run')}: {in_words(found) or 'no tokens were counted'}")
    if found["models"]:
        _print_models(found["models"])
    if uncounted := found["uncounted_runs"]:
        output.line(f"This leaves out {plural(uncounted, 'run')} of an earlier release.")


def _print_models(models: list[dict[str, Any]]) -> None:
    from evalcache.terminal import as_dollars

    rows = []
    for model in models:
        cells = [model["name"]]
        for amount in (model["spent"], model["saved"]):
            cells.append(f"{amount['input_tokens'] + amount['output_tokens']:,}")
            cells.append("-" if amount["dollars"] is None else as_dollars(amount["dollars"]))
        rows.append(cells)
    output.table(["model"], ["tokens spent", "spent", "tokens saved", "saved"], rows)
