"""The result of scanning one block of training data, or one whole file."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.options import LEAK_KINDS
from evalcache.leaks.text.excerpts import Excerpt

MAX_TAGS = 10_000


class Leak(NamedTuple):
    """The training row that best shows one kind of leak of one item.

    It is the most similar row, and of those the first.
    """

    file: str
    row: int
    evidence: Excerpt
    # A verbatim copy or a shared id has the number of rows that leak the item in this way. Any
    # other leak has this row's `similarity`.
    rows: int | None = None
    similarity: float | None = None

    def merged_with(self, later: "Leak") -> "Leak":
        """Combine this with the same leak as it was found in later rows."""
        if self.rows and later.rows:
            return self._replace(rows=self.rows + later.rows)
        return later if (later.similarity or 0) > (self.similarity or 0) else self


# A kind of finding, and an item.
class Cause(NamedTuple):
    """Why a row is reported or removed: the kind of finding, and the eval item's number."""

    kind: str
    item: int


@dataclasses.dataclass
class ScanResult:
    """The leaks in some consecutive training rows, which count from 0, and what those rows had."""

    rows: int = 0
    blank_rows: int = 0
    # The fields that the rows have, and those that were read and had a value.
    present_fields: set[str] = dataclasses.field(default_factory=set)
    used_fields: set[str] = dataclasses.field(default_factory=set)
    leaks: dict[Cause, Leak] = dataclasses.field(default_factory=dict)
    # For --write-clean: the rows to leave out, and those that have a warning but stay.
    removed: dict[int, Cause] = dataclasses.field(default_factory=dict)
    kept_with_warning: set[int] = dataclasses.field(default_factory=set)
    tags: Counter[str] = dataclasses.field(default_factory=Counter)
    tagged_rows: int = 0

    def remove(self, row: int, cause: Cause) -> None:
        """Mark a row to be left out. Of several causes, the strongest is recorded."""
        known = self.removed.get(row, cause)
        self.removed[row] = min(known, cause, key=lambda c: (LEAK_KINDS.index(c.kind), c.item))

    def extend(self, later: "ScanResult") -> None:
        """Add the result for the next rows of the same file."""
        moved = {
            cause: leak._replace(row=leak.row + self.rows) for cause, leak in later.leaks.items()
        }
        add_leaks(self.leaks, moved)
        for row, cause in later.removed.items():
            self.remove(row + self.rows, cause)
        self.kept_with_warning.update(row + self.rows for row in later.kept_with_warning)
        add_tags(self.tags, later.tags)
        self.tagged_rows += later.tagged_rows
        self.rows += later.rows
        self.blank_rows += later.blank_rows
        self.used_fields |= later.used_fields
        # Rows with data in their keys would make this set grow with the file.
        if len(self.present_fields) < MAX_TAGS:
            self.present_fields |= later.present_fields


def add_leaks(known: dict[Cause, Leak], later: dict[Cause, Leak]) -> None:
    """Merge the leaks of later rows into `known`."""
    for cause, leak in later.items():
        known[cause] = known[cause].merged_with(leak) if cause in known else leak


def add_tags(known: Counter[str], later: Counter[str]) -> None:
    """Add tag counts to `known`, and refuse a field with too many values to be tags."""
    known.update(later)
    if len(known) > MAX_TAGS:
        raise InputError(f"--tag-field has over {MAX_TAGS:,} values. Name a field of themes.")
