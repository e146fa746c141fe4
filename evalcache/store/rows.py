"""One stored response, with its checksum and what explains it."""

import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from evalcache.canonical import decode, encode_key, hasher, map_text
from evalcache.hooks import credentials
from evalcache.identity.readable import fit_to_store, readable_request
from evalcache.keys import Entry, ModelIdentity

PREFIX_SIZE = 8

_new_row_hash = hasher("row").copy


class Row(NamedTuple):
    """One stored response. docs/reference/store.md describes the columns."""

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
    """Return whether three values from a file are a key, its checksum and its payload."""
    return (
        isinstance(key, bytes)
        and isinstance(payload, bytes)
        and len(key) == 32
        and checksum(key, payload) == stored_checksum
    )


def key_prefixes(keys: Iterable[bytes]) -> memoryview:
    """Return the first bytes of each key as an integer, as a segment's index holds them."""
    return memoryview(b"".join([key[:PREFIX_SIZE] for key in keys])).cast("Q")


def time_in(origin: Any) -> float:
    """Return when a row was stored. No checksum covers that, so a damaged time counts as 0."""
    try:
        return float(decode(origin)["time"])
    except (msgspec.DecodeError, LookupError, TypeError, ValueError):
        return 0


def about_of(model: ModelIdentity, task: str) -> bytes:
    """Return what a segment's footer says of its model and task."""
    fields = fit_to_store(model.keyed)
    return encode_key({"model_id": model.id, "model": fields, "task": task}, "model")


def make_rows(
    model: ModelIdentity, answers: Iterable[tuple[Entry, bytes]], **history: Any
) -> list[Row]:
    """Return a row for each answer, dated now.

    `history` may hold each row's `seconds` and `tokens`, or the file it was `migrated_from`.
    """
    facts = {
        "time": time.time(),
        "model_name": model.name,
        "verified": model.verified,
        "execution": dict(model.execution),
    }
    origin = encode_key(map_text(facts, credentials.mask) | history, "origin")
    splits: dict[str, bytes] = {}
    rows = []
    for e, payload in answers:
        split = splits.get(e.split) or splits.setdefault(e.split, encode_key(e.split, "split"))
        answer = e.key, checksum(e.key, payload), payload
        rows.append(Row(*answer, readable_request(e.request), e.draw, split, origin, e.clues))
    return rows


def distinct(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield each row once, though a kill may have left it in two segments."""
    # By checksum, not key: of two different responses, neither may silently win.
    seen: set[bytes] = set()
    for row in rows:
        if row.checksum not in seen:
            seen.add(row.checksum)
            yield row
