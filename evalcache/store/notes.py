"""Notes of failed calls. They only explain misses, and no response depends on them."""

import array
import contextlib
from collections.abc import Iterable

from evalcache.errors import StoreError
from evalcache.store.files import Files
from evalcache.store.segment import PREFIX_SIZE

_FAILED = ".failed"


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
