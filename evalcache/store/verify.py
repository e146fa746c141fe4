"""Checks every row of a store, and mends what it finds."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from evalcache.keys import describe_request
from evalcache.store import layout
from evalcache.store.files import Files
from evalcache.store.inspection import Inspection, inspections
from evalcache.store.upkeep import publish_rows


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that is wrong, with the files that it concerns."""

    kind: Literal["unreadable_segment", "damaged_segment", "ambiguous_key"]
    files: list[str]
    detail: str
    key: str | None = None


@dataclasses.dataclass
class Verdict:
    """How much was checked, and what was found."""

    segments: int = 0
    rows: int = 0
    findings: list[Finding] = dataclasses.field(default_factory=list)


def verify(
    files: Files,
    *,
    fix: bool,
    folders: Iterable[str] | None = None,
    advance: Callable[[int], None] = lambda rows: None,
) -> Verdict:
    """Check every row. With `fix`, write the good rows anew, and set their old segment aside."""
    verdict = Verdict()
    for folder in layout.partition_folders(files) if folders is None else folders:
        with files.exclusive(folder) if fix else contextlib.nullcontext():
            findings = list(_check_partition(files, folder, verdict, advance))
            verdict.findings += findings
            if fix:
                _set_aside(files, folder, findings)
    return verdict


def _set_aside(files: Files, folder: str, findings: list[Finding]) -> None:
    ambiguous = {bytes.fromhex(finding.key) for finding in findings if finding.key}
    for name in sorted({name for finding in findings for name in finding.files}):
        found = Inspection(files, name)
        publish_rows(files, folder, (row for row in found if row.key not in ambiguous), found.about)
        if not found.gone:
            files.move(name, layout.SET_ASIDE + name.removeprefix(layout.RESPONSES))


def _check_partition(
    files: Files, folder: str, verdict: Verdict, advance: Callable[[int], None]
) -> Iterator[Finding]:
    first_seen: dict[bytes, bytes] = {}
    ambiguous: dict[bytes, str] = {}
    for found in inspections(files, folder):
        for row in found:
            if first_seen.setdefault(row.key[:16], row.checksum[:8]) != row.checksum[:8]:
                ambiguous[row.key] = f"Different responses to {describe_request(row.request)}."
        verdict.segments += 1
        verdict.rows += found.intact
        advance(found.intact + found.lost)
        if found.is_damaged and not found.footer:
            yield Finding(
                "unreadable_segment", [found.path], "It is cut short or is not a segment."
            )
        elif found.is_damaged:
            detail = f"Rows lost: {found.lost:,}. Rows intact: {found.intact:,}."
            yield Finding("damaged_segment", [found.path], detail)

    if not ambiguous:
        return
    homes: dict[bytes, list[str]] = {key: [] for key in ambiguous}
    for found in inspections(files, folder):
        for key in homes.keys() & {row.key for row in found}:
            homes[key].append(found.path)
    for key, detail in ambiguous.items():
        yield Finding("ambiguous_key", homes[key], detail, key.hex())
