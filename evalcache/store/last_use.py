"""When each row was last used, for `rm --unused-for` and a cap on the store's size.

A run's record says which rows it used. Notes in the `last-use` folder say it where there is no
record: for a `Store` outside any run, and for the records that `compact` has removed.
"""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import msgspec

from evalcache.store import layout, runs
from evalcache.store.files import Files
from evalcache.store.rows import PREFIX_SIZE

# By the first bytes of a key, the time of its last use.
LastUse = dict[bytes, float]


def of_all_rows(files: Files) -> LastUse:
    """Return the time for each row that some run has used. A row's own time may be later."""
    return _latest([*_in_notes(files, _note_names(files)), *_of(files, runs.newest_first(files))])


def write_note(files: Files, name: str, uses: LastUse) -> None:
    """Write these times under a name that no other note has."""
    by_time = defaultdict(list)
    for prefix, time in uses.items():
        by_time[time].append(prefix)
    data = msgspec.msgpack.encode([(time, b"".join(each)) for time, each in by_time.items()])
    files.put(f"{layout.LAST_USE}/{name}.msgpack", data)


def archive(files: Files, records: Iterable[Mapping[str, Any]], stored: Collection[bytes]) -> None:
    """Join all notes into one, with the uses of records that are about to go.

    It keeps only the keys that are still `stored`. The new note is written before the old ones go.
    """
    names = _note_names(files)
    uses = _latest([*_in_notes(files, names), *_of(files, records)])
    if kept := {prefix: time for prefix, time in uses.items() if prefix in stored}:
        write_note(files, secrets.token_hex(8), kept)
    files.delete(*(f"{layout.LAST_USE}/{name}" for name in names))


def _note_names(files: Files) -> list[str]:
    return [name for name in files.versions(layout.LAST_USE) if name.endswith(".msgpack")]


def _in_notes(files: Files, names: Iterable[str]) -> Iterator[tuple[float, bytes]]:
    for name in names:
        with (
            contextlib.suppress(FileNotFoundError, msgspec.DecodeError),
            files.open(f"{layout.LAST_USE}/{name}") as file,
        ):
            yield from msgspec.msgpack.decode(file.read(), type=list[tuple[float, bytes]])


def _of(files: Files, records: Iterable[Mapping[str, Any]]) -> Iterator[tuple[float, bytes]]:
    for record in records:
        used = runs.used_if_known(files, dict(record)).values()
        yield record["time"], b"".join(use[:PREFIX_SIZE] for uses in used for use in uses)


def _latest(uses: list[tuple[float, bytes]]) -> LastUse:
    latest: LastUse = {}
    for time, prefixes in sorted(uses, key=lambda use: use[0]):
        starts = range(0, len(prefixes), PREFIX_SIZE)
        latest.update((prefixes[at : at + PREFIX_SIZE], time) for at in starts)
    return latest
