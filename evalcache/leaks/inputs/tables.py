"""CSV and TSV as people and spreadsheets save them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from evalcache.errors import InputError
from evalcache.leaks.inputs.fields import Row, plain_name
from evalcache.leaks.inputs.sources import Source, not_utf8

_SEPARATORS = ",\t;|"
_SAMPLE_CHARACTERS = 1 << 18
_SAMPLE_ROWS = 50
_WORDS_IN_A_NAME = 4


def read_table(source: Source, expected: Collection[str]) -> Iterator[tuple[Row, int]]:
    """Each row, with the bytes read so far. `expected` are names that give the header away."""
    csv.field_size_limit(2**31 - 1)
    with source.open() as (stream, _):
        sample = _as_text(stream).read(_SAMPLE_CHARACTERS)
    if "\0" in sample[:8]:
        raise not_utf8(source.path)
    separator, above, header = _find_header(source, sample, set(map(plain_name, expected)))
    # Only where the header is typed that way: elsewhere a leading space is part of its value.
    spaced = rf"{re.escape(separator)} +\"?".join(map(re.escape, header[:2]))
    is_spaced = bool(header[1:] and re.search(spaced, sample.replace('"' + separator, separator)))
    options: dict[str, Any] = {"delimiter": separator, "strict": True}
    if separator == "\t" and not _quotes_balance(source, options):
        options["quoting"] = csv.QUOTE_NONE  # Many programs write TSV with no quoting at all.
    with source.open() as (stream, file):
        reader = csv.reader(_as_text(stream), skipinitialspace=is_spaced, **options)
        try:
            for cells in itertools.islice(filter(_is_filled, reader), above + 1, None):
                if _is_filled(cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
                if [cell.strip() for cell in cells] != header:  # Files joined with `cat`.
                    yield dict(zip(header, cells, strict=False)), file.tell()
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
    with source.open() as (stream, _):
        try:
            for _ in csv.reader(_as_text(stream), **options):
                pass
        except csv.Error:
            return False
    return True


def _is_data(row: list[str], rows: list[list[str]]) -> bool:
    """A label such as "question" is no header. It recurs, or has a sentence beside it."""
    others = [other for other in rows if other != row]
    return any(
        len(cell.split()) > _WORDS_IN_A_NAME
        or cell.endswith((".", "?", "!"))
        or any(other[column : column + 1] == [cell] for other in others if cell)
        for column, cell in enumerate(row)
    )


def _find_header(source: Source, sample: str, expected: set[str]) -> tuple[str, int, list[str]]:
    """The separator, the number of filled rows above the header, and the header."""
    options = []
    for separator in sorted(_SEPARATORS, key=lambda s: (s == "\t") != (source.format == "tsv")):
        lines = io.StringIO(sample, newline="")
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t")
        rows = list(itertools.islice(filter(_is_filled, reader), _SAMPLE_ROWS))
        widths = [sum(map(bool, map(str.strip, row))) for row in rows]
        usual, agreeing = Counter(widths).most_common(1)[0] if rows else (0, 0)
        for above, row in enumerate(rows):
            is_full = widths[above] >= usual
            may_be_data = any(width >= usual for width in widths[:above]) and _is_data(row, rows)
            known = 0 if may_be_data else len(expected.intersection(map(plain_name, row)))
            # A title may be a field's name too, but it is narrower than the rows below.
            if is_full or known:
                rank = (bool(known), is_full, known, usual > 1, -above, agreeing)
                options.append((rank, separator, above, [cell.strip() for cell in row]))
    if not options:
        return ",", 0, []
    rank, separator, above, header = max(options, key=lambda option: option[0])
    if not rank[0] and any(len(name.split()) > _WORDS_IN_A_NAME for name in header):
        raise InputError(f"{source.path} has no header. Add a first row that names its columns.")
    if twice := [n for n, count in Counter(map(plain_name, header)).items() if n and count > 1]:
        raise InputError(f"{source.path} has two columns named {twice[0]!r}. Rename one.")
    return separator, above, header
