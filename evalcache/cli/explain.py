"""`evalcache explain`."""

import difflib
import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.errors import EvalcacheError

_VISIBLE = str.maketrans({" ": "\u00b7", "\t": "\u2192", "\n": "\u21b5"})
_CONTEXT_LINES = 1
_LONG_RUN = 60
_TASKS_SHOWN = 10


def explain(
    run: Annotated[
        str | None,
        typer.Argument(metavar="[RUN]", help="An id, tag or receipt, or a --report file."),
    ] = None,
    store: options.Store = None,
    model: options.Model = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Show why the requests of a run missed. The default is the last run with misses."""
    from evalcache.owner.report import narrowed
    from evalcache.store import runs
    from evalcache.terminal import plural

    if run and Path(run).is_file():
        report = runs.parse(Path(run).read_bytes(), run)
    else:
        with output.existing_store(store) as files:
            report = runs.find(files, run)
    report = narrowed(report, model, task)
    if not report["models"] and (model or task):
        raise EvalcacheError(f"Run {report['run']} has no such model or task.")
    if as_json:
        output.print_json(report)
        return

    misses, requests = plural(report["misses"], "miss"), plural(report["requests"], "request")
    output.line(f"Run {report['run']}: {misses} in {requests}")
    missed = [(m, t) for m in report["models"] for t in m["tasks"] if t["misses"]]
    # Tasks in which something changed come before those that are merely new.
    changed = {(e["model_id"], e["task"]) for e in report["explanations"] if e["differences"]}
    missed.sort(key=lambda pair: (pair[0]["id"], pair[1]["name"]) not in changed)
    for each_model, each_task in missed[:_TASKS_SHOWN]:
        output.line()
        output.wrapped(f"{each_model['name']}  {each_task['name']}", "", "  ")
        for reason, count in each_task["reasons"].items():
            output.wrapped(f"{plural(count, 'miss')}: {reason}", "  ", "    ")
            place = (each_model["id"], each_task["name"], reason)
            examples = (
                e
                for e in report["explanations"]
                if (e["model_id"], e["task"], e["reason"]) == place
            )
            if example := next(examples, None):
                _print_example(example, each_model["name"])
    if more := missed[_TASKS_SHOWN:]:
        output.line(f"and {plural(len(more), 'more task')}; choose one with --task.")


def _print_example(example: dict[str, Any], model: str) -> None:
    nearest = example["nearest_key"]
    against = f", compared with stored key {nearest[:12]}" if nearest else ""
    against += f" of {other}" if (other := example.get("nearest_model")) else ""
    output.line(f"    such as key {example['key'][:12]}{against}")
    if not any(difference["field"] == "query" for difference in example["differences"]):
        query = str(example["query"])
        output.wrapped(query if len(query) <= 120 else f"... {query[-120:]}", "    query: ")
    for difference in example["differences"]:
        output.line(f"    {difference['field']}:")
        if other and difference["field"].rpartition(".")[2] in ("weights", "files"):
            output.wrapped(f"those of {other}, when that was stored", "    - ")
            output.wrapped(f"those of {model}, in this run", "    + ")
        else:
            print_diff(difference["stored"], difference["asked"])
    if words := example.get("ignore_options"):
        output.line("    If that does not matter, add to each run from now on:")
        output.line(f"      {shlex.join(words)}")


def print_diff(stored: Any, asked: Any) -> None:
    """Print the lines in which two texts or pieces of JSON differ."""
    both_text = isinstance(stored, str) and isinstance(asked, str)
    old, new = (_lines(value, both_text) for value in (stored, asked))
    groups = difflib.SequenceMatcher(None, old, new, autojunk=False).get_grouped_opcodes(
        _CONTEXT_LINES
    )
    for number, group in enumerate(groups):
        if number:
            output.line("      ...")
        for action, old_start, old_end, new_start, new_end in group:
            removed, added = old[old_start:old_end], new[new_start:new_end]
            if action == "equal":
                marked = [(" ", _shortened(text)) for text in removed]
            else:
                if len(removed) == len(added) == 1:
                    removed, added = ([text] for text in _around_change(removed[0], added[0]))
                marked = [("-", text) for text in removed] + [("+", text) for text in added]
            for mark, text in marked:
                shown = text.translate(_VISIBLE) if both_text else text
                output.wrapped(shown, f"    {mark} ", "      ")


def _lines(value: Any, as_text: bool) -> list[str]:
    if as_text:
        return re.findall(r"[^\n]*\n|[^\n]+", value)
    return json.dumps(value, indent=1, ensure_ascii=False).split("\n")


def _around_change(old: str, new: str) -> tuple[str, str]:
    """Leave out most of what a long line shares with its new form."""
    start = _shared_length(old, new)
    end = _shared_length(old[start:][::-1], new[start:][::-1])

    def cut(text: str) -> str:
        stop = len(text) - end
        head = (
            text[:start] if start <= _LONG_RUN else "\u2026" + text[start - _LONG_RUN // 2 : start]
        )
        return head + text[start:stop] + _shortened(text[stop:])

    return cut(old), cut(new)


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _shortened(text: str) -> str:
    return text if len(text) <= _LONG_RUN else text[: _LONG_RUN // 2] + "\u2026"
