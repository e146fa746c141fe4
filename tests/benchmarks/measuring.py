"""MMLU-sized records, and timers."""

import contextlib
import gc
import io
import json
import random
import string
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil

import evalcache
from evalcache.hooks import start as hooks
from tests.support.commands import EVALCACHE, execute

ROWS = 14_000
UNDER_RUN = (EVALCACHE, "run", "--")
_rng = random.Random(0)
_WORDS = [
    "".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(2, 9))) for _ in range(30_000)
]


def prompts(count, seed=0):
    """About 1.5 KB each, with no repeats for a compressor to find."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(_WORDS, k=230)) for _ in range(count)]


def token_rows(count):
    return np.random.default_rng(0).integers(0, 50_000, (count, 350))


def response_fields(tokens):
    return {"input_tokens": tokens.tolist(), "text": [" A"], "output_tokens": [[317]]}


def cpu_time():
    """That of this process, and of its run's owner if that is another."""
    owner = (run := _started_in()) and psutil.Process(run["opened_by"]).cpu_times()
    return time.process_time() + (owner.user + owner.system if owner else 0)


def _started_in():
    return hooks.inherited_settings and json.loads(hooks.inherited_settings)


def timed(work, clock=cpu_time):
    gc.collect()
    bytearray(1 << 16)  # malloc tidies up earlier frees at its next large request.
    with contextlib.redirect_stderr(io.StringIO()):
        start = clock()
        result = work()
        elapsed = clock() - start
    del result  # Freeing it is not part of the work.
    return elapsed


def best_of(times, work, clock=time.perf_counter):
    """`work` takes the number of the attempt."""
    return min(timed(lambda attempt=attempt: work(attempt), clock) for attempt in range(times))


def in_new_process(function, *arguments, prefix=()):
    """What a function returns as the first thing that a Python does, as a user's would."""
    script = (
        f"import json, sys; from {function.__module__} import {function.__name__} as function\n"
        "result = function(*json.loads(sys.argv[1]))\n"
        "with open('result.json', 'w') as file: json.dump(result, file)"
    )
    done = execute(*prefix, sys.executable, "-c", script, json.dumps(arguments))
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(Path("result.json").read_text())


def timed_in_session(prepare, store, clock=cpu_time):
    """The time of the work that `prepare` returns, and of the session's start and end."""
    with contextlib.ExitStack() as stack:
        seconds = 0
        if store:
            import_module("evalcache._api")  # `commands` measures the imports.
            begin = evalcache.session(store=store)
            seconds += timed(lambda: stack.enter_context(begin), clock)
        return seconds + timed(prepare(), clock) + timed(stack.close, clock)


def measure_process(*command):
    """Wall seconds, peak megabytes and stdout of a command."""
    # A fresh parent, because a child's peak starts at that of the process that forks it.
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter()\n"
        "subprocess.run(sys.argv[1:], check=True)\n"
        "print(time.perf_counter() - start, resource.getrusage(-1).ru_maxrss / 1024)"
    )
    done = execute(sys.executable, "-c", script, *command, env={"PYTHONPATH": ""}, check=True)
    output, _, last = done.stdout.strip().rpartition("\n")
    return (*map(float, last.split()), output)


def versus(ours, theirs, name):
    return f"{theirs / ours:.1f}x: {ours:.3f} s, {name} {theirs:.3f} s"
