"""`evalcache usage`."""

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
    from rich.console import Console
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    from evalcache.hooks.stderr import printable
    from evalcache.terminal import as_dollars

    numbers = ("tokens spent", "spent", "tokens saved", "saved")
    table = Table(
        Column("model", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        box=None,
        pad_edge=False,
    )
    for model in models:
        cells = [printable(model["name"])]
        for amount in (model["spent"], model["saved"]):
            cells.append(f"{amount['input_tokens'] + amount['output_tokens']:,}")
            cells.append("-" if amount["dollars"] is None else as_dollars(amount["dollars"]))
        table.add_row(*map(Text, cells))
    Console().print(Padding(table, (0, 0, 0, 2), expand=False))
