"""Defines the commands that look inside a store: `evalcache ls`, `show` and `export`."""

import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.errors import StoreError

_LONGEST_LIST = 12


def ls(
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """List the models, tasks and splits in a store."""
    from evalcache.store import catalog, layout

    with output.existing_store(store) as files:
        models = catalog.listing(catalog.survey(files, model, task))
    if as_json:
        output.print_json({"store": files.location, "models": models})
        return
    for each in models:
        trust = "verified" if each["verified"] else "unverified"
        output.wrapped(f"{each['name'] or '?'}  ({each['id'][:12]}, {trust})", "", "  ")
        _print_tasks(each["tasks"])
    if not models:
        output.line("The store is empty.")
    if any(each["unreadable"] for each in models):
        output.line(f"Some files are unreadable. Run: {layout.command(files, 'verify --fix')}")


def _print_tasks(tasks: list[dict[str, Any]]) -> None:
    from rich.filesize import decimal

    numbers = ["rows", "migrated", "size", "age"]
    if not any(task["migrated"] for task in tasks):
        numbers.remove("migrated")
    rows = []
    for task in tasks:
        splits = ", ".join(f"{name} {count:,}" for name, count in task["splits"].items() if name)
        # A task has no name and no time if all its files are damaged.
        name = "?" if task["name"] is None else task["name"]
        cells = {
            "rows": f"{task['rows']:,}",
            "migrated": f"{task['migrated']:,}",
            "size": decimal(task["bytes"]),
            "age": output.age(time.time() - task["newest"]) if task["newest"] else "?",
        }
        rows.append([name or "-", splits or "-", *(cells[title] for title in numbers)])
    output.table(["task", "splits"], numbers, rows)


def show(
    key: Annotated[str, typer.Argument(metavar="KEY", help="A key, or its first digits.")],
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Show one entry: its key's parts, its response and its origin."""
    from evalcache.store import catalog, layout, records

    with output.existing_store(store) as files:
        partition, full_key = catalog.find_key(files, catalog.survey(files, model, task), key)
        record = records.one_record(files, partition, full_key)
    if record is None:
        raise StoreError(f"That entry is damaged. Run: {layout.command(files, 'verify --fix')}")
    if as_json:
        output.print_json(record)
    else:
        _print_entry(record)


def _print_entry(record: dict[str, Any]) -> None:
    def picked(*names: str) -> dict[str, Any]:
        return {name: record[name] for name in names}

    params = _with_words_for_digests(record["params"] or {})
    model_fields = _with_words_for_digests(record["model_fields"] or {})
    response = record["response"]
    sections = {
        "Entry": picked("key", "sample_id", "draw"),
        "Request": picked("task", "split", "method", "query", "choices") | params,
        "Response": response if isinstance(response, dict) else {"value": response},
        "Model": picked("model", "model_id", "verified") | model_fields,
        "Origin": picked("time", "source", "file") | (record["execution"] or {}),
    }
    for title, fields in sections.items():
        output.line(title)
        for name, value in fields.items():
            if value is not None and value != []:
                _print_field(str(name), value)


def _with_words_for_digests(fields: dict[str, Any]) -> dict[str, Any]:
    from evalcache.identity.wording import describe_digest

    return {name: describe_digest(str(name), value) or value for name, value in fields.items()}


def _print_field(name: str, value: Any) -> None:
    from evalcache.canonical import jsonable

    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        value = [*value[:_LONGEST_LIST], f"and {len(value) - _LONGEST_LIST:,} more"]
    text = value if isinstance(value, str) else json.dumps(jsonable(value), ensure_ascii=False)
    first, *rest = text.split("\n")
    output.wrapped(f"{name}: {first}", "  ", "    ")
    for each in rest:
        output.wrapped(each, "    ")


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A .jsonl, .parquet or .csv file.")],
    run: Annotated[
        str | None, typer.Option("--run", metavar="RUN", help="Only what this run or pack used.")
    ] = None,
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Write the entries to a JSONL, parquet or CSV file. Exits 1 if the store is damaged."""
    from evalcache.hooks.stderr import say
    from evalcache.store import catalog, layout, records
    from evalcache.store.export import export as write
    from evalcache.terminal import counting, plural

    damaged: list[str] = []
    if run is None:
        with output.existing_store(store) as files:
            partitions = catalog.survey(files, model, task)
            total = catalog.total_rows(partitions)
            stored = records.stored(files, partitions, damaged.append)
            with counting("rows", total) as advance:
                rows = write(stored, file, total, advance)
    else:
        rows = _export_run(store, run, model, task, file)
    if as_json:
        output.print_json({"file": str(file), "rows": rows, "damaged_segments": len(damaged)})
    else:
        output.line(f"Wrote {plural(rows, 'row')} to {file}")
    if damaged:
        say(f"WARNING: Damage cost rows or fields. Run: {layout.command(files, 'verify --fix')}")
        raise typer.Exit(1)


def _export_run(
    store: str | None, name: str, model: str | None, task: str | None, file: Path
) -> int:
    """Write the entries that one run used, and return their number."""
    from evalcache.owner.report import narrowed
    from evalcache.runs import recorded
    from evalcache.store.export import export as write
    from evalcache.terminal import counting

    with recorded.opened(store, name) as run:
        chosen = narrowed(run.record, model, task)["models"]
        wanted = {(each["id"], str(entry["name"])) for each in chosen for entry in each["tasks"]}
        found = (each for each in run.placed_rows() if (each.model_id, each.task) in wanted)
        total = run.record["requests"]
        with counting("rows", total) as advance:
            return write(found, file, total, advance)
