"""The store's commands on a million rows, and what `run` adds to a Python's start."""

import sys
from pathlib import Path

from tests.benchmarks.measuring import measure_process
from tests.benchmarks.store import million_rows
from tests.support.commands import EVALCACHE

STARTS = """
import os, subprocess, sys, time
plain = {k: v for k, v in os.environ.items() if k not in ("EVALCACHE_RUN", "PYTHONPATH")}
def start(environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=environment)
    return time.perf_counter() - began
print(min(start(None) for _ in range(30)) - min(start(plain) for _ in range(30)))
"""
IMPORTS = """
import openai, time
start = time.perf_counter()
import evalcache.hooks.with_httpx
print(time.perf_counter() - start)
"""


def run():
    added = float(measure_process(EVALCACHE, "run", "--", sys.executable, "-c", STARTS)[2])
    yield "Start of a Python that uses no harness", f"{added * 1000:+.1f} ms", "20 ms", added < 0.02
    seconds = min(measure_process(EVALCACHE, "--help")[0] for _ in range(5))
    yield "`--help`", f"{seconds:.2f} s", "0.3 s", seconds < 0.3
    seconds, megabytes, _ = min(measure_process(EVALCACHE, "run", "sleep", 2) for _ in range(5))
    yield "What `run` adds to `sleep 2`", f"{seconds - 2:.2f} s, {megabytes:.0f} MB"
    seconds = min(float(measure_process(sys.executable, "-c", IMPORTS)[2]) for _ in range(5))
    yield "Imports at a script's first model call", f"{seconds:.2f} s"

    store = ["--store", million_rows()]
    seconds = measure_process(EVALCACHE, "ls", *store)[0]
    yield "`ls`, a million rows", f"{seconds:.2f} s", "2 s", seconds < 2
    for words in ("verify", "export all.parquet", "export all.jsonl"):
        seconds, megabytes, _ = measure_process(EVALCACHE, *words.split(), *store)
        yield f"`{words}`, a million rows", f"{seconds:.1f} s, {megabytes:.0f} MB"
        Path(words.split()[-1]).unlink(missing_ok=True)
