"""Options that several commands share."""

import re
from typing import Annotated

import typer

from evalcache.errors import EvalcacheError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}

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
        from evalcache.hooks.stderr import say

        say("WARNING: Only the last --store counts. `run` reads others with --from.")


def seconds_of(age: str, option: str) -> float:
    """Return an age such as 12h in seconds. `option` names its source in an error."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhdw])\s*", age.lower())
    # "6M" may well mean months, and would remove nearly everything.
    if not match or "M" in age:
        raise EvalcacheError(f"{option} takes a number and s, m, h, d or w, not {age!r}.")
    return float(match[1]) * _SECONDS[match[2]]
