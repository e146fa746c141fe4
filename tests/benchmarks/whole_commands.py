"""A warm `lighteval` and `lm_eval` command by the clock, and evalcache's share of that."""

import json
import shutil
import sys
import time
from pathlib import Path

from tests.benchmarks.measuring import prompts
from tests.support.commands import BIN, EVALCACHE, ROOT, execute

MODEL, QUESTIONS = "distilbert/distilgpt2", 1000
COMMANDS = {
    "lighteval": f"accelerate model_name={MODEL},batch_size=32,cache_dir=whole-stock names "
    "--custom-tasks task.py",
    "lm_eval": f"--model_args pretrained={MODEL} --device cpu --batch_size 32 --tasks names.yaml "
    "--use_cache whole-lm-eval",
}
LM_EVAL_TASK = {
    "task": "names",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "data/test.jsonl"}},
    "test_split": "test",
    "doc_to_text": "start",
    "doc_to_target": "end",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1},
}
# Runs a harness, and gives each moment to whichever package is innermost on the stack.
SAMPLER = """
import runpy, signal, sys, time
THEIRS = {"lighteval", "lm_eval", "datasets", "torch", "transformers", "__main__"}
THEIRS |= {"httpx", "httpx2", "requests"}  # Calls to the Hub pass through our stubs.
theirs, last = 0, time.perf_counter()
def sample(number, frame):
    global theirs, last
    while frame and (package := str(frame.f_globals.get("__name__")).split(".")[0]) != "evalcache":
        if package in THEIRS:
            theirs += time.perf_counter() - last
            break
        frame = frame.f_back
    last = time.perf_counter()
signal.signal(signal.SIGALRM, sample)
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
    with open("sampled", "w") as file:
        print(theirs, time.time(), file=file)
"""


def wall_time(command, prefix=()):
    """In all, in the harness, and after the harness's last line."""
    start = time.time()
    done = execute(*prefix, sys.executable, "-c", SAMPLER, *command)
    assert done.returncode == 0, done.stderr[-3000:]
    theirs, ended = map(float, Path("sampled").read_text().split())
    return time.time() - start, theirs, time.time() - ended


def run():
    Path("data").mkdir()
    rows = ({"start": prompt[:100], "end": "a"} for prompt in prompts(QUESTIONS))
    Path("data/test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = (ROOT / "docs/demo/task.py").read_text()
    Path("task.py").write_text(source.replace('"validation", ', ""))  # Stock would crash.
    Path("names.yaml").write_text(json.dumps(LM_EVAL_TASK))
    prefix = [EVALCACHE, "run", "--store", "whole", "--report", "whole.json", "--"]
    for name, arguments in COMMANDS.items():
        command = [BIN / name, *arguments.split()]
        stock, _, shutdown = [wall_time(command) for _ in ("cold", "warm")][1]
        total, theirs, _ = [wall_time(command, prefix) for _ in ("cold", "warm")][1]
        assert json.loads(Path("whole.json").read_text())["hits"] == QUESTIONS
        theirs += shutdown
        split = f"{theirs:.1f} s the harness's, {total - theirs:.1f} s ours"
        yield f"A whole warm `{name}`", f"{total:.1f} s: {split}; stock {stock:.1f} s"
    shutil.rmtree("data")
