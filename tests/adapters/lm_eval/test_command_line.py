"""The real lm_eval command under the real evalcache command."""

import json
import shutil
import sys
from pathlib import Path

from tests.support.commands import counts, run_ok

TASK = """
task: capitals
dataset_path: json
dataset_kwargs: {data_files: {test: capitals.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "The capital of {{country}} is"
doc_to_target: " {{city}}"
"""
CAPITALS = {"France": "Paris", "Peru": "Lima", "Kenya": "Nairobi"}
MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
# lm_eval takes ten seconds to start, so one process runs its command for each model.
BOTH = """
import sys
import lm_eval.evaluator
lm_eval.evaluator.add_env_info = lambda results: None  # It takes seconds.
from lm_eval.__main__ import cli_evaluate
for model in sys.argv[1:3]:
    sys.argv[1:] = [*sys.argv[3:], "--model_args", f"pretrained={model}"]
    cli_evaluate()
    sys.argv[1:] = ["", "", *sys.argv[1:-2]]
"""
OPTIONS = ["--tasks", "capitals.yaml", "--device", "cpu", "--output_path", "out"]


def scores():
    files = sorted(Path("out").rglob("results_*.json"))
    results = [json.loads(file.read_text())["results"]["capitals"] for file in files]
    shutil.rmtree("out")
    return [result["perplexity,none"] for result in results]


def test_two_models_share_a_store_and_each_gets_its_own_score():
    Path("capitals.yaml").write_text(TASK)
    rows = (json.dumps({"country": country, "city": city}) for country, city in CAPITALS.items())
    Path("capitals.jsonl").write_text("\n".join(rows))

    run_ok(sys.executable, "-c", BOTH, *MODELS, *OPTIONS, flags=["--off"])
    off = scores()
    assert off[0] != off[1]

    cold = run_ok(sys.executable, "-c", BOTH, *MODELS, *OPTIONS, "--use_cache", "own")
    assert (counts(cold), scores()) == ((0, 6), off)
    assert not list(Path().glob("own*"))

    warm = run_ok("lm_eval", "--model_args", f"pretrained={MODELS[1]}", *OPTIONS)
    assert (counts(warm), scores()) == ((3, 0), off[1:])
