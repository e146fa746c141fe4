"""`evalcache run`."""

from typing import Annotated

import typer

from evalcache.cli import options


def run(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="Your usual command, after --.")
    ],
    store: options.Store = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Make a miss an error, and write nothing.")
    ] = False,
    off: Annotated[
        bool, typer.Option("--off", help="Use no cache at all, not even the harness's.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Key batch size, device and library versions too.")
    ] = False,
    model_version: options.ModelVersion = None,
    checkpoint_every: Annotated[
        int | None,
        typer.Option(metavar="N", help="Store responses after every N requests; 0 for one call."),
    ] = None,
    recheck: Annotated[
        int, typer.Option(metavar="N", help="Compute N deterministic hits again, and compare.")
    ] = 0,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the counts there as JSON.")
    ] = None,
) -> None:
    """Run a command with evalcache as its harness's cache.

    Example: evalcache run -- lighteval accelerate model_name=gpt2 gsm8k
    """
    from evalcache._session import running
    from evalcache.cli.process import exit_like, run_command
    from evalcache.run.state import Run, current, store_location

    asked = Run(
        store_location(store),
        replay=replay,
        off=off,
        strict=strict,
        model_version=model_version,
        checkpoint_every=checkpoint_every,
        recheck=recheck,
        command_line=True,
    )
    with running(asked, report):
        try:
            status = run_command(command)
        except OSError as error:
            message = f"Cannot run {command[0]}: {error.strerror}. Check the command after --."
            (current() or asked).note({"error": message})
            status = 2
    exit_like(status)
