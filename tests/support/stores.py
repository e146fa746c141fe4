"""Small stores, made through the public API."""

from pathlib import Path

from evalcache import Model, Request, Store

MODEL = Model("m")


def requests(numbers, task="t"):
    return [Request(f"question {number}", task=task) for number in numbers]


def answer(asked):
    return [f"answer to {request.query}" for request in asked]


def fill(path, numbers, task="t"):
    Store(path).put(MODEL, requests(numbers, task), answer(requests(numbers, task)))


def recomputed(path, numbers):
    """Ask for these, check every answer, and return how many had to be computed."""
    computed = []

    def compute(asked):
        computed.extend(asked)
        return answer(asked)

    asked = requests(numbers)
    assert Store(path).get_or_compute(MODEL, asked, compute) == answer(asked)
    return len(computed)


def segments(path):
    return sorted(Path(path).glob("format-1/responses/*/*/*.parquet"))
