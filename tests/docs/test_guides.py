"""The guides' transcripts are what the commands print, where they need no large model."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.transcripts import follow, steps, typed
from tests.support.commands import ROOT, run_ok

DOCS = ROOT / "docs"


@pytest.fixture
def mock_api(monkeypatch):
    """Start the demo's API as the guides say, and set the variables that it prints."""
    command = [sys.executable, DOCS / "demo/paid_api.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for assignment in process.stdout.readline().split()[1:]:
            monkeypatch.setenv(*assignment.split("="))
        yield
        process.kill()


@pytest.mark.parametrize(
    "page", ["guides/samples", "guides/guards", "guides/resuming", "reference/secrets"]
)
def test_a_page_that_needs_no_model(page):
    assert follow(DOCS / f"{page}.md") >= 3


@pytest.mark.parametrize("guide", ["http", "agents"])
def test_a_guide_that_asks_the_mock_api(mock_api, guide):
    assert follow(DOCS / f"guides/{guide}.md") >= 3


@pytest.mark.parametrize("guide", ["sharing", "upgrading"])
def test_a_guide_that_goes_on_from_a_first_run(mock_api, guide):
    shutil.copy(DOCS / "demo/capitals.py", ".")
    run_ok("python", "capitals.py", flags=["--store", "cache"])
    assert follow(DOCS / f"guides/{guide}.md") >= 3


def test_the_guide_to_the_python_api():
    page = DOCS / "guides/python.md"
    Path("sums.py").write_text(re.search(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[1])
    assert follow(page) == 2


def test_the_guide_to_own_models():
    for command, _ in list(steps(ROOT / "README.md"))[:2]:  # These write the task.
        typed(command, [])
    assert follow(DOCS / "guides/own-models.md") >= 3
