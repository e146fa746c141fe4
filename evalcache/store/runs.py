"""The records of runs: for each, a report and the keys and checksums of the responses it used."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from evalcache.errors import StoreError
from evalcache.store import failures, layout
from evalcache.store.files import Files

RUNS_KEPT = 100
KEY_SIZE, USE_SIZE = 32, 64
_SHORTEST_ID = 4
_SHORTEST_RECEIPT = 8

Record = dict[str, Any]
# By partition: each key, followed by its response's checksum.
Used = dict[str, set[bytes]]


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


def save(
    files: Files,
    record: Record,
    used: Used | None = None,
    failed: Sequence[failures.FailedCall] = (),
) -> None:
    """Write a run's files. The record goes last, so that no reader finds it without the others."""
    if failed:
        files.put(failures.path_of(record["run"]), failures.encode(failed))
    if used is not None:
        files.put(f"{layout.RUNS}/{record['run']}.used", encode_used(used))
    files.put(f"{layout.RUNS}/{record['run']}.json", json.dumps(record).encode())


def newest_first(files: Files) -> list[Record]:
    """Return the records that are whole. Those of the first release hold only the report."""
    found = files.listing(layout.RUNS)
    names = [name for name in found if name.endswith(".json")]
    records = []
    for name in names:
        try:
            with files.open(f"{layout.RUNS}/{name}") as file:
                record = parse(file.read(), name)
        except (FileNotFoundError, PermissionError, _NotWhole):
            continue
        records.append({"time": found[name].modified} | record | {"run": name[: -len(".json")]})
    return sorted(records, key=lambda record: -record["time"])


def find(files: Files, name: str | None) -> Record:
    """Return the latest run with this tag, id or receipt, or with None the latest with misses."""
    records = newest_first(files)
    if name is None:
        found = [record for record in records if record["misses"]]
    else:
        found = [record for record in records if record.get("tag") == name]
        found = found or _starting_with(name.strip().lower(), records)
    if found:
        return found[0]
    if name and records:
        raise StoreError(f"No run has the id, tag or receipt {name}. See: {_list(files)}")
    raise StoreError(
        f"No run{'' if name else ' with misses'} is recorded in {files.location}. A replay records "
        "none, so give its --report file: evalcache explain FILE"
    )


def used_by(files: Files, record: Record) -> Used:
    """Return the responses that a run used, or raise if its record does not say."""
    try:
        with files.open(f"{layout.RUNS}/{record['run']}.used") as file:
            return decode_used(file.read())
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise StoreError(
            f"The record of run {record['run']} does not say which responses it used. It is from "
            "an earlier release, or damaged. Run its command again, to record it anew."
        ) from error


def used_if_known(files: Files, record: Record) -> Used:
    """Return the responses that a run used, or none if its record does not say."""
    try:
        return used_by(files, record)
    except StoreError:
        return {}


def tagged_keys(files: Files) -> tuple[dict[str, set[bytes]], list[str]]:
    """Return the keys that tagged runs used, by partition, and the tags."""
    keys: dict[str, set[bytes]] = {}
    tagged = [record for record in newest_first(files) if record.get("tag")]
    for record in tagged:
        for folder, uses in used_by(files, record).items():
            keys.setdefault(folder, set()).update(use[:KEY_SIZE] for use in uses)
    return keys, sorted({record["tag"] for record in tagged})


def untag(files: Files, tag: str) -> int:
    """Drop a tag, and return the number of runs that had it."""
    tagged = [record for record in newest_first(files) if record.get("tag") == tag]
    if not tagged:
        raise StoreError(f"No run has the tag {tag}. See: {_list(files)}")
    for record in tagged:
        save(files, record | {"tag": None})
    return len(tagged)


def delete(files: Files, ids: Collection[str]) -> None:
    """Remove all the files of these runs."""
    names = [name for name in files.versions(layout.RUNS) if name.partition(".")[0] in ids]
    # A record goes last, or a kill could leave its other files for good.
    names.sort(key=lambda name: name.endswith(".json"))
    files.delete(*(f"{layout.RUNS}/{name}" for name in names))


def encode_used(used: Used) -> bytes:
    return msgspec.msgpack.encode({k: b"".join(sorted(uses)) for k, uses in sorted(used.items())})


def decode_used(data: bytes) -> Used:
    blocks = msgspec.msgpack.decode(data, type=dict[str, bytes])
    if not all(map(layout.is_partition, blocks)):
        raise msgspec.DecodeError("not a partition")
    return {
        folder: {block[at : at + USE_SIZE] for at in range(0, len(block), USE_SIZE)}
        for folder, block in blocks.items()
    }


class _NotWhole(StoreError):
    pass


def parse(data: bytes, name: str) -> Record:
    """Return the report in a file's bytes, or raise a sentence about the file's `name`."""
    try:
        report: Record = json.loads(data)
        msgspec.convert(report, _Report)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _NotWhole(
            f"{name} is not a whole report ({error}). To make one, run: "
            "evalcache run --report FILE -- COMMAND"
        ) from error
    return report


def _starting_with(digits: str, records: list[Record]) -> list[Record]:
    found, names = [], set()
    # A tag with a slip in it, such as `b` for `a`, must not find a run whose id starts so.
    if len(digits) < _SHORTEST_ID:
        return []
    for record in records:
        receipts = [record.get("receipt") or "", *record.get("earlier_receipts", ())]
        own = [record["run"], *(receipts if len(digits) >= _SHORTEST_RECEIPT else ())]
        if matches := {name for name in own if name.startswith(digits)}:
            found.append(record)
            names |= matches
    if len(names) > 1:
        raise StoreError(f"{len(names)} runs start with {digits}. Give more digits.")
    return found


def _list(files: Files) -> str:
    return layout.command(files, "runs")
