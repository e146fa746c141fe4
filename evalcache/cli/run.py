"""`evalcache run`."""

import contextlib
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
    proxy: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=URL]",
            help="Point a variable such as OPENAI_BASE_URL at a caching proxy. May be repeated.",
        ),
    ] = None,
    no_http: Annotated[
        bool, typer.Option("--no-http", help="Leave the calls of Python's HTTP clients alone.")
    ] = False,
) -> None:
    """Run a command with evalcache as the cache of its model calls.

    Example: evalcache run -- lighteval accelerate model_name=gpt2 gsm8k
    """
    from evalcache._session import running
    from evalcache.cli.process import exit_like, run_command
    from evalcache.run.state import Run, store_location

    asked = Run(
        store_location(store),
        replay=replay,
        off=off,
        strict=strict,
        model_version=model_version,
        checkpoint_every=checkpoint_every,
        recheck=recheck,
        http=not no_http,
        command_line=True,
    )
    with contextlib.ExitStack() as stack:
        variables = None
        if proxy:
            from evalcache.adapters.http.proxy import environment, open_proxy, serving

            asked.proxies = (server := open_proxy(proxy)).upstreams
        opened = stack.enter_context(running(asked, report))
        if proxy:
            stack.enter_context(serving(server, opened._run))
            variables = environment(server)
        try:
            status = run_command(command, environment=variables)
        except OSError as error:
            message = f"Cannot run {command[0]}: {error.strerror}. Check the command after --."
            opened._run.note({"error": message})
            status = 2
        opened._failed = bool(status)
        if status >= 0 and opened._refusal():
            status = 2
    exit_like(status)
