"""The README, the tutorial and the demo work as shown."""

import sys
from pathlib import Path

import pytest

from tests.docs.transcripts import agree, follow
from tests.support.commands import ROOT, execute


def test_the_readme_s_example(scratch):
    assert follow(ROOT / "README.md", EVALCACHE_STORE=str(scratch / "evalcache")) > 3


def test_the_tutorial(monkeypatch):
    monkeypatch.delenv("EVALCACHE_STORE")
    assert follow(ROOT / "docs/tutorial.md") > 10


def test_the_demo():
    done = execute(sys.executable, ROOT / "docs/demo/run.py")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("calls paid for so far: 4") == 2
    assert "the receipt matches" in done.stdout
    assert done.stdout.endswith("evalcache-demo.html\n")
    assert "names <span" in Path("evalcache-demo.html").read_text()  # It heads a chart of scores.


@pytest.mark.parametrize(
    "printed",
    [["3 hits in 0.5 s"], ["4 hits in 0.5 s", "more"], ["4 hits"], []],
    ids=str,
)
def test_a_transcript_that_differs_is_noticed(printed):
    shown = ["...", "4 hits in 1.2 s"]
    assert agree(shown, ["a log", "4 hits in 0.5 s"])
    assert not agree(shown, printed)
