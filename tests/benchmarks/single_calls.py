"""One request in each call, inside a run: against diskcache, and early calls against late ones."""

import contextlib
import io
import time
from pathlib import Path

import diskcache

import evalcache
from evalcache import Model, Request, Store
from tests.benchmarks.measuring import in_new_process, prompts

CALLS, WINDOW = 5000, 500
MODEL = Model("m", config={"temperature": 0})


def cpu_marks(ask):
    """The CPU time at the start, and after each window of calls."""
    questions = [prompt[:200] for prompt in prompts(CALLS)]
    marks = [time.process_time()]
    for start in range(0, CALLS, WINDOW):
        for question in questions[start : start + WINDOW]:
            assert ask(question) == question[::-1]
        marks.append(time.process_time())
    return marks


def ours():
    def compute(asked):
        return [request.query[::-1] for request in asked]

    with contextlib.redirect_stderr(io.StringIO()), evalcache.session(store="singles"):
        store = Store()
        marks = cpu_marks(lambda q: store.get_or_compute(MODEL, [Request(q)], compute)[0])
    # The total takes in the end of the session, which builds the report.
    late, early = marks[-1] - marks[-2], marks[1] - marks[0]
    return (time.process_time() - marks[0]) / CALLS, late / early


def theirs():
    def ask(question):
        if (answer := cache.get(question)) is None:
            cache[question] = answer = question[::-1]
        return answer

    with diskcache.Cache("singles-diskcache") as cache:
        marks = cpu_marks(ask)
    return (marks[-1] - marks[0]) / CALLS


def run():
    for name, target in (("miss", 30), ("hit", 15)):
        (mine, growth), other = in_new_process(ours), in_new_process(theirs)
        result = f"{mine / other:.1f}x: {mine * 1e6:,.0f} µs, diskcache {other * 1e6:,.0f} µs"
        yield f"A single {name}, CPU", result, f"{target}x at most", mine / other <= target
        files = len(list(Path("singles").rglob("*.parquet")))
        result = f"{growth:.2f}x, {files} files"
        yield f"The last {WINDOW} of {CALLS:,} against the first", result, "2x at most", growth <= 2
