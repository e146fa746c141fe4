"""`evalcache verify`, `rm`, `compact` and `merge`."""

import time
from typing import Annotated

import typer

from evalcache.cli import options, output
from evalcache.errors import EvalcacheError

_FINDINGS_SHOWN = 20


def verify(
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    fix: Annotated[
        bool, typer.Option("--fix", help="Keep the good rows, and set the others aside.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check every row of a store. Exits 1 if findings remain."""
    from evalcache.store import catalog, layout
    from evalcache.store.verify import verify as verify_store
    from evalcache.terminal import counting, plural

    with output.existing_store(store) as files:
        partitions = catalog.survey(files, model, task)
        folders = [partition.folder for partition in partitions]
        with counting("rows", catalog.total_rows(partitions)) as advance:
            verdict = verify_store(files, fix=fix, folders=folders, advance=advance)
    findings, command = verdict.findings, layout.command(files, "verify --fix")

    if as_json:
        listed = [{**vars(finding), "fix": command, "fixed": fix} for finding in findings]
        output.print_json({"store": files.location, **vars(verdict), "findings": listed})
    else:
        for finding in findings[:_FINDINGS_SHOWN]:
            output.wrapped(f"{finding.kind}: {finding.detail}", "", "  ")
            for name in finding.files:
                output.line(f"  {name}")
        if more := findings[_FINDINGS_SHOWN:]:
            output.line(f"and {len(more):,} more; --json lists them all.")
        output.line(
            f"{plural(verdict.rows, 'intact row')} in {plural(verdict.segments, 'segment')}, "
            f"{plural(len(findings), 'finding')}."
        )
        if findings and fix:
            output.line(f"Fixed. The old files are in {files.location}/{layout.SET_ASIDE}")
        elif findings:
            output.line(f"To fix, run: {command}")
    raise typer.Exit(1 if findings and not fix else 0)


def rm(
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    key: Annotated[
        list[str] | None,
        typer.Option("--key", metavar="KEY", help="A key, or its first digits. May be repeated."),
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Such as 90m, 12h, 30d or 4w.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove the entries that match all the filters."""
    from evalcache.store import catalog, layout, runs, upkeep
    from evalcache.terminal import plural

    filtered = bool(key) or any(given is not None for given in (model, task, older_than))
    if filtered == everything:
        raise EvalcacheError(
            "Give either --all, or some of --model, --task, --key and --older-than."
        )
    before = (
        None if older_than is None else time.time() - options.seconds_of(older_than, "--older-than")
    )
    removed, kept = [], 0
    with output.existing_store(store) as files:
        partitions = catalog.survey(files, model, task, with_empty=everything)
        found = [catalog.find_key(files, partitions, prefix) for prefix in key or ()]
        tagged, tags = runs.tagged_keys(files)
        for partition in partitions:
            keys = {full for home, full in found if home is partition} if key else None
            if keys == set():
                continue
            rows, spared = upkeep.remove(
                files,
                partition,
                keys=keys,
                before=before,
                dry_run=dry_run,
                spared=tagged.get(partition.folder, ()),
            )
            kept += spared
            if rows:
                name = min(partition.names, default=None)
                removed.append(
                    {
                        "model": name,
                        "model_id": partition.model_id,
                        "task": partition.task,
                        "rows": rows,
                    }
                )
        if everything and not dry_run:
            runs.forget(files, keep=0)

    total = sum(int(each["rows"] or 0) for each in removed)
    if as_json:
        output.print_json({"dry_run": dry_run, "rows": total, "kept": kept, "tasks": removed})
        return
    for each in removed:
        where = f"{each['model']} ({str(each['model_id'])[:12]})  {each['task']}"
        output.wrapped(where, f"{each['rows']:>9,}  ")
    output.line(f"{'Would remove' if dry_run else 'Removed'} {plural(total, 'row')}.")
    if kept:
        output.line(f"Kept {plural(kept, 'row')} that tagged runs used. Tags: {', '.join(tags)}.")
        output.line(f"To drop a tag, run: {layout.command(files, 'runs --untag TAG')}")


def compact(
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Merge small segments, and clear temporary files."""
    from evalcache.store import catalog, layout, runs, upkeep
    from evalcache.terminal import plural, tracked

    with output.existing_store(store) as files:
        partitions = catalog.survey(files, model, task, with_empty=True)
        result = upkeep.compact(files, tracked(partitions, len(partitions), "tasks"))
    if as_json:
        output.print_json(vars(result))
    else:
        output.line(
            f"{plural(result.segments_before, 'segment')} became {result.segments_after:,}. "
            f"Cleared {plural(result.temporary_files, 'temporary file')}."
        )
        if tagged := sum(bool(record.get("tag")) for record in runs.newest_first(files)):
            output.line(f"Kept {plural(tagged, 'tagged run')}, with all answers.")
        if result.damaged:
            fix = layout.command(files, "verify --fix")
            output.line(f"Left {plural(result.damaged, 'damaged segment')}. Run: {fix}")
    raise typer.Exit(1 if result.damaged else 0)


def merge(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="Another store, or a pack.")],
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Bring another store's rows into yours. Where both have a key, yours stays."""
    from evalcache.config import store_location
    from evalcache.runs.packs import stores_at
    from evalcache.store import catalog, layout, upkeep
    from evalcache.terminal import counting, plural

    target = layout.open_store(store_location(store))
    with stores_at([store_location(source)]) as [files], layout.in_use(target):
        partitions = catalog.survey(files, model, task)
        folders = [partition.folder for partition in partitions]
        with counting("rows", catalog.total_rows(partitions)) as advance:
            result = upkeep.merge(files, folders, target, advance)
    if as_json:
        output.print_json(vars(result))
    else:
        output.line(f"Added {plural(result.added, 'row')}.")
        if result.already_stored:
            output.line(f"Your store already had {result.already_stored:,}, and keeps its own.")
        if result.different:
            output.line(f"The source has a different response to {result.different:,} of those.")
        if result.damaged:
            output.line(f"The source has {plural(result.damaged, 'damaged segment')}.")
    raise typer.Exit(1 if result.damaged else 0)
