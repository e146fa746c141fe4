"""The store through the public API: against diskcache, and as it grows."""

import functools
import hashlib
import sys
import time
from pathlib import Path

import diskcache

from evalcache import Model, Request, Store
from tests.benchmarks.measuring import (
    ROWS,
    in_new_process,
    measure_process,
    prompts,
    response_fields,
    timed,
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


def with_evalcache(rows, writes):
    (requests, responses), store, read = records(rows), Store(f"store-{rows}"), []
    if writes:
        return timed(lambda: store.put(MODEL, requests, responses), time.perf_counter)
    seconds = timed(lambda: read.extend(store.get(MODEL, requests)), time.perf_counter)
    assert read == responses
    return seconds


def with_diskcache(rows, writes):
    requests, responses = records(rows)

    def work():
        keys = (hashlib.sha256(request.query.encode()).hexdigest() for request in requests)
        with diskcache.Cache("diskcache") as cache:
            if writes:
                return list(map(cache.set, keys, responses))
            return [cache[key] for key in keys]

    return timed(work, time.perf_counter)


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


def after_a_rest(function, *arguments):
    """A virtual machine may give free memory back to its host, after which it is dearer to touch.

    Without the rest, a process would gain from what the one before it has just freed.
    """
    time.sleep(15)
    return in_new_process(function, *arguments)


def run():
    for name, writes in (("Write", True), ("Read", False)):
        mine, other = (after_a_rest(way, ROWS, writes) for way in (with_evalcache, with_diskcache))
        result = versus(mine, other, "diskcache")
        yield f"{name} {ROWS:,} rows", result
        growth = after_a_rest(with_evalcache, 10 * ROWS, writes) / mine
        yield f"{name} ten times the rows", f"{growth:.1f}x the time", "12x", growth <= 12

    million_rows()
    _, megabytes, output = measure_process(sys.executable, "-c", LOOK_UP)
    seconds = float(output)
    result = f"{seconds:.2f} s, {megabytes:.0f} MB"
    yield "100 keys from a million rows", result, "0.5 s, 200 MB", seconds < 0.5 and megabytes < 200
