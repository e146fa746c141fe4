"""`evalcache runs` and `pack`."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.errors import InputError

_LISTED = ("run", "time", "tag", "receipt", "command", "options", "versions", "models")
_COUNTS = ("requests", "hits", "misses", "stored", "failed")

RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, tag or receipt.")]


def runs(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RUN]...", help="Only these runs: ids, tags, receipts or packs."),
    ] = None,
    store: options.Store = None,
    untag: Annotated[
        str | None,
        typer.Option(metavar="TAG", help="Drop this tag, so that rm may remove its run."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the recorded runs, newest first."""
    from evalcache.hooks.stderr import say
    from evalcache.store import runs
    from evalcache.terminal import plural

    if names and untag is not None:
        raise InputError("--untag takes a tag, and no RUN.")
    location = None
    if names:
        found = [_record_of(store, name) for name in names]
    else:
        with output.existing_store(store) as files:
            if untag is not None:
                say(f"dropped the tag {untag} from {plural(runs.untag(files, untag), 'run')}")
            location, found = files.location, runs.newest_first(files)
    records: list[Any] = [{k: each.get(k) for k in _LISTED + _COUNTS} for each in found]
    if as_json:
        output.print_json({"store": location, "runs": records})
        return
    if untag is not None:
        return
    for each in records:
        tag = f" ({each['tag']})" if each["tag"] else ""
        counts = f"{plural(each['hits'], 'hit')}, {plural(each['misses'], 'miss')}"
        output.line(f"{each['run']}{tag}  {output.age(time.time() - each['time'])} ago  {counts}")
        if each["receipt"]:
            output.line(f"  receipt {each['receipt']}")
        if each["command"]:
            output.wrapped(shlex.join(each["command"]), "  ")
    if not records:
        output.line("No run is recorded.")


def _record_of(store: str | None, name: str) -> dict[str, Any]:
    from evalcache.runs import recorded

    with recorded.opened(store, name) as run:
        return run.record


def pack(
    run: RunName,
    file: Annotated[Path, typer.Argument(metavar="FILE.zip", help="The pack to write.")],
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Write a run into one file, from which anyone can replay it."""
    from evalcache.hooks.stderr import say
    from evalcache.runs import packs, recorded
    from evalcache.terminal import counting, plural

    with recorded.opened(store, run) as source:
        if source.pack:
            raise InputError(f"{run} is a pack already. To pass it on, copy the file.")
        record = source.record
        with counting("rows", record["requests"]) as advance:
            packed = packs.write(record, source.stores, file, advance)
    if as_json:
        output.print_json(packed | {"run": record["run"], "receipt": record["receipt"]})
    else:
        contents = plural(packed["rows"], "response")
        if packed["small_files"]:
            contents += f" and {plural(packed['small_files'], 'config or tokenizer file')}"
        replay = ["evalcache", "run", "--from", file.name, "--replay"]
        command = [*replay, *_replay_options(record), "--", *record["command"]]
        output.line(f"Wrote {contents} to {file}")
        output.line(f"Receipt {record['receipt']}")
        output.line(f"To replay it, run: {shlex.join(command)}")
    say("The pack holds the run's prompts and responses, and no weights.")
    if record["failed"]:
        say(f"WARNING: {plural(record['failed'], 'call')} failed, and will fail again in a replay.")
    for name in packed["needs"]:
        say(f"WARNING: {name} changed during the run, so a replay will need its files.")


def _replay_options(record: dict[str, Any]) -> list[str]:
    """Return the options without which a replay of this run would miss, or be refused."""
    options, words = record["options"], []
    if options["strict"]:
        words += ["--strict"]
    if options["model_version"]:
        words += ["--model-version", options["model_version"]]
    if options.get("repeat", 1) > 1:
        words += ["--repeat", str(options["repeat"])]
    for kind in options.get("reuse_across", ()):
        words += ["--reuse-across", kind]
    passed = [*record.get("uncached", ()), *record.get("allowed", ())]
    for host in sorted({call["host"] for call in passed}):
        words += ["--allow", host]
    return words
