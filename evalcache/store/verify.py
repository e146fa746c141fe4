"""Checks every row of a store, and mends what it finds."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import Literal

from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.inspection import inspect_segment
from evalcache.store.shelf import describe_request
from evalcache.store.upkeep import publish_rows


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


def verify(files: Files, *, fix: bool, folders: Iterable[str] | None = None) -> Verdict:
    """With `fix`, good rows are written anew before their segment is set aside, never deleted."""
    verdict = Verdict()
    for folder in layout.shelf_folders(files) if folders is None else folders:
        with files.exclusive(folder, needed=fix):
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
        found = inspect_segment(files, name)
        verdict.segments += 1
        verdict.rows += len(found.rows)
        if found.unreadable:
            yield Finding("unreadable_segment", [name], "It is cut short or is not a segment.")
        elif found.lost or found.flawed:
            detail = f"Rows lost: {found.lost:,}. Rows intact: {len(found.rows):,}."
            yield Finding("damaged_segment", [name], detail)
        for row in found.rows:
            if first_seen.setdefault(row.key[:16], row.checksum[:8]) != row.checksum[:8]:
                ambiguous[row.key] = row.request

    homes: dict[bytes, list[str]] = {key: [] for key in ambiguous}
    for name in names if ambiguous else ():
        for key in homes.keys() & {row.key for row in inspect_segment(files, name).rows}:
            homes[key].append(name)
    for key, request in ambiguous.items():
        detail = f"Different responses to {describe_request(request)}."
        yield Finding("ambiguous_key", homes[key], detail, key.hex())


def _salvage(files: Files, name: str, ambiguous: Collection[bytes]) -> None:
    found = inspect_segment(files, name)
    folder = name.rpartition("/")[0]
    publish_rows(
        files, folder, [row for row in found.rows if row.key not in ambiguous], found.about
    )
    if not found.gone:
        files.move(name, layout.SET_ASIDE + name.removeprefix(layout.RESPONSES))
