"""`evalcache verify`."""

import json
from typing import Annotated

import typer

from evalcache.cli import options

_FINDINGS_SHOWN = 20


def verify(
    store: options.Store = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Keep the good rows, and set the others aside.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check every row of a store. Exits 1 if findings remain."""
    from evalcache.engine.journal import printable
    from evalcache.engine.report import plural
    from evalcache.engine.settings import store_location
    from evalcache.store import layout
    from evalcache.store.verify import verify as verify_store

    files = layout.open_existing_store(store_location(store))
    try:
        verdict = verify_store(files, fix=fix)
    except OSError as error:
        raise layout.unusable(files, error) from error
    findings, command = verdict.findings, layout.fix_command(files)

    if as_json:
        listed = [{**vars(finding), "fix": command, "fixed": fix} for finding in findings]
        print(json.dumps({"store": files.location, **vars(verdict), "findings": listed}, indent=2))
    else:
        for finding in findings[:_FINDINGS_SHOWN]:
            print(printable(f"{finding.kind}: {finding.detail}"))
            print(*(printable(f"  {name}") for name in finding.files), sep="\n")
        if more := findings[_FINDINGS_SHOWN:]:
            print(f"and {len(more):,} more; --json lists them all.")
        print(
            f"{plural(verdict.rows, 'intact row')} in {plural(verdict.segments, 'segment')}, "
            f"{plural(len(findings), 'finding')}."
        )
        if findings and fix:
            print(printable(f"Fixed. The old files are in {files.location}/{layout.SET_ASIDE}"))
        elif findings:
            print(printable(f"To fix, run: {command}"))
    raise typer.Exit(1 if findings and not fix else 0)
