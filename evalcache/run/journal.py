"""The lines in which a process notes what it does, as it happens.

An event is a JSON object. Counts come with every request, so they have a quicker form, a tally.
The newline comes first in each, to end a line that a full disk or a kill cut short.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

Event = dict[str, Any]


class _Tally(msgspec.Struct, array_like=True, gc=False):
    # The model and the task, as JSON. msgspec would refuse the lone surrogates that names can hold.
    subject: bytes
    counts: Mapping[str, int]
    used: bytes
    saved: Mapping[str, float | int | None]


_to_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
_encode_tally, _decode_tally = msgspec.json.Encoder().encode, msgspec.json.Decoder(_Tally).decode


def event_line(event: Event) -> bytes:
    return f"\n{_to_json(event)}".encode()


def tally_line(
    model: Event, task: str, counts: Mapping[str, int], used: bytes, saved: Mapping[str, float]
) -> bytes:
    return b"\n" + _encode_tally(_Tally(_subject(task, *model.items()), counts, used, saved))


@functools.lru_cache(maxsize=1024)
def _subject(task: str, *model: tuple[str, Any]) -> bytes:
    return _to_json({"model": dict(model), "task": task}).encode()


def read(path: Path, having: str = "") -> list[Event]:
    """All events, or those with a field. A subject's tallies make one, where the first stood."""
    mark = f'"{having}":'.encode() if having else b""
    events: list[Event] = []
    sums: dict[bytes, Event] = {}
    with path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError, msgspec.DecodeError):
                if not line.startswith(b"["):
                    events += [json.loads(line)] if mark in line else []
                elif having in ("", "used"):
                    tally = _decode_tally(line)
                    if tally.subject not in sums:
                        empty = {"counts": {}, "used": bytearray(), "saved": {}}
                        events.append(sums.setdefault(tally.subject, empty))
                        empty |= json.loads(tally.subject)
                    _add(tally, sums[tally.subject])
    return [event for event in events if not having or having in event]


def _add(tally: _Tally, event: Event) -> None:
    event["used"] += tally.used
    for totals, numbers in ((event["counts"], tally.counts), (event["saved"], tally.saved)):
        for name, number in numbers.items():
            totals[name] = totals.get(name, 0) + (number or 0)
