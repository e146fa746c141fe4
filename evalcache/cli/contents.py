"""`evalcache ls`, `show` and `export`."""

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
    from rich.console import Console
    from rich.filesize import decimal
    from rich.padding import Padding
    from rich.table import Column, Table
    from rich.text import Text

    from evalcache.hooks.stderr import printable

    migrated = any(task["migrated"] for task in tasks)
    numbers = ["rows", *(["migrated"] if migrated else []), "size", "age"]
    table = Table(
        Column("task", overflow="fold"),
        Column("splits", overflow="fold"),
        *(Column(name, justify="right", no_wrap=True) for name in numbers),
        box=None,
        pad_edge=False,
    )
    for task in tasks:
        splits = ", ".join(f"{name} {rows:,}" for name, rows in task["splits"].items() if name)
        cells = [
            "?" if task["name"] is None else task["name"] or "-",
            splits or "-",
            f"{task['rows']:,}",
            *([f"{task['migrated']:,}"] if migrated else []),
            decimal(task["bytes"]),
            output.age(time.time() - task["newest"]) if task["newest"] else "?",
        ]
        table.add_row(*(Text(printable(cell)) for cell in cells))
    Console().print(Padding(table, (0, 0, 0, 2), expand=False))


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
        return

    def picked(*names: str) -> dict[str, Any]:
        return {name: record[name] for name in names}

    response = record["response"]
    sections = {
        "Entry": picked("key", "sample_id", "draw"),
        "Request": picked("task", "split", "method", "query", "choices") | (record["params"] or {}),
        "Response": response if isinstance(response, dict) else {"value": response},
        "Model": picked("model", "model_id", "verified") | (record["model_fields"] or {}),
        "Origin": picked("time", "source", "file") | (record["execution"] or {}),
    }
    for title, fields in sections.items():
        output.line(title)
        for name, value in fields.items():
            if value is not None and value != []:
                _print_field(str(name), value)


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
    from evalcache.owner.report import narrowed
    from evalcache.runs import recorded
    from evalcache.store import catalog, layout, records
    from evalcache.store.export import export as write
    from evalcache.terminal import counting, plural

    damaged: list[str] = []
    if run is None:
        with output.existing_store(store) as files:
            partitions = catalog.survey(files, model, task)
            with counting("rows", total := catalog.total_rows(partitions)) as advance:
                rows = write(
                    records.stored(files, partitions, damaged.append), file, total, advance
                )
    else:
        with recorded.opened(store, run) as source:
            record = source.record
            chosen = narrowed(record, model, task)["models"]
            wanted = {
                (each["id"], str(entry["name"])) for each in chosen for entry in each["tasks"]
            }
            found = (each for each in source.placed_rows() if each[:2] in wanted)
            with counting("rows", record["requests"]) as advance:
                rows = write(found, file, record["requests"], advance)
    if as_json:
        output.print_json({"file": str(file), "rows": rows, "damaged_segments": len(damaged)})
    else:
        output.line(f"Wrote {plural(rows, 'row')} to {file}")
    if damaged:
        say(f"WARNING: Damage cost rows or fields. Run: {layout.command(files, 'verify --fix')}")
        raise typer.Exit(1)
