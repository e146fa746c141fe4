"""The real commands of older harnesses, which `make test-all` puts in .versions."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.commands import ROOT, counts, environment, evalcache, run_ok

INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes

@task
def greetings():
    return Task([Sample("hello", target="x"), Sample("bye", target="x")], scorer=includes())
"""
LM_EVAL_TASK = """
task: words
dataset_path: json
dataset_kwargs: {data_files: {test: words.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: word
doc_to_target: word
generation_kwargs: {until: ["</s>"], max_gen_toks: 4}
metric_list: [{metric: exact_match}]
"""


def release(name):
    if not (folder := ROOT / ".versions" / name).is_dir():
        pytest.skip(f"{name} is installed by: make test-all")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{environment()['PYTHONPATH']}"}


@pytest.fixture
def inspect_eval(api_server, monkeypatch):
    monkeypatch.setenv("LOCAL_BASE_URL", api_server.url)
    monkeypatch.setenv("LOCAL_API_KEY", "dummy")
    Path("task.py").write_text(INSPECT_TASK)
    return ["inspect", "eval", "task.py", "--model", "openai-api/local/m", "--display", "none"]


def test_the_oldest_inspect_runs_cold_then_warm(inspect_eval, api_server):
    reports = [run_ok(*inspect_eval, env=release("inspect-ai-0.3.241")) for _ in range(2)]
    assert (list(map(counts, reports)), len(api_server.requests)) == ([(0, 2), (2, 0)], 2)


def test_an_upgrade_of_inspect_hits_only_on_the_user_s_word(inspect_eval, api_server):
    old = run_ok(*inspect_eval, env=release("inspect-ai-0.3.297"))
    refused = evalcache("run", "--replay", "--", *inspect_eval)
    assert (refused.returncode, "add: --reuse-across harness" in refused.stderr) == (2, True)
    new = run_ok(*inspect_eval, flags=["--reuse-across", "harness"])
    assert (counts(new), new["receipt"], len(api_server.requests)) == ((2, 0), old["receipt"], 2)


@pytest.mark.parametrize("backend", ["hf", "local-chat-completions"])
def test_the_oldest_lm_eval_runs_cold_then_warm(backend, api_server):
    variables = release("lm-eval-0.4.8")
    Path("words.jsonl").write_text("\n".join(json.dumps({"word": w}) for w in ("one", "two")))
    Path("tasks").mkdir()
    Path("tasks/words.yaml").write_text(LM_EVAL_TASK)
    command = ["lm_eval", "--model", backend, "--include_path", "tasks", "--tasks", "words"]
    command.append("--model_args")
    if backend == "hf":
        command += ["pretrained=distilbert/distilgpt2", "--device", "cpu"]
    else:
        command += [f"model=m,base_url={api_server.url}/chat/completions", "--apply_chat_template"]
    reports = [run_ok(*command, flags=flags, env=variables) for flags in ([], ["--replay"])]
    assert list(map(counts, reports)) == [(0, 2), (2, 0)]


def test_a_missing_private_name_stops_a_warm_run_in_one_sentence(inspect_eval):
    run_ok(*inspect_eval)
    script = (
        "import inspect_ai, inspect_ai.util._concurrency as it; del it._request_was_cache_hit\n"
        "inspect_ai.eval('task.py', model='openai-api/local/m', display='none')"
    )
    done = evalcache("run", "--", sys.executable, "-c", script)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "it has no inspect_ai.util._concurrency._request_was_cache_hit" in done.stderr
