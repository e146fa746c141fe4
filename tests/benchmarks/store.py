"""The store through the public API: against diskcache, and as it grows."""

import functools
import hashlib
import sys
from pathlib import Path

import diskcache

from evalcache import Model, Request, Store
from tests.benchmarks.measuring import (
    ROWS,
    best_of,
    measure_process,
    prompts,
    response_fields,
    token_rows,
    versus,
)

MODEL = Model("m")
MILLION, CHUNK = 1_000_000, 256
LOOK_UP = """
import time
from evalcache import Model, Request, Store
start = time.perf_counter()
asked = [Request(f"question {n}", task="t", split="test") for n in range(0, 10**6, 10**4)]
assert None not in Store("million").get(Model("m"), asked)
print(time.perf_counter() - start)
"""


def records(count):
    return list(map(Request, prompts(count))), list(map(response_fields, token_rows(count)))


def write_and_read(name, requests, responses):
    def write(attempt):
        return Store(f"{name}{attempt}").put(MODEL, requests, responses)

    def read(attempt):
        return Store(f"{name}{attempt}").get(MODEL, requests)

    times = best_of(3, write), best_of(3, read)
    assert read(0) == responses
    return times


def with_diskcache(requests, responses):
    def key(request):
        return hashlib.sha256(request.query.encode()).hexdigest()

    def write(attempt):
        with diskcache.Cache(f"diskcache{attempt}") as cache:
            for request, response in zip(requests, responses, strict=True):
                cache[key(request)] = response

    def read(attempt):
        with diskcache.Cache(f"diskcache{attempt}") as cache:
            return [cache[key(request)] for request in requests]

    return best_of(3, write), best_of(3, read)


@functools.cache
def million_rows():
    """One model and task, in the small segments that checkpoints leave: the worst case."""
    fields = list(map(response_fields, token_rows(CHUNK)))
    asked = (Request(f"question {n}", task="t", split="test") for n in range(MILLION))
    store = Store("million")
    # Replies are dropped as they are stored, or a million of them would fill the memory.
    while batch := [request for _, request in zip(range(200 * CHUNK), asked, strict=False)]:
        store.get_or_compute(MODEL, batch, lambda chunk: fields[: len(chunk)])
    return Path("million")


def run():
    requests, responses = records(ROWS)
    ours, theirs = write_and_read("store", requests, responses), with_diskcache(requests, responses)
    for name, mine, other, target in zip(["Write", "Read"], ours, theirs, [3, 1.3], strict=True):
        result = versus(mine, other, "diskcache")
        yield f"{name} {ROWS:,} rows", result, f"{target}x faster", other / mine >= target

    larger = write_and_read("larger", *records(10 * ROWS))
    ratios = [big / small for big, small in zip(larger, ours, strict=True)]
    result = "write {:.1f}x, read {:.1f}x".format(*ratios)
    yield "Ten times the rows", result, "12x the time", max(ratios) <= 12

    million_rows()
    runs = [measure_process(sys.executable, "-c", LOOK_UP) for _ in range(3)]
    seconds, megabytes = min(float(output) for *_, output in runs), max(run[1] for run in runs)
    result = f"{seconds:.2f} s, {megabytes:.0f} MB"
    yield "100 keys from a million rows", result, "0.5 s, 200 MB", seconds < 0.5 and megabytes < 200
