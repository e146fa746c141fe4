"""What each run spent and saved. This outlives the run's record, which `compact` may remove."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from evalcache.errors import StoreError
from evalcache.store import layout
from evalcache.store.files import Files


class Spent(msgspec.Struct):
    """The cost of some calls. The dollars are None if a price is unknown."""

    input_tokens: int
    output_tokens: int
    dollars: float | None


class Saved(Spent):
    seconds: float


class ModelUsage(msgspec.Struct):
    """One model's part in a run."""

    name: str
    hits: int
    misses: int
    stored: int
    spent: Spent
    saved: Saved


class RunUsage(msgspec.Struct):
    """The part of a run's record that `evalcache usage` needs."""

    run: str
    time: float
    models: list[ModelUsage]
    # The ids of the runs around a session. Each of them has counted all that the session did.
    enclosing: list[str] = []


def of_record(record: Mapping[str, Any]) -> RunUsage | None:
    """Return None for a record of an earlier release, which does not say what was spent."""
    try:
        return msgspec.convert(record, RunUsage)
    except msgspec.ValidationError:
        return None


def archive(files: Files, records: Iterable[Mapping[str, Any]]) -> None:
    """Keep the usage of records that are about to go, in one file with all that is kept already.

    The new file is written before the old ones go, and readers count each run once. So neither a
    kill nor a second `compact` can lose a run, or count it twice.
    """
    if not (added := list(filter(None, map(of_record, records)))):
        return
    kept, whole, _ = _read(files)
    data = msgspec.json.encode(distinct([*kept, *added]))
    files.put(f"{layout.USAGE}/{secrets.token_hex(8)}.json", data)
    files.delete(*whole)


def archived(files: Files) -> list[RunUsage]:
    """Return the usage of the runs whose records are gone."""
    kept, _, damaged = _read(files)
    if damaged:
        raise StoreError(
            f"{files.location}/{damaged[0]} is damaged, so the totals would be too low. To count "
            "without the older runs that it held, remove that file."
        )
    return kept


def distinct(runs: Iterable[RunUsage]) -> list[RunUsage]:
    return list({(each.run, each.time): each for each in runs}.values())


def _read(files: Files) -> tuple[list[RunUsage], list[str], list[str]]:
    """Return the runs, the files that held them, and the files that are damaged."""
    kept: list[RunUsage] = []
    whole: list[str] = []
    damaged: list[str] = []
    seen: set[str] = set()
    # Another `compact` may replace a file after it is listed, so list again until none is new.
    while names := {name for name in files.listing(layout.USAGE) if name.endswith(".json")} - seen:
        seen |= names
        for path in (f"{layout.USAGE}/{name}" for name in sorted(names)):
            try:
                with files.open(path) as file:
                    kept += msgspec.json.decode(file.read(), type=list[RunUsage])
                whole.append(path)
            except FileNotFoundError:
                continue
            except (msgspec.DecodeError, UnicodeDecodeError):
                damaged.append(path)
    return kept, whole, damaged
