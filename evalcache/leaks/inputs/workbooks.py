"""Reads an eval set from an Excel workbook."""

import zipfile
from collections.abc import Collection
from typing import Any
from warnings import catch_warnings, simplefilter

from evalcache.errors import InputError
from evalcache.leaks.inputs.fields import QUESTIONS, Row, names_in, plain_name
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.tables import RowMaker, find_start, is_filled

LARGEST_WORKBOOK = 512 << 20


def read_workbook(source: Source, expected: Collection[str], warnings: list[str]) -> list[Row]:
    """Return the rows of the longest sheet, and of each sheet with a similar table.

    A sheet is similar if it shares a column with the longest, or has a usual question column.
    """
    sheets = {}
    for title, table in _read_sheets(source).items():
        if table:
            maker = RowMaker(source.path, find_start(table, expected))
            sheets[title] = list(filter(None, map(maker.make, table)))
    names = {title: set(map(plain_name, names_in(rows))) for title, rows in sheets.items()}
    largest = max(sheets, key=lambda title: len(sheets[title]), default="")
    found = []
    for title, rows in sheets.items():
        if names[title] & {*names[largest], *QUESTIONS}:
            found += rows
        else:
            warnings.append(
                f"Not read, as it has other columns than {largest!r}: the sheet {title!r} of "
                f"{source.path}. If it holds items, save it as a file of its own."
            )
    return found


def _read_sheets(source: Source) -> dict[str, list[list[str]]]:
    import openpyxl

    with source.open() as (file, _), catch_warnings():
        simplefilter("ignore")  # openpyxl warns of styles and other parts that are not read.
        try:
            if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) <= LARGEST_WORKBOOK:
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                return {sheet.title: _cells_of(sheet) for sheet in book.worksheets}
        except Exception as error:  # A damaged file raises whatever the zip or XML reader does.
            raise InputError(
                f"Cannot read {source.path} as an Excel workbook: {error}. Save it again as .xlsx, "
                "without a password."
            ) from error
    raise InputError(f"{source.path} unpacks to over {LARGEST_WORKBOOK >> 20} MB. Save it as CSV.")


def _cells_of(sheet: Any) -> list[list[str]]:
    """Return the cells of each filled row, without the columns that are empty throughout."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut rows off.
    rows = [
        {column: unescape(str(value)) for column, value in enumerate(row) if value is not None}
        for row in sheet.iter_rows(values_only=True)
    ]
    columns = sorted(set().union(*rows))
    return list(filter(is_filled, ([row.get(column, "") for column in columns] for row in rows)))
