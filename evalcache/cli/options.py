"""Options that several commands share."""

from typing import Annotated

import typer

STORE_HELP = (
    "A folder or s3://BUCKET/PREFIX. Default: $EVALCACHE_STORE, else `store` in evalcache.toml, "
    "else a folder in your cache."
)
Store = Annotated[str | None, typer.Option("--store", metavar="STORE", help=STORE_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Model = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="Only this model: a name, or an id's start."),
]
Task = Annotated[str | None, typer.Option("--task", metavar="TASK", help="Only this task.")]
ModelVersion = Annotated[
    str | None,
    typer.Option(
        "--model-version", metavar="NAME", help="Name the weights behind an API or a custom model."
    ),
]


def warn_of_several_stores(count: int) -> None:
    if count > 1:
        from evalcache.run.terminal import say

        say("WARNING: Only the last --store counts. `run` reads others with --from.")
