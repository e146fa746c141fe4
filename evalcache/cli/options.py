"""Options that several commands share."""

from typing import Annotated

import typer

Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="The store. Default: $EVALCACHE_STORE, else the user's cache folder.",
    ),
]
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
