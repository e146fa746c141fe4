"""Stores that released versions wrote. If this fails, mend the code: never the store."""

import math
import shutil

import pytest
from lighteval.metrics.metrics import Metrics
from lighteval.models.dummy.dummy_model import DummyModelConfig

import evalcache
from evalcache import Model, Request, Store, sample_id
from tests.support.commands import ROOT, tree
from tests.support.harness import evaluate, task
from tests.support.stores import as_json

MODEL = Model("frozen", version="1", config={"temperature": 0.5, "url": "http://127.0.0.1/v1"})
ASKED = [
    Request("2 + 2 =", choices=[" 4", " 5"], task="sums", split="test", params={"stop": ("\n",)}),
    *[Request([{"role": "user", "content": "h\u00e9 \ud800"}], task="chat")] * 2,
]
ANSWERS = [
    {"logprobs": [-0.0, -math.inf, math.nan], "big": 2**70, 1: (b"\0", None)},
    "first draw",
    "second draw",
]


def lighteval_run(**options):
    splits = {"train": ["x"], "validation": ["a"], "test": ["a", "b"]}
    rows = task(splits, metrics=[Metrics.exact_match, Metrics.loglikelihood_acc])
    return evaluate(DummyModelConfig(), rows, shots=1, **options)


@pytest.fixture(params=sorted(ROOT.glob("tests/frozen/*")), ids=lambda path: path.name)
def frozen(request):
    shutil.copytree(request.param, "store")


def test_every_response_is_still_found(frozen):
    before = tree("store")
    with evalcache.session(replay=True):
        assert repr(Store().get_or_compute(MODEL, ASKED, None)) == repr(ANSWERS)
        assert lighteval_run().counts == (6, 0)
    assert tree("store") == before


def test_every_command_still_reads_it(frozen):
    assert as_json("verify")["rows"] == as_json("export", "all.jsonl")["rows"] == 9
    assert {model["name"]: model["rows"] for model in as_json("ls")["models"]} == {
        "frozen": 3,
        "dummy": 6,
    }
    assert as_json("explain")["reasons"] == {"new question": 9}


def test_sample_ids_stay_the_same():
    assert sample_id("test", "2 + 2 =", [" 4", " 5"]) == (
        "a79fe4fe32f432422ad4d5dc053010bd510abfdc31222cd6a81e1d8c3dd0af04"
    )
