"""The lines of JSON in which a process notes what it does, as it happens.

Counts come with every request, so they are written and summed by quicker means, as tallies.
The newline comes first, to end a line that a full disk or a kill cut short.
"""

import base64
import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from evalcache.store.layout import partition_folder

Event = dict[str, Any]


class _Tally(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    # Encoded beforehand, as msgspec would refuse the lone surrogates that a name can hold.
    model: msgspec.Raw
    task: msgspec.Raw
    folder: str
    counts: Mapping[str, int]
    used: bytes
    saved: Mapping[str, float | int]


_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_encode_tally, _decode_tally = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Tally).decode


def event_line(event: Event) -> bytes:
    return f"\n{_to_json(event)}".encode()


def tally_line(
    model: Event, task: str, counts: Mapping[str, int], used: bytes, saved: Mapping[str, float]
) -> bytes:
    return b"\n" + _encode_tally(_Tally(*_subject(task, *model.items()), counts, used, saved))


@functools.lru_cache(maxsize=1024, typed=True)
def _subject(task: str, *fields: tuple[str, Any]) -> tuple[msgspec.Raw, msgspec.Raw, str]:
    """A task that is the member of an enum has its own folder, which its JSON does not tell."""
    folder = partition_folder((model := dict(fields))["id"], task)
    return msgspec.Raw(_to_json(model)), msgspec.Raw(_to_json(task)), folder


def read(path: Path, having: str = "") -> list[Event]:
    """All events, or those with a field. One task's tallies make one, where the first stood."""
    mark = f'"{having}":'.encode() if having else b""
    events: list[Event] = []
    sums: dict[tuple[bytes, str], Event] = {}
    with path.open("rb") as lines:
        for line in (line for line in lines if mark in line):
            try:
                tally = _decode_tally(line)
                if (subject := (bytes(tally.model), tally.folder)) not in sums:
                    empty = {"counts": {}, "used": bytearray(), "saved": {}}
                    events.append(sums.setdefault(subject, json.loads(line) | empty))
                _add(tally, sums[subject])
            except (ValueError, msgspec.DecodeError):
                with contextlib.suppress(ValueError):
                    events.append(json.loads(line))
    for event in sums.values():
        event["used"] = base64.b64encode(event["used"]).decode()
    return [event for event in events if not having or having in event]


def _add(tally: _Tally, event: Event) -> None:
    event["used"] += tally.used
    for totals, numbers in ((event["counts"], tally.counts), (event["saved"], tally.saved)):
        for name, number in numbers.items():
            totals[name] = totals.get(name, 0) + number
