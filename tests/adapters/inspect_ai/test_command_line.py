"""The real `inspect eval` and `lighteval eval` under the real evalcache command."""

import json
import shutil
from pathlib import Path

import pytest
from inspect_ai.log import list_eval_logs, read_eval_log

from tests.support.commands import evalcache, run_ok

TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def greetings():
    return Task([Sample("hello"), Sample("goodbye")])
"""
CARD = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: t.jsonl}\n---\n"
MODEL = "openai-api/local/m"
COMMANDS = {
    "inspect": ["inspect", "eval", "task.py", "--model", MODEL],
    "lighteval": ["lighteval", "eval", MODEL, "gsm8k"],
}


@pytest.fixture(autouse=True)
def tasks(monkeypatch, api_server, scratch):
    Path("task.py").write_text(TASK)
    # A folder of this name stands in for the Hub's data set.
    Path("openai/gsm8k").mkdir(parents=True)
    Path("openai/gsm8k/README.md").write_text(CARD)
    rows = (json.dumps({"question": f"1 + {n}?", "answer": f"#### {1 + n}"}) for n in range(2))
    Path("openai/gsm8k/t.jsonl").write_text("\n".join(rows))
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(scratch / "inspect-cache"))
    monkeypatch.setenv("LOCAL_API_KEY", "dummy")
    monkeypatch.setenv("LOCAL_BASE_URL", api_server.url)


@pytest.mark.parametrize("command", COMMANDS)
def test_five_epochs_give_five_answers_and_eight_cost_three_more(command, api_server):
    def answers(epochs):
        shutil.rmtree("logs", ignore_errors=True)
        run_ok(*COMMANDS[command], "--epochs", epochs, "--log-dir", "logs", "--display", "none")
        [log] = list_eval_logs("logs")
        return {(s.id, s.epoch): s.output.completion for s in read_eval_log(log).samples}

    api_server.number_answers()
    five = answers(5)
    assert len(set(five.values())) == len(api_server.take_prompts()) == 10
    eight = answers(8)
    assert eight.items() > five.items()
    assert len(set(eight.values())) == 16
    assert len(api_server.take_prompts()) == 6


def test_a_replay_miss_ends_the_command_with_a_sentence(api_server):
    done = evalcache("run", "--replay", "--", *COMMANDS["inspect"], "--display", "none")
    assert (done.returncode, api_server.requests) == (2, [])
    assert "run without --replay" in done.stderr
    assert "Traceback" not in done.stderr
