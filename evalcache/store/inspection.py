"""Reads all that can be trusted of a segment."""

import dataclasses
from typing import Any

import msgspec

from evalcache.canonical import decode
from evalcache.keys import entry_key
from evalcache.store.files import Files
from evalcache.store.segment import (
    DAMAGE,
    NO_CONTEXT,
    Row,
    Segment,
    is_intact,
    key_prefixes,
    open_clues,
)

_ANSWER, _CONTEXT = Row._fields[:3], Row._fields[3:]


@dataclasses.dataclass
class Inspection:
    rows: list[Row]
    about: bytes = b""
    lost: int = 0
    flawed: bool = False
    unreadable: bool = False
    # Other upkeep replaced it after it was listed.
    gone: bool = False

    @property
    def is_whole(self) -> bool:
        return not (self.lost or self.flawed or self.unreadable or self.gone)


def inspect_segment(files: Files, name: str) -> Inspection:
    try:
        with files.open(name) as file:
            return _read_all(Segment(file), Segment(file, check_pages=True))
    except PermissionError:
        raise
    except DAMAGE:
        folder, _, base = name.rpartition("/")
        gone = base not in files.children(folder)
        return Inspection([], unreadable=not gone, gone=gone)


def _read_all(lenient: Segment, strict: Segment) -> Inspection:
    about, index = lenient.about(), lenient.index()
    model_id = decode(about)["model_id"] if about else None
    rows: list[Row] = []
    flawed = any(
        part is None
        for part in (about, index, lenient.summary(), open_clues(lenient.sealed_clues()))
    )
    for group in range(lenient.group_count):
        answers = list(lenient.read([group], _ANSWER))
        contexts = list(strict.read([group], _CONTEXT))
        if len(contexts) != len(answers):
            flawed, contexts = True, [NO_CONTEXT] * len(answers)
        for answer, context in zip(answers, contexts, strict=True):
            if is_intact(*answer):
                row = Row(*answer, *context)
                if context != NO_CONTEXT and not _explains(row, model_id):
                    # The response is still good. Only what explains it is lost.
                    flawed, row = True, Row._make((*answer, *NO_CONTEXT))
                rows.append(row)
    expected = lenient.row_count if index is None else len(index)
    flawed |= index is not None and index != key_prefixes([row.key for row in rows])
    return Inspection(rows, about or b"", max(0, expected - len(rows)), flawed)


def _explains(row: Row, model_id: Any) -> bool:
    try:
        return (
            "time" in decode(row.origin)
            and isinstance(decode(row.split), str)
            and len(row.clues) == len(NO_CONTEXT[-1])
            and (model_id is None or entry_key(model_id, row.request, row.draw) == row.key)
        )
    except (msgspec.DecodeError, *DAMAGE):
        return False
