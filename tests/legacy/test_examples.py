"""Caches from another machine's stock lighteval, each with the truth about its rows."""

import json
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from lighteval.models.dummy.dummy_model import DummyModelConfig
from lighteval.models.transformers.transformers_model import TransformersModelConfig

from tests.legacy.in_process import kinds, run_json
from tests.support.commands import ROOT, counts, evalcache, execute, run_ok, shared
from tests.support.harness import evaluate

FOUND_AND_RESCUED = {
    "clean_generative": ([], 8),
    "no_input_field": (["unprovable_rows"], 0),
    "poisoned_duplicates": (["duplicate_ids", "wrong_answers"], 8),
    "rebound_silent": (["wrong_answers"], 4),
    "truncated_file": (["unreadable"], 0),
}


@pytest.mark.parametrize("case", FOUND_AND_RESCUED)
def test_each_ends_as_its_truth_says(case, usual_command):
    shutil.copytree(
        shared(f"legacy-caches/{case}"), ".", dirs_exist_ok=True, copy_function=shutil.copyfile
    )
    for folder in [Path(), *filter(Path.is_dir, Path().rglob("*"))]:
        folder.chmod(0o755)
    truth = json.loads(Path("truth.json").read_text())
    fields = {name: value for name, value in truth["model_config"].items() if value is not None}
    fields.pop("generation_parameters")
    config = (DummyModelConfig if case == "no_input_field" else TransformersModelConfig)(**fields)
    [rows] = runpy.run_path("task.py")["TASKS_TABLE"]
    words, (found, rescued) = usual_command(config, rows), FOUND_AND_RESCUED[case]

    status, audit = run_json("audit", "cache", *words)
    assert (status, kinds(audit)) == (bool(found), found)
    assert run_json("migrate", "cache", *words)[1]["imported"] == rescued
    outcome = evaluate(config, rows)
    assert outcome.report["hits"] == rescued
    assert truth["uncached_score"].items() <= outcome.scores.items()
    for row in truth["rows"][:rescued]:
        assert (row["query"], row["text"]) in outcome.answers


def test_from_the_type_error_to_a_working_cache_with_the_real_commands():
    shutil.copytree(ROOT / "docs/demo/data", "data")
    shutil.copy(ROOT / "docs/demo/task.py", "task.py")
    model = "model_name=distilbert/distilgpt2,batch_size=2,cache_dir=cache"
    usual = shlex.split(f"lighteval accelerate {model} names --custom-tasks task.py")
    assert "TypeError" in execute(*usual).stderr

    no_harness = (
        "import sys; sys.modules['lighteval'] = None; from evalcache.cli.app import main; main()"
    )
    alone = execute(sys.executable, "-c", no_harness, "audit", "cache")
    assert (alone.returncode, "duplicate_ids: 4 ids" in alone.stdout) == (1, True)

    migrated = evalcache("migrate", "cache", "--json", "--", *usual)
    assert (migrated.returncode, json.loads(migrated.stdout)["imported"]) == (0, 8)
    assert not Path("results").exists()
    assert counts(run_ok(*usual)) == (8, 0)
    [results] = Path("results").rglob("results_*.json")
    assert json.loads(results.read_text())["results"]["all"]["em"] == 1

    for command, message in (("true", "built no lighteval Pipeline"), ("false", "status 1")):
        refused = evalcache("audit", "cache", "--", command)
        assert (refused.returncode, message in refused.stderr) == (2, True)
