"""`evalcache run`."""

import contextlib
import os
import signal
from typing import Annotated

import typer

from evalcache.cli import options


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="Your usual command, with all its arguments."),
    ],
    store: Annotated[
        list[str] | None, typer.Option("--store", metavar="STORE", help=options.STORE_HELP)
    ] = None,
    sources: Annotated[
        list[str] | None,
        typer.Option(
            "--from", metavar="STORE", help="Also read this store or pack. May be repeated."
        ),
    ] = None,
    tag: Annotated[
        str | None, typer.Option(metavar="NAME", help="Name the run. `rm` then spares its answers.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count hits and misses, and call no model.")
    ] = False,
    max_misses: Annotated[
        int | None, typer.Option(metavar="N", help="Stop before paying for more than N requests.")
    ] = None,
    max_dollars: Annotated[
        float | None, typer.Option(metavar="X", help="Start no call once X dollars are spent.")
    ] = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]", help="Let calls to this host past a replay or a budget."
        ),
    ] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Make a miss an error, and write nothing.")
    ] = False,
    off: Annotated[
        bool, typer.Option("--off", help="Use no cache at all, not even the harness's.")
    ] = False,
    repeat: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Make the N-th independent repeat, with samples of its own."
        ),
    ] = None,
    strict: Annotated[
        bool | None,
        typer.Option(
            "--strict/--no-strict", help="Miss on a new batch size, device or library version too."
        ),
    ] = None,
    model_version: options.ModelVersion = None,
    reuse_across: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Reuse answers though this may differ: harness, code, url, server or links.",
        ),
    ] = None,
    ignore_text: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX", help="Leave matching text out of keys. May be repeated."),
    ] = None,
    ignore_field: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Leave this field or header out of keys. May be repeated."
        ),
    ] = None,
    checkpoint_every: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Store answers after every N requests. 0 sends all at once."
        ),
    ] = None,
    recheck: Annotated[
        int,
        typer.Option(
            metavar="N", help="Compute N deterministic hits again, and stop if they differ."
        ),
    ] = 0,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write the counts and reasons as JSON.")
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
    """Run a command, and cache its model calls.

    Example: evalcache run -- lighteval accelerate model_name=gpt2 gsm8k
    """
    from evalcache._session import running, settle, start_serving, stop_serving
    from evalcache.cli.process import exit_like, run_command
    from evalcache.hooks.allowed_hosts import allowed_hosts
    from evalcache.hooks.environment import for_child
    from evalcache.hooks.messages import Events
    from evalcache.hooks.run import Run
    from evalcache.hooks.sessions import enclosing
    from evalcache.hooks.stderr import say
    from evalcache.ignoring import checked_fields, checked_patterns

    options.warn_of_several_stores(len(store or ()))
    config = settle(store[-1] if store else None, sources or None, strict, reuse_across or None)
    server = None
    if proxy:
        from evalcache.owner.http.proxy import environment, open_proxy, serving

        server = open_proxy(proxy)
    asked = Run(
        "",
        replay=replay,
        off=off,
        tag=tag,
        dry_run=dry_run,
        max_misses=max_misses,
        max_dollars=max_dollars,
        repeat=repeat,
        allow=allowed_hosts(allow or ()),
        ignore_text=checked_patterns(ignore_text or ()),
        ignore_field=checked_fields(ignore_field or ()),
        model_version=model_version,
        checkpoint_every=checkpoint_every,
        recheck=recheck,
        http=not no_http,
        proxies=server.upstreams if server else {},
        command_line=True,
    )
    is_outermost = not enclosing()
    with running(asked, config, report, command) as opened, contextlib.ExitStack() as stack:
        begun = opened._run
        if is_outermost:
            stack.callback(stop_serving, begun)
        if server:
            stack.enter_context(serving(server, begun))
        variables = for_child(begun, environment(server) if server else os.environ)
        try:
            # The command starts first, so that it and the owner load at the same time.
            status = run_command(command, None, variables, lambda: start_serving(begun))
        except OSError as error:
            message = f"Cannot run {command[0]}: {error.strerror}. Check the command after --."
            begun.note({"error": message})
            status = 2
        opened._has_failed = bool(status)
        if status >= 0 and begun.ask(Events("refused")):
            status = 2
        elif (status > 0 or status == -signal.SIGTERM) and begun.ask(Events("stopped")):
            status = 0  # The dry run itself ended it.
    if status < 0:
        say("The command was killed. Run it again, and it resumes from what is stored.")
    exit_like(status)
