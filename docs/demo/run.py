"""Runs the real lighteval command on a two-split task: stock, then under evalcache, twice."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
MODEL = "model_name=distilbert/distilgpt2,batch_size=2,cache_dir=stock-cache"
LIGHTEVAL = ["lighteval", "accelerate", MODEL, "names", "--custom-tasks", "task.py"]
PREFIX = ["evalcache", "run", "--store", "store", "--report", "report.json", "--"]


def run(title, command, folder):
    print(f"\n{title}\n$ {shlex.join(command)}", flush=True)
    shutil.rmtree(folder / "results", ignore_errors=True)
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(HERE / "offline"),
        "HF_DATASETS_CACHE": str(folder / "datasets"),
        "TYPER_STANDARD_TRACEBACK": "1",
    }
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def cached_run(title, folder):
    done = run(title, PREFIX + LIGHTEVAL, folder)
    if done.returncode:
        sys.exit(done.stderr)
    [results] = (folder / "results").rglob("results_*.json")
    score = json.loads(results.read_text())["results"]["all"]["em"]
    print(*(line for line in done.stderr.splitlines() if line.startswith("evalcache:")), sep="\n")
    print(f"exact match: {score}")
    return score, json.loads((folder / "report.json").read_text())["misses"]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copy(HERE / "task.py", folder)
        shutil.copytree(HERE / "data", folder / "data")

        stock = run("1. Stock lighteval", LIGHTEVAL, folder)
        error = stock.stderr[stock.stderr.rfind("TypeError") :].strip()
        if not (stock.returncode and error.startswith("TypeError")):
            sys.exit(f"{stock.stderr}\nStock lighteval did not fail in the way this demo shows.")
        print(f"{error}\nexit status {stock.returncode}, after all inference, and no score")

        cold, _ = cached_run("2. The same command under evalcache", folder)
        warm, misses = cached_run("3. Again", folder)
        if warm != cold or misses:
            sys.exit("The rerun should have had the same score and no misses.")


if __name__ == "__main__":
    main()
