"""What was found in a block of training data, or in a whole file."""

import dataclasses
from collections import Counter
from typing import NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.excerpts import Excerpt
from evalcache.leaks.options import LEAK_KINDS

MOST_TAGS = 10_000


class Leak(NamedTuple):
    """The row that shows how an item leaks in one way: the most alike, and of those the first."""

    file: str
    row: int
    evidence: Excerpt
    # How many rows leak it so, or else how alike this one is.
    rows: int | None = None
    similarity: float | None = None

    def followed_by(self, later: "Leak") -> "Leak":
        if self.rows and later.rows:
            return self._replace(rows=self.rows + later.rows)
        return later if (later.similarity or 0) > (self.similarity or 0) else self


# A kind of finding, and an item.
Cause = tuple[str, int]


@dataclasses.dataclass
class Found:
    rows: int = 0
    blank_rows: int = 0
    # The fields that the rows have, and those that were read and had a value.
    present: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    leaks: dict[Cause, Leak] = dataclasses.field(default_factory=dict)
    # For --write-clean: the rows that go, and those that caused a warning which removes none.
    removed: dict[int, Cause] = dataclasses.field(default_factory=dict)
    spared: set[int] = dataclasses.field(default_factory=set)
    tags: Counter[str] = dataclasses.field(default_factory=Counter)
    tagged_rows: int = 0

    def remove(self, row: int, cause: Cause) -> None:
        known = self.removed.get(row, cause)
        self.removed[row] = min(known, cause, key=lambda c: (LEAK_KINDS.index(c[0]), c[1]))

    def extend(self, later: "Found") -> None:
        """Takes in the next rows of the same file."""
        moved = {
            cause: leak._replace(row=leak.row + self.rows) for cause, leak in later.leaks.items()
        }
        add_leaks(self.leaks, moved)
        for row, cause in later.removed.items():
            self.remove(row + self.rows, cause)
        self.spared.update(row + self.rows for row in later.spared)
        add_tags(self.tags, later.tags)
        self.tagged_rows += later.tagged_rows
        self.rows += later.rows
        self.blank_rows += later.blank_rows
        self.used |= later.used
        if len(self.present) < MOST_TAGS:
            self.present |= later.present


def add_leaks(known: dict[Cause, Leak], later: dict[Cause, Leak]) -> None:
    for cause, leak in later.items():
        known[cause] = known[cause].followed_by(leak) if cause in known else leak


def add_tags(known: Counter[str], later: Counter[str]) -> None:
    known.update(later)
    if len(known) > MOST_TAGS:
        raise InputError(f"--tag-field has over {MOST_TAGS:,} values. Name a field of themes.")
