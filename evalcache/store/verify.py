"""Checks every row of a store, and mends what it finds."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, Literal

import msgspec

from evalcache.canonical import decode
from evalcache.keys import entry_key
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.segment import DAMAGE, Row, Segment, build_segment, is_intact, key_prefixes
from evalcache.store.shelf import describe_request

_ANSWER, _CONTEXT = Row._fields[:3], Row._fields[3:]
_NO_CONTEXT = (b"", 0, b"", b"")


@dataclasses.dataclass(frozen=True)
class Finding:
    kind: Literal["unreadable_segment", "damaged_segment", "ambiguous_key"]
    files: list[str]
    detail: str
    key: str | None = None


@dataclasses.dataclass
class Verdict:
    segments: int = 0
    rows: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Inspection:
    """What can be saved of one segment."""

    rows: list[Row]
    about: bytes
    lost: int
    flawed: bool


def verify(files: Files, *, fix: bool) -> Verdict:
    """With `fix`, good rows are written anew before their segment is set aside, never deleted."""
    verdict = Verdict()
    for folder in layout.shelf_folders(files):
        findings = list(_check_shelf(files, folder, verdict))
        verdict.findings += findings
        if fix:
            ambiguous = {bytes.fromhex(finding.key) for finding in findings if finding.key}
            for name in sorted({name for finding in findings for name in finding.files}):
                _salvage(files, name, ambiguous)
    return verdict


def _check_shelf(files: Files, folder: str, verdict: Verdict) -> Iterator[Finding]:
    first_seen: dict[bytes, bytes] = {}
    ambiguous: dict[bytes, bytes] = {}
    names = [f"{folder}/{name}" for name in layout.segment_names(files.children(folder))]
    for name in names:
        verdict.segments += 1
        inspection = _inspect(files, name)
        if inspection is None:
            yield Finding("unreadable_segment", [name], "It is cut short or is not a segment.")
            continue
        verdict.rows += len(inspection.rows)
        if inspection.lost or inspection.flawed:
            detail = f"Rows lost: {inspection.lost:,}. Rows intact: {len(inspection.rows):,}."
            yield Finding("damaged_segment", [name], detail)
        for row in inspection.rows:
            if first_seen.setdefault(row.key, row.checksum[:8]) != row.checksum[:8]:
                ambiguous[row.key] = row.request

    homes: dict[bytes, list[str]] = {key: [] for key in ambiguous}
    for name in names if ambiguous else ():
        inspection = _inspect(files, name)
        for key in homes.keys() & {row.key for row in inspection.rows} if inspection else ():
            homes[key].append(name)
    for key, request in ambiguous.items():
        question = describe_request(request) if request else "one request"
        yield Finding("ambiguous_key", homes[key], f"Different responses to {question}.", key.hex())


def _inspect(files: Files, name: str) -> _Inspection | None:
    try:
        with files.open(name) as file:
            return _read_all(Segment(file), Segment(file, check_pages=True))
    except PermissionError:
        raise
    except FileNotFoundError:
        folder, _, base = name.rpartition("/")
        replaced_meanwhile = base not in files.children(folder)
        return _Inspection([], b"", 0, False) if replaced_meanwhile else None
    except DAMAGE:
        return None


def _read_all(lenient: Segment, strict: Segment) -> _Inspection:
    about, index = lenient.about(), lenient.index()
    model_id = decode(about)["model_id"] if about else None
    rows: list[Row] = []
    flawed = about is None or index is None
    for group in range(lenient.group_count):
        answers = list(lenient.read([group], _ANSWER))
        contexts = list(strict.read([group], _CONTEXT))
        if len(contexts) != len(answers):
            flawed, contexts = True, [_NO_CONTEXT] * len(answers)
        for answer, context in zip(answers, contexts, strict=True):
            if is_intact(*answer):
                row = Row(*answer, *context)
                if row.request and not _explains(row, model_id):
                    # The response is still good. Only what explains it is lost.
                    flawed, row = True, Row._make((*answer, *_NO_CONTEXT))
                rows.append(row)
    expected = lenient.row_count if index is None else len(index)
    flawed |= index is not None and index != key_prefixes([row.key for row in rows])
    return _Inspection(rows, about or b"", max(0, expected - len(rows)), flawed)


def _explains(row: Row, model_id: Any) -> bool:
    try:
        decode(row.origin)
        return model_id is None or entry_key(model_id, row.request, row.draw) == row.key
    except (msgspec.DecodeError, *DAMAGE):
        return False


def _salvage(files: Files, name: str, ambiguous: Collection[bytes]) -> None:
    inspection = _inspect(files, name)
    if inspection and (rows := [row for row in inspection.rows if row.key not in ambiguous]):
        segment = build_segment(rows, inspection.about)
        files.publish(name.rpartition("/")[0], lambda names: segment)
    files.move(name, layout.SET_ASIDE + name.removeprefix(layout.RESPONSES))
