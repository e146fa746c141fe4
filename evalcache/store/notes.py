"""Small files that only explain misses. No response depends on them."""

import array
import contextlib
import json
from collections.abc import Iterable
from typing import Any

import msgspec

from evalcache.errors import StoreError
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.segment import PREFIX_SIZE

RUNS_KEPT = 100
_FAILED = ".failed"


class _Counts(msgspec.Struct):
    requests: int
    hits: int
    misses: int
    stored: int
    failed: int
    rechecked: int
    reasons: dict[str, int]


class _Task(_Counts):
    name: str


class _Model(_Task):
    id: str
    verified: bool
    tasks: list[_Task]


class _Difference(msgspec.Struct):
    field: str
    stored: Any
    asked: Any


class _Example(msgspec.Struct):
    model_id: str
    task: str
    reason: str
    key: str
    query: Any
    nearest_key: str | None
    differences: list[_Difference]


class _Report(_Counts):
    """What `explain` relies on."""

    run: str
    models: list[_Model]
    explanations: list[_Example]
    warnings: list[str]
    errors: list[str]


def failures(files: Files, folder: str, names: Iterable[str]) -> set[int]:
    """The first bytes of each key whose call has failed, given the folder's names."""
    found: set[int] = set()
    for name in failure_notes(names):
        with contextlib.suppress(OSError), files.open(f"{folder}/{name}") as file:
            data = file.read()
            found.update(memoryview(data[: len(data) - len(data) % PREFIX_SIZE]).cast("Q"))
    return found


def note_failures(files: Files, folder: str, prefixes: Iterable[int]) -> None:
    with contextlib.suppress(OSError, StoreError):
        files.put(f"{folder}/calls{_FAILED}", array.array("Q", prefixes).tobytes())


def failure_notes(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(_FAILED)]


def save_run(files: Files, report: dict[str, Any]) -> None:
    files.put(f"{layout.RUNS}/{report['run']}.json", json.dumps(report).encode())


def load_run(files: Files, prefix: str | None) -> dict[str, Any]:
    """The run whose id starts with `prefix`, or else the last one."""
    runs = _runs(files)
    matches = [name for name in runs if name.startswith(prefix)] if prefix else runs[-1:]
    if len(matches) != 1:
        recent = ", ".join(name.removesuffix(".json") for name in runs[-3:])
        raise StoreError(
            f"{len(matches) or 'No'} runs start with {prefix}. The latest are {recent}. "
            f"For the last, run: {layout.command(files, 'explain')}"
            if runs
            else f"No run with misses is recorded in {files.location}. A replay records none, so "
            "give its --report file: evalcache explain FILE"
        )
    with files.open(f"{layout.RUNS}/{matches[0]}") as file:
        return parse_run(file.read(), f"The record of run {matches[0]}")


def parse_run(data: bytes, name: str) -> dict[str, Any]:
    try:
        report: dict[str, Any] = json.loads(data)
        msgspec.convert(report, _Report)
    except (ValueError, msgspec.ValidationError) as error:
        raise StoreError(
            f"{name} is not a whole report ({error}). To make one, run: "
            "evalcache run --report FILE -- COMMAND"
        ) from error
    return report


def forget_runs(files: Files, keep: int) -> None:
    runs = _runs(files)
    for name in runs[: max(0, len(runs) - keep)]:
        files.delete(f"{layout.RUNS}/{name}")


def _runs(files: Files) -> list[str]:
    found = files.listing(layout.RUNS)
    return sorted((n for n in found if n.endswith(".json")), key=lambda n: (found[n].modified, n))
