"""The time and the peak memory of `evalcache diff`, on two runs of 200,000 short answers each."""

import json

import evalcache
from evalcache import Model, Request, Store
from tests.benchmarks.measuring import measure_process
from tests.support.commands import EVALCACHE

ANSWERS = 200_000
TARGET_MEGABYTES = 300


def record(tag, is_wrong):
    """Record a run of sums under a tag. `is_wrong` picks the numbers that it gets wrong."""
    numbers = {f"What is {number} plus seven?": number for number in range(ANSWERS)}

    def answer(requests):
        asked = (numbers[request.query] for request in requests)
        return [f"It is {number + (8 if is_wrong(number) else 7)}." for number in asked]

    with evalcache.session(tag=tag):
        requests = [Request(query, task="sums") for query in numbers]
        Store().get_or_compute(Model(tag), requests, answer)


def run():
    record("before", lambda number: False)
    record("after", lambda number: number % 10 == 0)
    for flags in ([], ["--all"], ["--json"]):
        seconds, megabytes, output = measure_process(EVALCACHE, "diff", "before", "after", *flags)
        if flags == ["--json"]:
            assert len(json.loads(output)["answers"]) == ANSWERS // 10
        else:
            assert output.startswith(f"{ANSWERS:,} requests paired: {ANSWERS // 10:,} answers")
        yield (
            f"`{' '.join(['diff', *flags])}`, two runs of {ANSWERS:,} answers, a tenth changed",
            f"{seconds:.1f} s, {megabytes:.0f} MB",
            f"{TARGET_MEGABYTES} MB",
            megabytes <= TARGET_MEGABYTES,
        )
