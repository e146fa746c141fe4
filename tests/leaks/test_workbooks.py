"""An eval set as an Excel workbook."""

import openpyxl
import pytest

from evalcache.leaks.inputs import workbooks
from tests.leaks.test_inputs import EXPECTED, ITEMS, TRAIN, frame, write
from tests.support.corpora import found, leaks, write_rows
from tests.support.stores import command

HEADER = ["Question", "Answer"]
ROWS = [[item, number] for number, item in enumerate(ITEMS)]
SHEETS = {
    "plain": [[HEADER, *ROWS]],
    "titled": [[["Our questions"], [], HEADER, *ROWS[:2], [], *ROWS[2:]]],
    "indented": [[[None, None, *row] for row in [HEADER, *ROWS]]],
    "headless": [ROWS],
    "one column": [[row[:1] for row in [HEADER, *ROWS]]],
    "after an empty sheet": [[], [HEADER, *ROWS]],
    "on two sheets": [[HEADER, *ROWS[:3]], [row[::-1] for row in [HEADER, *ROWS[3:]]]],
    "escaped returns": [[HEADER, *([q.replace(" ", "_x000D_\n", 1), a] for q, a in ROWS)]],
}


def save(sheets, name="eval.xlsx"):
    book = openpyxl.Workbook(write_only=True)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


@pytest.mark.parametrize("name", SHEETS)
def test_a_workbook_gives_the_findings_of_its_rows(name):
    assert found(leaks(TRAIN, save(SHEETS[name]))) == EXPECTED


def test_a_sheet_of_notes_is_left_out_and_named():
    report = leaks(
        TRAIN, save([[["Notes"], ["Written in May by the quiz team."]], [HEADER, *ROWS]])
    )
    assert (found(report), report["evals"][0]["items"]) == (EXPECTED, 6)
    assert "the sheet 'Sheet' of eval.xlsx" in report["warnings"][0]


def test_a_folder_may_hold_a_workbook_from_pandas_that_is_open_in_excel():
    write("sets/~$eval.xlsx", "lock")
    frame(ITEMS).to_excel("sets/eval.xlsx")
    assert found(leaks(TRAIN, "sets")) == EXPECTED


def test_a_workbook_that_cannot_be_read_is_refused(monkeypatch):
    def refusal(path):
        status, output = command("leaks", "--train", write_rows("t.jsonl", TRAIN), "--eval", path)
        assert status == 2
        return output

    assert "as an Excel workbook" in refusal(write("cut.xlsx", "PK"))
    assert "no rows" in refusal(save([[HEADER]]))
    monkeypatch.setattr(workbooks, "LARGEST_WORKBOOK", 1000)
    assert "Save it as CSV" in refusal(save(SHEETS["plain"]))
