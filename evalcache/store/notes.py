"""Small files beside the segments: which calls failed, and what servers were found to be."""

import array
import contextlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from evalcache.errors import StoreError
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.rows import PREFIX_SIZE

T = TypeVar("T")

_FAILED = ".failed"


def failures(files: Files, folder: str, names: Iterable[str]) -> set[int]:
    """Return the first bytes of each key whose call has failed, given the folder's names."""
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


def read_server_note(files: Files, name: str, kind: type[T]) -> T | None:
    """Return a note, or None if it is missing or not of this type."""
    with (
        contextlib.suppress(OSError, ValueError, RecursionError, msgspec.ValidationError),
        files.open(f"{layout.SERVERS}/{name}.json") as file,
    ):
        return msgspec.convert(json.loads(file.read()), kind)
    return None


def server_notes(files: Files, folder: str, kind: type[T]) -> Iterator[tuple[str, T]]:
    """Yield the name and value of each note in a folder, the oldest first."""
    found = files.listing(f"{layout.SERVERS}/{folder}")
    for name in sorted(found, key=lambda name: (found[name].modified, name)):
        stem = name.removesuffix(".json")
        if note := read_server_note(files, f"{folder}/{stem}", kind):
            yield stem, note


def write_server_note(files: Files, name: str, value: Any) -> None:
    """Write a note if it has changed, and if the store can be written."""
    # A server may name its model with a lone surrogate, which only Python's own JSON takes.
    data = json.dumps(msgspec.to_builtins(value)).encode()
    if read_server_note(files, name, object) != json.loads(data):
        with contextlib.suppress(OSError, StoreError):  # The store may be read-only.
            files.put(f"{layout.SERVERS}/{name}.json", data)


def copy_server_notes(source: Files, target: Files) -> None:
    """Copy the notes that the target lacks."""
    probes = [f"probes/{place}" for place in source.versions(f"{layout.SERVERS}/probes")]
    for folder in ("seen", *probes):
        for name, note in server_notes(source, folder, object):
            if not read_server_note(target, f"{folder}/{name}", object):
                write_server_note(target, f"{folder}/{name}", note)
