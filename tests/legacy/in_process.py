"""Runs `audit`, `repair` and `migrate` without the slow start of a new lighteval process."""

import json

import pytest

from evalcache.cli import process
from evalcache.hooks import start
from tests.support.harness import make_pipeline
from tests.support.stores import command


class Commands:
    """Replaces the lighteval command after `--` with a Pipeline that is built in this process."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def __call__(self, model, *tasks, **selection):
        """Set the Pipeline's model and tasks, and return the words to append to a command."""

        def run(words, stdout):
            start.install()
            with pytest.raises(SystemExit) as ended:
                make_pipeline(model.model_copy(deep=True), *tasks, **selection)
            return ended.value.code

        self._monkeypatch.setattr(process, "run_command", run)
        return ["--", "lighteval"]


def run_json(name, *arguments):
    """Run an evalcache command with --json, and return its exit status and its JSON."""
    status, output = command(name, "--json", *arguments)
    return status, json.loads(output[output.index('{\n  "') :])


def kinds(result):
    return sorted(finding["kind"] for finding in result["findings"])
