"""One process, several, or a Ray cluster: the findings are the same."""

import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from evalcache.leaks.matching import corpus
from tests.support import ray_cluster
from tests.support.commands import evalcache, execute, tree
from tests.support.corpora import leaks, sentences, write_rows
from tests.support.stores import command

pytestmark = pytest.mark.slow

ITEMS = sentences(40)


@pytest.fixture
def gate():
    rows = sentences(6000, seed=1, words=200)
    for number, item in enumerate(ITEMS[:30]):
        rows[number * 199] = [item, f"{rows[0]} {item}", item.partition(" ")[2]][number % 3]
    sides = ["--train", write_rows("train.jsonl", rows), "--eval", write_rows("eval.jsonl", ITEMS)]
    return lambda *options: evalcache(
        "leaks", *sides, "--json", *options, env=ray_cluster.VARIABLES
    )


def test_several_processes_find_what_one_does_and_pass_on_an_error(gate):
    alone = gate("--jobs", 1)
    assert json.loads(alone.stdout)["evals"][0]["kinds"] == dict.fromkeys(
        ["exact", "contained", "near"], 10
    )
    assert gate("--jobs", 3).stdout == alone.stdout
    with Path("train.jsonl").open("a") as file:
        file.write("{cut")
    failed = gate("--jobs", 3)
    assert (failed.returncode, failed.stdout) == (2, "")
    assert "Line 6,001 of train.jsonl" in failed.stderr


@pytest.fixture
def packed(gate):
    """The same rows in many compressed files."""
    lines = Path("train.jsonl").read_bytes().splitlines(keepends=True)
    Path("parts").mkdir()
    for n in range(6):
        Path(f"parts/{n}.jsonl.gz").write_bytes(
            gzip.compress(b"".join(lines[n * 1000 :][:1000]), 1)
        )


def without_reading(*options):
    """Run the command in a process that exits 9 if it reads a training file itself."""
    script = (
        "import os; from evalcache.cli.app import main\n"
        "from evalcache.leaks.inputs.training_texts import TrainingReader as Reader\n"
        "read, first = Reader.blocks, os.getpid()\n"
        "Reader.blocks = lambda *given: read(*given) if os.getpid() != first else os._exit(9)\n"
        "main()"
    )
    sides = ["leaks", "--train", "parts", "--eval", "eval.jsonl", "--json"]
    return execute(sys.executable, "-c", script, *sides, *options, env=ray_cluster.VARIABLES)


def test_each_worker_reads_and_writes_its_own_files(packed):
    assert without_reading("--jobs", 1).returncode == 9
    alone = leaks("parts", "eval.jsonl", "--jobs", 1, "--write-clean", "out")
    assert alone["clean"]["removed"] == 30
    written = tree("out")
    shutil.rmtree("out")
    assert json.loads(without_reading("--jobs", 2, "--write-clean", "out").stdout) == alone
    assert tree("out") == written
    Path("parts/3.jsonl.gz").write_bytes(Path("parts/3.jsonl.gz").read_bytes()[:-99])
    failed = without_reading("--jobs", 2)
    assert (failed.returncode, "parts/3.jsonl.gz" in failed.stderr) == (2, True)


def test_a_file_that_workers_do_not_see_is_read_for_them(packed, monkeypatch):
    expected = leaks("parts", "eval.jsonl", "--jobs", 1)
    list_files = corpus.list_files

    def list_then_touch(*given, **named):
        listing = list_files(*given, **named)
        os.utime("parts/2.jsonl.gz", (0, os.path.getmtime("parts/2.jsonl.gz") + 1))  # noqa: PTH204
        return listing

    monkeypatch.setattr(corpus, "list_files", list_then_touch)
    assert leaks("parts", "eval.jsonl", "--jobs", 2) == expected
    status, output = command(
        "leaks", "--train", "parts", "--eval", "eval.jsonl", "--write-clean", "out"
    )
    assert (status, "has changed" in output, Path("out").exists()) == (2, True, False)


def test_a_ray_cluster_finds_the_same_in_blocks_and_in_its_own_files(gate, packed):
    with ray_cluster.serving() as address:
        assert address.startswith("127.0.0.1:")
        on_ray, by_file = gate("--ray", address), without_reading("--ray", address)
    assert (on_ray.returncode, on_ray.stdout) == (1, gate("--jobs", 1).stdout), on_ray.stderr
    assert json.loads(by_file.stdout) == leaks("parts", "eval.jsonl", "--jobs", 1)
