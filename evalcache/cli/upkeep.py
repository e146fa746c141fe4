"""`evalcache verify`, `rm`, `compact` and `merge`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.errors import EvalcacheError

if TYPE_CHECKING:
    from evalcache.store.removal import Removed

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
        str | None,
        typer.Option(metavar="AGE", help="Only entries written this long ago: 12h, 30d, 4w."),
    ] = None,
    unused_for: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Only entries that no run has used for so long."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Shrink the store to this, such as 20GB, by last use."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: options.Json = False,
) -> None:
    """Remove the entries that match all the filters."""
    from evalcache.config import bytes_of
    from evalcache.store import catalog, last_use, layout, removal, runs, upkeep
    from evalcache.terminal import plural

    filters = (model, task, key or None, older_than, unused_for, max_size)
    if any(given is not None for given in filters) == everything:
        raise EvalcacheError(
            "Give either --all, or some of --model, --task, --key, --older-than, --unused-for and "
            "--max-size."
        )
    most_bytes = None if max_size is None else bytes_of(max_size, "--max-size")
    written_before, used_before = _ago(older_than, "--older-than"), _ago(unused_for, "--unused-for")
    with output.existing_store(store) as files:
        partitions = catalog.survey(files, model, task, with_empty=everything)
        found = [catalog.find_key(files, partitions, prefix) for prefix in key or ()]
        if found:
            partitions = list({home.folder: home for home, _ in found}.values())
        uses = last_use.of_all_rows(files) if unused_for or max_size else {}
        chosen = removal.Filter(
            {full for _, full in found} or None, written_before, used_before, uses
        )
        tagged, tags = runs.tagged_keys(files)
        if most_bytes is None:
            outcomes = [
                removal.remove(files, each, chosen, tagged.get(each.folder, ()), dry_run=dry_run)
                for each in partitions
            ]
        else:
            outcomes = removal.shrink(
                files, partitions, most_bytes, chosen, tagged, dry_run=dry_run
            )
        if everything and not dry_run:
            upkeep.forget_runs(files, keep=0)
        touched = [each.partition.folder for each in outcomes if each.rows or chosen.matches_all]
        if touched and not dry_run:
            removal.clear_records(files, touched if most_bytes is None else ())
        is_too_large = (
            most_bytes is not None and not dry_run and removal.size_of(files) > most_bytes
        )

    removed = _by_task(outcomes)
    total, kept = sum(each["rows"] for each in removed), sum(each.spared for each in outcomes)
    if is_too_large:
        kept = sum(map(len, tagged.values()))
    if as_json:
        output.print_json({"dry_run": dry_run, "rows": total, "kept": kept, "tasks": removed})
        return
    for each in removed:
        where = f"{each['model']} ({str(each['model_id'])[:12]})  {each['task']}"
        output.wrapped(where, f"{each['rows']:>9,}  ")
    output.line(f"{'Would remove' if dry_run else 'Removed'} {plural(total, 'row')}.")
    if is_too_large:
        output.line(f"The store is still larger than {max_size}: the rest may not be removed.")
    if kept:
        output.line(f"Kept {plural(kept, 'row')} that tagged runs used. Tags: {', '.join(tags)}.")
        output.line(f"To drop a tag, run: {layout.command(files, 'runs --untag TAG')}")


def _ago(age: str | None, option: str) -> float | None:
    return None if age is None else time.time() - options.seconds_of(age, option)


def _by_task(outcomes: Sequence["Removed"]) -> list[dict[str, Any]]:
    tasks: dict[str, dict[str, Any]] = {}
    for partition, rows, _ in outcomes:
        name = min(partition.names, default=None)
        entry = {"model": name, "model_id": partition.model_id, "task": partition.task, "rows": 0}
        tasks.setdefault(partition.folder, entry)["rows"] += rows
    return [entry for entry in tasks.values() if entry["rows"]]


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
