"""The `evalcache` command. Commands import what they need when run, so that --help is quick."""

import itertools
import signal
import sys
from typing import Annotated

import typer

from evalcache import __version__
from evalcache.cli import (
    comparing,
    contents,
    explain,
    leaks,
    legacy,
    options,
    run,
    sharing,
    upkeep,
    usage,
)
from evalcache.cli.help import Command, Commands
from evalcache.errors import EvalcacheError

# Release 0.1 stored requests that are nested more deeply than the default limit can read.
_RECURSION_LIMIT = 3000

app = typer.Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=Command, context_settings={"allow_interspersed_args": False})(run.run)
for _command in (
    explain.explain,
    sharing.runs,
    sharing.pack,
    comparing.diff,
    usage.usage,
    contents.ls,
    contents.show,
    contents.export,
    upkeep.verify,
    upkeep.rm,
    upkeep.compact,
    upkeep.merge,
    legacy.audit,
    legacy.repair,
    legacy.migrate,
):
    app.command(cls=Command)(_command)
app.command(cls=leaks.SeveralValues)(leaks.leaks)
app.command(cls=leaks.SeveralValues)(comparing.report)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"evalcache {__version__}")
        raise typer.Exit


@app.callback()
def evalcache(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """A response cache for LLM evaluations. Put `evalcache run --` before your usual command.

    It keys each answer by the model and the whole request. It cannot see the weights behind a
    hosted API, so it reports such a model as unverified.
    """


def main() -> None:
    """Run the command line. An expected failure ends it with one sentence and status 2."""
    words = [word.partition("=")[0] for word in itertools.takewhile("--".__ne__, sys.argv[1:])]
    options.warn_of_several_stores(0 if words[:1] == ["run"] else words.count("--store"))
    # This leaves through each `finally`, so that no temporary file stays. `run` sets its own.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    sys.setrecursionlimit(_RECURSION_LIMIT)
    try:
        app(prog_name="evalcache")
    except EvalcacheError as error:
        from evalcache.hooks.stderr import say

        say(f"ERROR: {error}")
        sys.exit(2)
