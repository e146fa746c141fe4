"""One process, several, or a Ray cluster: the findings are the same."""

import json
from pathlib import Path

import pytest

from tests.support import ray_cluster
from tests.support.commands import evalcache
from tests.support.corpora import sentences, write_rows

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


def test_a_ray_cluster_finds_the_same(gate):
    with ray_cluster.serving() as address:
        assert address.startswith("127.0.0.1:")
        on_ray = gate("--ray", address)
    assert (on_ray.returncode, on_ray.stdout) == (1, gate("--jobs", 1).stdout), on_ray.stderr
