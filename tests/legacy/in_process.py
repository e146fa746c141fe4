import json

import pytest

from evalcache.cli import process
from evalcache.hooks import start
from tests.support.harness import make_pipeline
from tests.support.stores import command


class Commands:
    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def __call__(self, model, *tasks, **selection):
        """Returns the words to append to a command."""

        def run(words, stdout):
            start.install()
            with pytest.raises(SystemExit) as ended:
                make_pipeline(model.model_copy(deep=True), *tasks, **selection)
            return ended.value.code

        self._monkeypatch.setattr(process, "run_command", run)
        return ["--", "lighteval"]


def run_json(name, *arguments):
    """The exit status and JSON of a command."""
    status, output = command(name, "--json", *arguments)
    return status, json.loads(output[output.index('{\n  "') :])


def kinds(result):
    return sorted(finding["kind"] for finding in result["findings"])
