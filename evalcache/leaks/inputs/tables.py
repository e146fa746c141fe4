"""CSV and TSV as people and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from evalcache.errors import InputError
from evalcache.leaks.inputs.fields import CONTENT, Row, plain_name
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.storage import not_utf8
from evalcache.leaks.words import length_in_words

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_ROWS = 50
_WORDS_IN_A_NAME = 4
_VALUE = re.compile(r"[.?!=]$|^[-+$]?[\d.,/%]+$")
# The columns of a table without a header go by this and their number, from 1.
UNNAMED = "column_"


class Record(NamedTuple):
    # None for a title, a header or an empty line.
    row: Row | None
    # As it stands in the file.
    text: str
    bytes_read: int


def read_table(source: Source, expected: Collection[str]) -> Iterator[Record]:
    """`expected` are names that give the header away."""
    csv.field_size_limit(2**31 - 1)
    with source.open() as (stream, _), _as_text(stream) as start:
        sample = start.read(_SAMPLE_CHARACTERS)
    if "\0" in sample[:8]:
        raise not_utf8(source.path)
    known = {*map(plain_name, expected), *CONTENT, "id"}
    separator, above, first, is_header = _find_start(source, sample, known)
    names = first if is_header else [f"{UNNAMED}{number + 1}" for number in range(len(first))]
    if twice := [n for n, count in Counter(map(plain_name, names)).items() if n and count > 1]:
        raise InputError(f"{source.path} has two columns named {twice[0]!r}. Rename one.")
    # Only where the first row is typed that way: elsewhere a leading space is part of its value.
    spaced = rf"{re.escape(separator)} +\"?".join(map(re.escape, first[:2]))
    is_spaced = bool(first[1:] and re.search(spaced, sample.replace('"' + separator, separator)))
    options: dict[str, Any] = {"delimiter": separator, "strict": True}
    if separator == "\t" and not _quotes_balance(source, options):
        options["quoting"] = csv.QUOTE_NONE  # Many programs write TSV with no quoting at all.
    with source.open() as (stream, file):
        if stream.peek(3).startswith(codecs.BOM_UTF8):  # Excel needs it in a copy.
            yield Record(None, "\ufeff", 0)
        lines, copies = itertools.tee(_as_text(stream))
        reader, done = csv.reader(lines, skipinitialspace=is_spaced, **options), 0
        try:
            for cells in reader:
                text = "".join(itertools.islice(copies, reader.line_num - done))
                done, row = reader.line_num, None
                # A header recurs in files that were joined with `cat`.
                if (
                    _is_filled(cells)
                    and (above := above - 1) < 0
                    and [*map(str.strip, cells)] != names
                ):
                    if _is_filled(cells[len(names) :]):
                        raise csv.Error(f"{len(cells)} cells in a table of {len(names)} columns")
                    row = dict(zip(names, cells, strict=False))
                yield Record(row, text, file.tell())
        except csv.Error as error:
            raise InputError(
                f"Cannot read line {reader.line_num} of {source.path}: {error}. "
                "Put quotes around each cell that holds a separator or a quote."
            ) from error


def _as_text(stream: Any) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, "utf-8-sig", newline="")


def _is_filled(cells: list[str]) -> bool:
    is_fence = len(cells) == 1 and re.fullmatch(r"```\w*", cells[0])  # Pasted from a chat.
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
    """A label does so in its column, and the column's name does not."""
    others = [other for other in rows if other != row]
    return any(
        other[column : column + 1] == [cell]
        for column, cell in enumerate(row)
        for other in others
        if cell
    )


def _has_values(row: list[str]) -> bool:
    """Sentences or numbers, other than those with which pandas heads unnamed columns."""
    cells = [cell for cell in map(str.strip, row) if cell]
    return cells != list(map(str, range(len(cells)))) and any(
        length_in_words(cell) > _WORDS_IN_A_NAME or _VALUE.search(cell) for cell in cells
    )


def _find_start(
    source: Source, sample: str, expected: set[str]
) -> tuple[str, int, list[str], bool]:
    """The separator, how many filled rows are above the table, its first, and if that heads it."""
    options = []
    for separator in sorted(_SEPARATORS, key=lambda s: (s == "\t") != (source.format == "tsv")):
        lines = io.StringIO(sample, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        rows = list(itertools.islice(filter(_is_filled, reader), _SAMPLE_ROWS))
        widths = [sum(map(bool, map(str.strip, row))) for row in rows]
        usual, agreeing = Counter(widths).most_common(1)[0] if rows else (0, 0)
        for above, row in enumerate(rows):
            known = len(expected.intersection(map(plain_name, row)))
            is_full, has_values = widths[above] >= usual, _has_values(row)
            if not (known or (is_full and max(widths[:above], default=0) < usual)):
                continue
            # A label such as "question" is no header, nor is an option such as "input".
            signs = has_values + _recurs(row, rows) + (max(widths[:above], default=0) >= usual)
            known *= signs < 2
            # A title may be a field's name too, but it is narrower than the rows below.
            rank = (bool(known), is_full, known, usual > 1, agreeing, -above)
            is_header = bool(known) or not signs
            if not is_header:  # A row with an empty cell is no title.
                above = next(n for n, width in enumerate(widths) if width >= min(usual, 2))
            options.append((rank, separator, above, [cell.strip() for cell in row], is_header))
    return max(options, key=lambda option: option[0])[1:] if options else (",", 0, [], True)
