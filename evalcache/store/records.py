"""Turns stored rows into records that people and other programs can read."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any, NamedTuple

from evalcache.canonical import as_name, decode
from evalcache.keys import sample_id
from evalcache.store import layout
from evalcache.store.catalog import PartitionInfo
from evalcache.store.files import Files
from evalcache.store.inspection import Inspection, restorer_of
from evalcache.store.partition import ambiguous
from evalcache.store.rows import Row

COLUMNS = (
    "key", "model", "model_id", "task", "split", "method", "sample_id", "draw", "query", "choices",
    "params", "text", "response", "time", "verified", "migrated",
)  # fmt: skip


class Placed(NamedTuple):
    """Some rows, with the model and the task that they belong to."""

    model_id: str
    task: str | None
    rows: Iterable[Row]


def stored(
    files: Files, partitions: Sequence[PartitionInfo], on_damage: Callable[[str], None]
) -> Iterator[Placed]:
    """Yield each entry of these partitions once, with only a group of rows in memory at a time."""
    for partition in partitions:
        rows = map(operator.itemgetter(0), _rows(files, partition, on_damage, None))
        yield Placed(partition.model_id, partition.task, rows)


def records(places: Iterable[Placed]) -> Iterator[dict[str, Any]]:
    """Yield each row with the `COLUMNS` of an export."""
    return (_record(model_id, task, row) for model_id, task, rows in places for row in rows)


def one_record(files: Files, partition: PartitionInfo, key: bytes) -> dict[str, Any] | None:
    """Return an entry with its model's keyed fields and its origin, or None if it is damaged."""
    for row, path in list(_rows(files, partition, lambda path: None, key)):
        return {
            **_record(partition.model_id, partition.task, row),
            "model_fields": partition.about and partition.about["model"],
            "execution": _origin(row.origin).get("execution"),
            "source": _origin(row.origin).get("migrated_from"),
            "file": f"{files.location}/{path}",
        }
    return None


def _rows(
    files: Files, partition: PartitionInfo, on_damage: Callable[[str], None], only: bytes | None
) -> Iterator[tuple[Row, str]]:
    seen: dict[bytes, int] = {}
    visited: list[str] = []
    restorer = restorer_of(files, partition.folder)
    # Upkeep may replace segments meanwhile, so list again until nothing is new.
    while True:
        listed = files.versions(partition.folder)
        if not (names := set(layout.segment_names(listed)).difference(visited)):
            return
        for name in sorted(
            names, key=lambda n: (getattr(partition.segments.get(n), "oldest", 0), n)
        ):
            path = f"{partition.folder}/{name}"
            visited.append(name)
            found = Inspection(files, path, listed[name])
            if only and not (found.footer and found.footer.may_hold(only[:8])):
                continue
            for row in found:
                if only and row.key != only:
                    continue
                # One integer holds the checksum and the segment's number, as there may be millions.
                mark = int.from_bytes(row.checksum[:8], "big") << 24 | len(visited) - 1
                first = seen.get(row.key[:16])
                if first is None:
                    seen[row.key[:16]] = mark
                    yield restorer.restored(row), path
                elif first >> 24 != mark >> 24:
                    earlier = f"{partition.folder}/{visited[first & 0xFFFFFF]}"
                    raise ambiguous(files, row.request, earlier, path)
            if found.is_damaged:
                on_damage(path)


@functools.lru_cache(maxsize=64)
def _origin(encoded: bytes) -> dict[str, Any]:
    if not encoded:
        return {}
    origin = decode(encoded)
    written = datetime.fromtimestamp(origin["time"], timezone.utc)
    name = as_name(origin["model_name"])
    return {**origin, "model_name": name, "time": written.isoformat(timespec="seconds")}


def _record(model_id: str, task: str | None, row: Row) -> dict[str, Any]:
    request = decode(row.request) if row.request else {}
    origin, response = _origin(row.origin), decode(row.payload)
    split: Any = request.get("split")
    query, choices = request.get("query"), request.get("choices")
    return {
        "key": row.key.hex(),
        "model": origin.get("model_name"),
        "model_id": model_id,
        "task": task,
        "split": as_name(split),
        "method": as_name(request.get("method")),
        "sample_id": sample_id(split, query, choices) if request else None,
        "draw": row.draw,
        "query": query,
        "choices": choices,
        "params": request.get("params"),
        "text": first_text(response),
        "response": response,
        "time": origin.get("time"),
        "verified": origin.get("verified", False),
        "migrated": "migrated_from" in origin,
    }


def first_text(response: Any) -> str | None:
    """Return the first text that a response of any adapter holds, if it has one."""
    text = (
        response.get("text", response.get("completion")) if isinstance(response, dict) else response
    )
    if isinstance(text, list) and text:
        text = text[0]
    return text if isinstance(text, str) else None


def output_of(response: Any) -> Any:
    """Return a response without its ids, times and token counts."""
    if not isinstance(response, dict):
        return response
    if response.keys() >= {"body", "headers", "text"}:
        parts = [response["text"], response.get("data")]
    elif response.keys() >= {"choices", "completion", "usage", "model"}:
        calls = response["choices"][0]["message"].get("tool_calls") or ()
        parts = [response["completion"], [[call["function"], call["arguments"]] for call in calls]]
    elif "input_tokens" in response and type(response.get("text")) is list:
        parts = [
            first_text(response) if len(response["text"]) == 1 else response["text"],
            response.get("logprobs"),
        ]
    else:
        return response
    parts = [part for part in parts if part] or [""]
    return parts[0] if len(parts) == 1 else parts
