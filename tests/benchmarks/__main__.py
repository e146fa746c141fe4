"""`make bench`, or `make bench ONLY="pipeline store"`. Compare ratios within one run only."""

import importlib
import os
import runpy
import sys
import tempfile

from tests.support.commands import OFFLINE

GROUPS = [
    *("pipeline", "lm_eval_cache", "whole_commands", "clients", "remote", "store", "single_calls"),
    *("growth", "model", "batch_size", "commands", "page", "diff", "legacy", "leaks", "paraphrase"),
]

if __name__ == "__main__":
    runpy.run_path(str(OFFLINE / "sitecustomize.py"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(HF_DATASETS_CACHE=f"{scratch}/datasets", EVALCACHE_STORE=f"{scratch}/s")
        groups = [importlib.import_module(f"tests.benchmarks.{n}") for n in sys.argv[1:] or GROUPS]
        os.chdir(scratch)
        print("| Measure | Result | Target | Met |\n|---|---|---|---|")
        for group in groups:
            for measure, result, *goal in group.run():
                target, verdict = (goal[0], "yes" if goal[1] else "NO") if goal else ("", "")
                print(f"| {measure} | {result} | {target} | {verdict} |", flush=True)
