"""Reads all that can be trusted of a segment, a group of rows at a time."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from evalcache.canonical import decode
from evalcache.identity.readable import HAS_DIGESTS
from evalcache.keys import entry_key
from evalcache.store.files import Files
from evalcache.store.histories import Restorer, is_shortened
from evalcache.store.layout import partition_folder, retried, segment_names
from evalcache.store.rows import NO_CONTEXT, Row, is_intact, key_prefixes
from evalcache.store.segment import Footer, Segment

_ANSWER, _CONTEXT = Row._fields[:3], Row._fields[3:]


def read_footer(files: Files, path: str, version: str = "") -> Footer | None:
    with files.open(path, version) as file:
        return Segment(file).footer


class Inspection:
    """One segment, read with every check. Iterate over it for the intact rows.

    Afterwards, its fields say what was wrong.
    """

    def __init__(self, files: Files, path: str, version: str = "") -> None:
        self.path = path
        self._open = functools.partial(files.open, path, version)
        self.intact = self.lost = 0
        # `gone` means that other upkeep replaced it after it was listed.
        self.flawed = self.gone = False
        self.footer: Footer | None = None
        try:
            self.footer = retried(read_footer, files, path, version)
        except FileNotFoundError:
            self.gone = True
        self.about = (self.footer and self.footer.about) or b""

    @property
    def is_damaged(self) -> bool:
        return not self.gone and bool(self.lost or self.flawed or not self.footer)

    @property
    def folder_of_its_rows(self) -> str:
        about = decode(self.about)
        return partition_folder(about["model_id"], about["task"])

    def checked(self) -> "Inspection":
        """Read all the rows, only to learn whether any is damaged."""
        for _ in self:
            pass
        return self

    def __iter__(self) -> Iterator[Row]:
        if not (footer := self.footer):
            return
        keys = []
        try:
            with self._open() as file:
                lenient, strict = Segment(file), Segment(file, check_pages=True)
                for group in range(footer.groups):
                    answers, contexts = lenient.read(group, _ANSWER), strict.read(group, _CONTEXT)
                    for row in self._intact(answers, contexts):
                        keys.append(row.key)
                        yield row
        except FileNotFoundError:
            self.gone = True
        self.intact, self.lost = len(keys), max(0, footer.rows - len(keys))
        self.flawed |= not footer.is_whole or footer.prefixes != key_prefixes(keys)

    def _intact(self, answers: list[Any], contexts: list[Any]) -> Iterator[Row]:
        model_id = decode(self.about)["model_id"] if self.about else None
        if len(contexts) != len(answers):
            self.flawed, contexts = True, [NO_CONTEXT] * len(answers)
        for answer, context in zip(answers, contexts, strict=True):
            if is_intact(*answer):
                row = Row._make(answer + context)
                if context != NO_CONTEXT and not _explains(row, model_id):
                    # The response is still good. Only what explains it is lost.
                    self.flawed, row = True, Row._make((*answer, *NO_CONTEXT))
                yield row


def inspections(files: Files, folder: str) -> Iterator[Inspection]:
    """Return one for each segment that a partition has now."""
    versions = files.versions(folder)
    return (Inspection(files, f"{folder}/{n}", versions[n]) for n in segment_names(versions))


def restorer_of(files: Files, folder: str) -> Restorer:
    """Return what gives a partition's rows their earlier messages. It reads only if it must."""
    return Restorer(lambda: itertools.chain.from_iterable(inspections(files, folder)))


def _explains(row: Row, model_id: Any) -> bool:
    """Return whether the columns beside a row's response are intact."""
    try:
        return (
            _are_readable(row.split, row.origin)
            and len(row.clues) == len(NO_CONTEXT[-1])
            and (model_id is None or _may_be_its_request(row, model_id))
        )
    except (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return False


def _may_be_its_request(row: Row, model_id: str) -> bool:
    """Check a request against its key, unless it shows less than was keyed."""
    if entry_key(model_id, row.request, row.draw) == row.key:
        return True
    return is_shortened(row.request) or decode(row.request).get(HAS_DIGESTS) is True


@functools.lru_cache(maxsize=64)
def _are_readable(split: bytes, origin: bytes) -> bool:
    """Return whether these two decode. The rows of one write share them."""
    decode(split)
    return "time" in decode(origin)
