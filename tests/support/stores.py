"""Small stores, made through the public API."""

import contextlib
import io
import json
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import pytest

from evalcache import Model, Request, Store, session
from evalcache.cli.app import main
from evalcache.config import location
from evalcache.hooks.run import Run
from evalcache.owner.owner import Owner
from evalcache.store.segment import Segment

MODEL = Model("m")
_owners = []


def requests(numbers, task="t"):
    return [Request(f"question {number}", task=task) for number in numbers]


def answer(asked):
    return [f"answer to {request.query}" for request in asked]


def fill(path, numbers, task="t"):
    Store(path).put(MODEL, requests(numbers, task), answer(requests(numbers, task)))


def recomputed(path, numbers):
    """Ask for these, check every answer, and return how many had to be computed."""
    computed = []

    def compute(asked):
        computed.extend(asked)
        return answer(asked)

    asked = requests(numbers)
    assert Store(path).get_or_compute(MODEL, asked, compute) == answer(asked)
    return len(computed)


def another_job(store="store", **options):
    """A run with an owner of its own, and so with its own view of the store."""
    _owners.append(owner := Owner())
    return owner.open(Run(location(store), **options))


def segments(path):
    return sorted(Path(path).glob("format-1/responses/*/*/*.parquet"))


def command(*arguments):
    """Run a store command in this process. Returns its exit status and what it printed."""
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["evalcache", *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return ended.value.code or 0, output.getvalue()


def as_json(*arguments, status=0):
    code, output = command(*arguments, "--json")
    assert code == status, output
    return json.loads(output)


@contextlib.contextmanager
def replay_of(tag, **options):
    """Pack a run, and replay it in the block with an empty store. Its receipt must match."""
    status, output = command("pack", tag, f"{tag}.zip")
    assert status == 0, output
    with session(store="empty", sources=f"{tag}.zip", replay=True, **options) as replay:
        yield replay
    assert [pack["matches"] for pack in replay.report["packs"]] == [True]


def all_stored_bytes(folder="."):
    """Every file below a folder, with segments and packs unpacked."""

    def unpacked(name, data):
        if name.endswith(".zip"):
            archive = zipfile.ZipFile(io.BytesIO(data))
            return b"".join(unpacked(each, archive.read(each)) for each in archive.namelist())
        if not name.endswith(".parquet"):
            return data
        cells = (cell for column in pq.read_table(io.BytesIO(data)) for cell in column.to_pylist())
        about = Segment(io.BytesIO(data)).footer.about
        return about + b"".join(cell for cell in cells if isinstance(cell, bytes))

    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return b"".join(unpacked(path.name, path.read_bytes()) for path in files)
