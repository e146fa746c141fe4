"""Stored rows as records that people and other programs can read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from evalcache.canonical import decode
from evalcache.keys import sample_id
from evalcache.store import layout
from evalcache.store.catalog import PartitionInfo
from evalcache.store.files import Files
from evalcache.store.inspection import Inspection
from evalcache.store.partition import ambiguous
from evalcache.store.segment import Row

COLUMNS = (
    "key", "model", "model_id", "task", "split", "method", "sample_id", "draw", "query", "choices",
    "params", "text", "response", "time", "verified", "migrated",
)  # fmt: skip


def records(
    files: Files, partitions: Sequence[PartitionInfo], on_damage: Callable[[str], None]
) -> Iterator[dict[str, Any]]:
    """One for each entry, holding a group of rows in memory at a time."""
    for partition in partitions:
        for row, _ in _rows(files, partition, on_damage, None):
            yield as_record(partition, row)


def one_record(files: Files, partition: PartitionInfo, key: bytes) -> dict[str, Any] | None:
    """An entry, with its model's keyed fields and its origin. None if it is damaged."""
    for row, path in list(_rows(files, partition, lambda path: None, key)):
        return {
            **as_record(partition, row),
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
    # Upkeep may replace segments meanwhile, so list again until nothing is new.
    while names := set(layout.segment_names(listed := files.versions(partition.folder))) - {
        *visited
    }:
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
                # A checksum and a segment's number in one integer, as there may be millions.
                mark = int.from_bytes(row.checksum[:8], "big") << 24 | len(visited) - 1
                first = seen.get(row.key[:16])
                if first is None:
                    seen[row.key[:16]] = mark
                    yield row, path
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
    return {**origin, "time": written.isoformat(timespec="seconds")}


def as_record(partition: PartitionInfo, row: Row) -> dict[str, Any]:
    request = decode(row.request) if row.request else {}
    origin, response = _origin(row.origin), decode(row.payload)
    question = [request.get(field) for field in ("split", "query", "choices")]
    return {
        "key": row.key.hex(),
        "model": origin.get("model_name"),
        "model_id": partition.model_id,
        "task": partition.task,
        "split": request.get("split"),
        "method": request.get("method"),
        "sample_id": sample_id(*question) if request else None,  # type: ignore[arg-type]
        "draw": row.draw,
        "query": request.get("query"),
        "choices": request.get("choices"),
        "params": request.get("params"),
        "text": first_text(response),
        "response": response,
        "time": origin.get("time"),
        "verified": origin.get("verified", False),
        "migrated": "migrated_from" in origin,
    }


def first_text(response: Any) -> str | None:
    text = (
        response.get("text", response.get("completion")) if isinstance(response, dict) else response
    )
    if isinstance(text, list) and text:
        text = text[0]
    return text if isinstance(text, str) else None


def said(response: Any) -> Any:
    """A response without its ids, times and token counts."""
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
