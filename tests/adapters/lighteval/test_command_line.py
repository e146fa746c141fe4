"""The real lighteval command under the real evalcache command."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support.checkpoints import change_one_weight
from tests.support.commands import ROOT, counts, evalcache, run_ok, tree

TASK = ["names", "--custom-tasks", "task.py", "--save-details"]


@pytest.fixture(autouse=True)
def demo_task():
    shutil.copytree(ROOT / "docs/demo/data", "data")
    shutil.copy(ROOT / "docs/demo/task.py", "task.py")


def accelerate(model, *flags, batch_size=2):
    shutil.rmtree("results", ignore_errors=True)
    arguments = f"model_name={model},batch_size={batch_size},cache_dir=stock-cache"
    report = run_ok("lighteval", "accelerate", arguments, *TASK, flags=flags)
    [details] = Path("results").rglob("details_*.parquet")
    [results] = Path("results").rglob("results_*.json")
    responses = pd.read_parquet(details)["model_response"].to_json()
    return counts(report), responses, json.loads(results.read_text())["results"]["all"]


def test_distilgpt2_from_the_hub_answers_alike_off_cold_and_warm():
    off = accelerate("distilbert/distilgpt2", "--off")
    assert not Path("store").exists()
    cold = accelerate("distilbert/distilgpt2")
    before = tree("store")
    warm = accelerate("distilbert/distilgpt2", "--replay")
    assert (cold[0], warm[0], warm[2]["em"]) == ((0, 8), (8, 0), 1)
    assert off[1:] == cold[1:] == warm[1:]
    assert tree("store") == before
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {
        *("data", "task.py", "results", "report.json", "store")
    }


def test_a_moved_distilgpt2_hits_until_one_weight_changes():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for part in (AutoModelForCausalLM, AutoTokenizer):
        part.from_pretrained("distilbert/distilgpt2").save_pretrained("first")
    assert accelerate("./first")[0] == (0, 8)

    moved = Path("first").rename("moved")
    source = Path("task.py").read_text()
    Path("task.py").write_text(source.replace("exact_match]", "exact_match, Metrics.f1_score]"))
    hits, _, scores = accelerate("./moved", batch_size=3)
    assert (hits, scores["f1"]) == ((8, 0), 1)

    change_one_weight(moved)
    refused = evalcache("run", "--replay", "lighteval", "accelerate", "model_name=./moved", *TASK)
    assert refused.returncode == 2
    assert "8 of 8 requests for ./moved are not in" in refused.stderr
    assert "Traceback" not in refused.stderr
    shutil.rmtree(moved)


def test_litellm_leaves_no_key_and_no_cache_of_its_own(api_server):
    model = f"model_name=openai/m,base_url={api_server.url},api_key=sk-secret,max_model_length=99"
    done = evalcache("run", "--", "lighteval", "endpoint", "litellm", model, *TASK)
    assert "8 requests: 0 hits, 8 misses, 8 stored" in done.stderr
    assert "sk-secret" not in done.stderr + done.stdout
    assert not [path for path, data in tree(".").items() if b"sk-secret" in data]
    assert not Path(".litellm_cache").exists()
