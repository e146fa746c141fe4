"""Members of an enum may stand for names. They are keyed as such, and shown by their values."""

import enum
import json

import pandas as pd
import pytest

import evalcache
from evalcache import Model, Request, Store
from tests.support.commands import counts
from tests.support.stores import as_json, command

NAMES = {"model": "small", "task": "sums", "split": "test", "method": "chat"}
Name = enum.Enum("Name", NAMES, type=str)


def evaluate(query="q", **options):
    request = Request(query, task=Name.task, split=Name.split, method=Name.method)
    with evalcache.session(**options) as session:
        assert Store().get_or_compute(Model(Name.model), [request], lambda _: ["a"]) == ["a"]
    return session.report


def test_a_run_is_counted_explained_and_packed():
    cold = evaluate(tag="paper")
    [model] = cold["models"]
    assert (model["name"], [task["name"] for task in model["tasks"]]) == ("small", ["sums"])
    assert (cold["stored"], counts(evaluate())) == (1, (1, 0))
    assert command("explain", evaluate("q.")["run"])[0] == 0
    shown = command("diff", "paper", evaluate("q!")["run"])[1]
    assert ("sums" in shown, "Name" in shown) == (True, False)
    assert command("pack", "paper", "run.zip")[0] == 0
    replayed = evaluate(store="own", sources=["run.zip"], replay=True)
    assert replayed["receipt"] == cold["receipt"]


@pytest.mark.parametrize("read", [pd.read_parquet, pd.read_csv])
def test_an_export_has_their_values(read):
    evaluate()
    file = read.__name__.replace("_", ".")
    assert command("export", file, "--model", "small", "--task", "sums")[0] == 0
    assert read(file)[list(NAMES)].to_dict("records") == [NAMES]


def test_listings_have_their_values():
    evaluate()
    key = Store().to_dataframe().key[0]
    for shown in (command("ls")[1], json.dumps(as_json("ls"))):
        assert all(name in shown for name in ("small", "sums", "test"))
        assert "Name" not in shown
    assert command("show", key)[0] == command("verify")[0] == 0
