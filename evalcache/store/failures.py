"""What a run's failed calls gave in place of answers. Only a replay is served from here."""

import contextlib
from collections.abc import Iterable, Sequence

import msgspec

from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.rows import checksum

# The name of their file in an unpacked pack.
IN_PACK = "failures.msgpack"
LARGEST_FILE = 64 << 20


class FailedCall(msgspec.Struct):
    """One call that got no answer."""

    # A digest of the model and the request, which does not depend on the evidence about a server.
    request: bytes
    draw: int
    # The partition that its answer would have gone into.
    folder: str
    # The error or the broken reply, in the form of its adapter. It is empty if that has none.
    payload: bytes
    # Whether the run went on without an answer. It did not after a retry or a redirect.
    is_final: bool


def in_receipt(calls: Iterable[FailedCall]) -> list[bytes]:
    """Return what these add to a receipt, as a harness may score a failure like any answer."""
    final = (call for call in calls if call.is_final and call.payload)
    return [call.request + checksum(call.request, call.payload) for call in final]


def path_of(run: str) -> str:
    return f"{layout.RUNS}/{run}.failures"


def encode(calls: Sequence[FailedCall]) -> bytes:
    return msgspec.msgpack.encode([call for call in calls if call.payload])


def read(files: Files, path: str) -> list[FailedCall]:
    """Return the failed calls in a file, or an empty list if it is missing or damaged."""
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), files.open(path) as file:
        return msgspec.msgpack.decode(file.read(), type=list[FailedCall])
    return []


def of_latest_runs(files: Files) -> dict[bytes, list[FailedCall]]:
    """Return the failures of each request, from the latest run in which it failed."""
    listed = files.listing(layout.RUNS)
    found: dict[bytes, list[FailedCall]] = {}
    for name in sorted(listed, key=lambda name: listed[name].modified):
        if name.endswith(".failures"):
            found |= by_request(read(files, f"{layout.RUNS}/{name}"))
    return found


def by_request(calls: Iterable[FailedCall]) -> dict[bytes, list[FailedCall]]:
    """Group failed calls by their request, in order."""
    grouped: dict[bytes, list[FailedCall]] = {}
    for call in calls:
        grouped.setdefault(call.request, []).append(call)
    return grouped
