"""Reads CSV and TSV as people and spreadsheets save them.

The separator is detected. A title may stand above the table, and the header may be missing.
"""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs.fields import CONTENT, Row, plain_name
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.storage import not_utf8
from evalcache.leaks.text.words import length_in_words

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_ROWS = 50
_WORDS_IN_A_NAME = 4
_VALUE = re.compile(r"[.?!=]$|^[-+$]?[\d.,/%]+$")
# The columns of a table without a header go by this and their number, from 1.
UNNAMED = "column_"


class Record(NamedTuple):
    """One record of a table's file, which may span several lines."""

    # This is None for a title, a header or an empty line.
    row: Row | None
    # The record as it stands in the file.
    text: str
    bytes_read: int


class TableStart(NamedTuple):
    """A guess at where a table begins. Of two guesses, the one with the higher rank is taken."""

    rank: tuple[int, ...] = ()
    # How many filled rows are above the table, its first row, and whether that heads it.
    above: int = 0
    first: Sequence[str] = ()
    is_header: bool = True


class RowMaker:
    """Turns the lines of a table into rows with named cells. Give it every line, in order."""

    def __init__(self, path: str, start: TableStart) -> None:
        self._above = start.above
        unnamed = [f"{UNNAMED}{number + 1}" for number in range(len(start.first))]
        self._names = list(start.first) if start.is_header else unnamed
        counts = Counter(map(plain_name, self._names))
        if twice := [name for name, count in counts.items() if name and count > 1]:
            raise InputError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    def make(self, cells: list[str]) -> Row | None:
        """Return the next line's row, or None for a title, a header or an empty line."""
        if not is_filled(cells):
            return None
        self._above -= 1
        # A header recurs in files that were joined with `cat`.
        if self._above >= 0 or [*map(str.strip, cells)] == self._names:
            return None
        if is_filled(cells[len(self._names) :]):
            raise csv.Error(f"{len(cells)} cells in a table of {len(self._names)} columns")
        return dict(zip(self._names, cells, strict=False))


def read_table(source: Source, expected: Collection[str]) -> Iterator[Record]:
    """Yield every record of a CSV or TSV file. `expected` has names that mark its header."""
    csv.field_size_limit(2**31 - 1)
    with source.open() as (stream, _), _as_text(stream) as opening:
        sample = opening.read(_SAMPLE_CHARACTERS)
    if "\0" in sample[:8]:
        raise not_utf8(source.path)
    separator, start = _find_separator(source, sample, expected)
    first, rows = start.first, RowMaker(source.path, start)
    # Spaces after a separator are skipped only if the first row has them. Otherwise they are data.
    spaced = rf"{re.escape(separator)} +\"?".join(map(re.escape, first[:2]))
    is_spaced = len(first) > 1 and bool(
        re.search(spaced, sample.replace(f'"{separator}', separator))
    )
    options: dict[str, Any] = {"delimiter": separator, "strict": True}
    if separator == "\t" and not _quotes_balance(source, options):
        options["quoting"] = csv.QUOTE_NONE  # Many programs write TSV with no quoting at all.
    with source.open() as (stream, file):
        if stream.peek(3).startswith(codecs.BOM_UTF8):  # Excel needs the BOM in a clean copy too.
            yield Record(None, "\ufeff", 0)
        lines, copies = itertools.tee(_as_text(stream))
        reader, done = csv.reader(lines, skipinitialspace=is_spaced, **options), 0
        try:
            for cells in reader:
                text = "".join(itertools.islice(copies, reader.line_num - done))
                done = reader.line_num
                yield Record(rows.make(cells), text, file.tell())
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {reader.line_num} of {source.path}: {error}. "
                "Put quotes around each cell that holds a separator or a quote."
            ) from error


def _as_text(stream: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, "utf-8-sig", newline="")


def is_filled(cells: list[str]) -> bool:
    """Return whether a line has any content. A Markdown fence, pasted from a chat, is none."""
    is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])
    return any(map(str.strip, cells)) and not is_fence


def _quotes_balance(source: Source, options: dict[str, Any]) -> bool:
    with source.open() as (stream, _), _as_text(stream) as text:
        try:
            for _ in csv.reader(text, **options):
                pass
        except csv.Error:
            return False
    return True


def _recurs(row: list[str], rows: list[list[str]]) -> bool:
    """Return whether a cell recurs in its column, as a label does and a column's name does not."""
    others = [other for other in rows if other != row]
    return any(
        other[column : column + 1] == [cell]
        for column, cell in enumerate(row)
        for other in others
        if cell
    )


def _has_values(row: list[str]) -> bool:
    """Return whether a row has sentences or numbers, other than pandas' headers 0, 1, 2."""
    cells = [cell for cell in map(str.strip, row) if cell]
    return cells != list(map(str, range(len(cells)))) and any(
        length_in_words(cell) > _WORDS_IN_A_NAME or _VALUE.search(cell) for cell in cells
    )


def _find_separator(
    source: Source, sample: str, expected: Collection[str]
) -> tuple[str, TableStart]:
    starts = {}
    for separator in sorted(_SEPARATORS, key=lambda s: (s == "\t") != (source.format == "tsv")):
        lines = io.StringIO(sample, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        starts[separator] = find_start(reader, expected)
    return max(starts.items(), key=lambda pair: pair[1].rank)


def find_start(table: Iterable[list[str]], expected: Collection[str]) -> TableStart:
    """Guess where a table begins, and whether it has a header. `expected` has likely names."""
    names = {*map(plain_name, expected), *CONTENT, "id"}
    rows = list(itertools.islice(filter(is_filled, table), _SAMPLE_ROWS))
    widths = [sum(map(bool, map(str.strip, row))) for row in rows]
    usual, agreeing = Counter(widths).most_common(1)[0] if rows else (0, 0)
    starts = [TableStart()]
    for above, row in enumerate(rows):
        known = len(names.intersection(map(plain_name, row)))
        is_full, is_below_full = widths[above] >= usual, max(widths[:above], default=0) >= usual
        if not (known or (is_full and not is_below_full)):
            continue
        # A cell may hold "question" or "input" as its value, so data outweighs a known name.
        signs_of_data = sum([_has_values(row), _recurs(row, rows), is_below_full])
        if signs_of_data > 1:
            known = 0
        # A title may be a field's name too, but it is narrower than the rows below.
        rank = (bool(known), is_full, known, usual > 1, agreeing, -above)
        is_header = bool(known) or not signs_of_data
        if not is_header:  # The rows above may be data with an empty cell, and not a title.
            above = next(n for n, width in enumerate(widths) if width >= min(usual, 2))
        starts.append(TableStart(rank, above, [cell.strip() for cell in row], is_header))
    return max(starts, key=lambda start: start.rank)
