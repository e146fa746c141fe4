"""One stored response, with its checksum and what explains it."""

import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from evalcache.canonical import encode_key, hasher
from evalcache.identity.secrets import fit_to_store
from evalcache.keys import Entry, ModelIdentity

PREFIX_SIZE = 8

_pack_clues = struct.Struct("<II").pack
_new_row_hash = hasher("row").copy


class Row(NamedTuple):
    key: bytes
    checksum: bytes
    payload: bytes
    request: bytes
    draw: int
    split: bytes
    origin: bytes
    clues: bytes


# The last five fields of a row that has lost them.
NO_CONTEXT = (b"", 0, b"", b"", bytes(8))


def checksum(key: bytes, payload: bytes) -> bytes:
    return _new_row_hash().update(key).update(payload).digest()


def is_intact(key: object, stored_checksum: object, payload: object) -> bool:
    return (
        isinstance(key, bytes)
        and isinstance(payload, bytes)
        and len(key) == 32
        and checksum(key, payload) == stored_checksum
    )


def key_prefixes(keys: Iterable[bytes]) -> memoryview:
    return memoryview(b"".join([key[:PREFIX_SIZE] for key in keys])).cast("Q")


def clues_of(entry: Entry) -> bytes:
    """Four bytes for the query and four for its place in the data. A collision costs only time."""
    query = entry.query
    text = query.encode(errors="replace") if isinstance(query, str) else encode_key(query, "query")
    place = f"{entry.task}\0{entry.split}\0{entry.place}".encode(errors="replace")
    return _pack_clues(zlib.crc32(text), zlib.crc32(place))


def about_of(model: ModelIdentity, task: str) -> bytes:
    fields = fit_to_store(model.keyed)
    return encode_key({"model_id": model.id, "model": fields, "task": task}, "model")


def make_rows(
    model: ModelIdentity, answers: Iterable[tuple[Entry, bytes]], **history: Any
) -> list[Row]:
    """`history` may hold the `seconds` that each took, or the file it was `migrated_from`."""
    facts = {
        "time": time.time(),
        "model_name": model.name,
        "verified": model.verified,
        "execution": dict(model.execution),
    }
    origin = encode_key(facts | history, "origin")
    splits: dict[str, bytes] = {}
    rows = []
    for e, payload in answers:
        split = splits.get(e.split) or splits.setdefault(e.split, encode_key(e.split, "split"))
        answer = e.key, checksum(e.key, payload), payload
        rows.append(Row(*answer, e.request, e.draw, split, origin, clues_of(e)))
    return rows


def distinct(rows: Iterable[Row]) -> Iterator[Row]:
    # By checksum, not key: of two different responses, neither may silently win.
    seen: set[bytes] = set()
    for row in rows:
        if row.checksum not in seen:
            seen.add(row.checksum)
            yield row
