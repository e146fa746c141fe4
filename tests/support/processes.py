"""Real processes that start quickly, and the work that they do on a store."""

import multiprocessing
import os

import evalcache
from tests.support.stores import MODEL, requests

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["pandas", "pytest", "evalcache._api", __name__])


def start(function, *arguments):
    """Returns the process, and a pipe that `function` gets the other end of."""
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(dict(os.environ), function, theirs, *arguments))
    process.start()
    theirs.close()
    return process, ours


def _run(environment, function, *arguments):
    os.environ.update(environment)
    function(*arguments)


def race(store, ranges):
    """One writer for each range, each with answers of its own. Returns what each run got."""
    barrier = context.Barrier(len(ranges))
    writers = [start(_write, store, numbers, barrier) for numbers in ranges]
    results = [pipe.recv() for _, pipe in writers]
    for process, _ in writers:
        process.join()
    return results


def _write(pipe, store, numbers, barrier):
    first = [True]

    def compute(asked):
        if first and first.pop():
            barrier.wait(120)  # All have looked, and found nothing.
        return [f"{request.query} by {os.getpid()}" for request in asked]

    with evalcache.session(store=store, checkpoint_every=4) as session:
        answers = evalcache.Store().get_or_compute(MODEL, requests(numbers), compute)
    pipe.send((dict(zip(numbers, answers, strict=True)), session.report))


def check_race(store, ranges):
    results = race(store, ranges)
    numbers = sorted({number for each in ranges for number in each})
    stored = dict(zip(numbers, evalcache.Store(store).get(MODEL, requests(numbers)), strict=True))
    assert all(answer.startswith(f"question {number} by") for number, answer in stored.items())
    for answers, report in results:
        assert answers.items() <= stored.items()
        assert report["warnings"] == []
    assert sum(report["stored"] for _, report in results) == len(numbers)
    return stored
