"""Run as a script: runs the tests of each lighteval checkout named, and writes its outcomes.json.

Each checkout gets a fork of this process, so that the slow libraries are imported only once.
"""

import importlib
import json
import multiprocessing
import sys
from pathlib import Path

import pytest

SLOW_LIBRARIES = [
    "accelerate", "datasets", "inspect_ai", "litellm", "nltk", "peft", "sklearn.metrics",
    "transformers.models.auto.processing_auto",
]  # fmt: skip


class Outcomes:
    """A pytest plugin that lists the outcomes of each test and its subtests, with any error."""

    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcomes = self.by_test.setdefault(report.nodeid, [])
            outcomes.append([report.outcome, report.longreprtext])


def run_tests(checkout):
    sys.path.insert(0, str(checkout / "src"))
    assert Path(importlib.import_module("lighteval").__file__).is_relative_to(checkout)
    outcomes = Outcomes()
    arguments = [f"--rootdir={checkout}", "--tb=short", "-p", "no:cacheprovider"]
    status = pytest.main([*arguments, str(checkout / "tests")], plugins=[outcomes])
    assert status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    (checkout / "outcomes.json").write_text(json.dumps(outcomes.by_test))


if __name__ == "__main__":
    for library in SLOW_LIBRARIES:
        importlib.import_module(library)
    for folder in sys.argv[1:]:
        child = multiprocessing.get_context("fork").Process(target=run_tests, args=[Path(folder)])
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(f"The tests of {folder} could not be run")
