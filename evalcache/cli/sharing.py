"""`evalcache runs`, `pack` and `diff`."""

import contextlib
import json
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from evalcache.cli import explain, options, output

if TYPE_CHECKING:
    from evalcache.store.files import Files

_LISTED = ("run", "time", "tag", "receipt", "command", "options", "versions", "models")
_COUNTS = ("requests", "hits", "misses", "stored", "failed")
_SHOWN = 10

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, tag or receipt.")]


def runs(
    store: options.Store = None,
    untag: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="Drop this tag, so that rm may remove its run."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the recorded runs, newest first."""
    from evalcache.run.terminal import plural, say
    from evalcache.store import runs

    with output.existing_store(store) as files:
        if untag is not None:
            say(f"dropped the tag {untag} from {plural(runs.untag(files, untag), 'run')}")
        records: list[Any] = [
            {k: each.get(k) for k in _LISTED + _COUNTS} for each in runs.newest_first(files)
        ]
    if as_json:
        output.print_json({"store": files.location, "runs": records})
        return
    for each in records if untag is None else ():
        tag = f" ({each['tag']})" if each["tag"] else ""
        counts = f"{plural(each['hits'], 'hit')}, {plural(each['misses'], 'miss')}"
        output.line(f"{each['run']}{tag}  {output.age(time.time() - each['time'])} ago  {counts}")
        if each["receipt"]:
            output.line(f"  receipt {each['receipt']}")
        if each["command"]:
            output.wrapped(shlex.join(each["command"]), "  ")
    if not records:
        output.line("No run is recorded.")


def pack(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE.zip", help="The pack to write.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Write a run into one file, from which anyone can replay it."""
    from evalcache.run.terminal import counting, plural, say
    from evalcache.sharing import packs

    with recorded(store, run) as (record, stores), counting("rows", record["requests"]) as advance:
        packed = packs.write(record, stores, file, advance)
    if as_json:
        output.print_json(packed | {"run": record["run"], "receipt": record["receipt"]})
    else:
        contents = plural(packed["rows"], "response")
        if packed["small_files"]:
            contents += f" and {plural(packed['small_files'], 'config or tokenizer file')}"
        flags = ["--strict"] * record["options"]["strict"]
        flags += (
            ["--model-version", version] if (version := record["options"]["model_version"]) else []
        )
        if (repeat := record["options"].get("repeat", 1)) > 1:
            flags += ["--repeat", str(repeat)]
        for kind in record["options"].get("reuse_across", ()):
            flags += ["--reuse-across", kind]
        command = [
            "evalcache",
            "run",
            "--from",
            file.name,
            "--replay",
            *flags,
            "--",
            *record["command"],
        ]
        output.line(f"Wrote {contents} to {file}")
        output.line(f"Receipt {record['receipt']}")
        output.line(f"To replay it, run: {shlex.join(command)}")
    say("The pack holds the run's prompts and responses, and no weights.")
    if record["failed"]:
        say(f"WARNING: {plural(record['failed'], 'call')} failed, so a replay may miss.")
    for name in packed["needs"]:
        say(f"WARNING: {name} changed during the run, so a replay will need its files.")


def diff(
    first: RunName,
    second: RunName,
    scores: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="FIRST SECOND", help="Each run's per-sample results: a file or a folder."
        ),
    ] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Compare the models, prompts, answers and scores of two runs."""
    from evalcache.run.terminal import say
    from evalcache.sharing import answers

    with recorded(store, first) as (old, old_stores), recorded(store, second) as (new, new_stores):
        result = {"first": old["run"], "second": new["run"]}
        result |= answers.compare(old, new, (old_stores, new_stores))
    warnings: list[str] = []
    if scores:
        from evalcache.sharing.scores import compare

        result["scores"] = compare(*scores, warnings)
    for warning in warnings:
        say(f"WARNING: {warning}")
    if as_json:
        output.print_json(result)
        return
    _print_answers(result)
    if scores:
        _print_scores(result["scores"])


@contextlib.contextmanager
def recorded(store: str | None, name: str) -> Iterator[tuple[dict[str, Any], Sequence["Files"]]]:
    """A run's record, and the stores that it read."""
    from evalcache.sharing.packs import stores_at
    from evalcache.store import runs

    with output.existing_store(store) as files:
        record = runs.find(files, name)
        there = [at for at in record.get("sources", ()) if "://" in at or Path(at).exists()]
        with stores_at(there) as sources:
            yield record, [files, *sources]


def _print_answers(result: dict[str, Any]) -> None:
    from evalcache.run.terminal import plural

    output.line(
        f"{plural(result['paired'], 'request')} paired: {plural(result['changed'], 'answer')} and "
        f"{plural(len(result['prompts']), 'prompt')} changed. {result['only_first']:,} only in the "
        f"first run, {result['only_second']:,} only in the second."
    )
    for each in result["models"]:
        output.line()
        output.wrapped(f"Model {each['first']} -> {each['second']}", "", "  ")
        _print_differences(each["differences"])
    for each in _some(result["prompts"], "Prompts"):
        _print_query(each["task"], each["query"])
        _print_differences(each["differences"])
    for each in _some(result["answers"], "Answers"):
        _print_query(each["task"], each["query"])
        explain.print_diff(*(_as_text(each[side]) for side in ("first", "second")))


def _print_scores(scores: dict[str, Any]) -> None:
    for each in _some(scores["flips"], "Questions whose score changed"):
        _print_query(each["task"], each["question"])
        output.line(f"    {each['metric']}: {each['first']:g} -> {each['second']:g}")
    output.line()
    output.line(
        f"Scores, on {scores['questions']:,} shared questions. {scores['only_first']:,} only in "
        f"the first, {scores['only_second']:,} only in the second."
    )
    for each in scores["metrics"]:
        ends = each["interval"]
        interval = f"95% interval {ends[0]:+.3f} to {ends[1]:+.3f}" if ends else "no interval"
        output.line(
            f"  {each['task']} {each['metric']}: {each['first']:.3f} -> {each['second']:.3f}, "
            f"{each['difference']:+.3f} ({interval})"
        )


def _some(items: list[Any], title: str) -> Iterator[Any]:
    if items:
        output.line()
        output.line(title)
    yield from items[:_SHOWN]
    if more := items[_SHOWN:]:
        output.line(f"  and {len(more):,} more; --json lists them all.")


def _print_query(task: str, query: Any) -> None:
    text = str(query)
    output.wrapped(
        f"{task or '-'}: {text if len(text) <= 120 else f'... {text[-120:]}'}", "  ", "    "
    )


def _print_differences(differences: list[dict[str, Any]]) -> None:
    from evalcache.canonical import jsonable

    for each in differences:
        if each["field"].rpartition(".")[2] in ("weights", "files"):
            output.line(f"    {each['field']} differ")
        else:
            output.line(f"    {each['field']}:")
            explain.print_diff(jsonable(each["first"]), jsonable(each["second"]))


def _as_text(answer: Any) -> str:
    from evalcache.canonical import jsonable

    return answer if isinstance(answer, str) else json.dumps(jsonable(answer), ensure_ascii=False)
