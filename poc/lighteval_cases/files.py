"""Jobs that stop, race or disagree, and disks that fail."""

import contextlib
import os
import random
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
from lighteval.models.model_output import ModelResponse

from poc.lighteval_cases.world import Oracle, docs_for, evaluate, new_config, publish, solve, sums

# How long a job waits for another that a lock may be holding back.
PATIENCE_SECONDS = 3


class Preempted(BaseException):
    pass


def interrupted_run(evidence):
    budget = [550]

    class Preemptible(Oracle):
        def respond(self, doc):
            budget[0] -= 1
            if budget[0] == -1:
                raise Preempted
            return super().respond(doc)

    publish(test=sums(1, 600))
    config = new_config()
    with contextlib.suppress(Preempted):
        evaluate(Preemptible(config))
    run = evaluate(Preemptible(config))
    evidence.append(f"resumed after 550 answers: {run}")
    return run.score == 1 and run.calls < 600


def interrupted_write(evidence):
    """A limit on file size stops the write partway, as a kill or a full disk would."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    disk_fills = []

    class Unlucky(Oracle):
        def answer(self, docs):
            if disk_fills and disk_fills.pop():
                resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            return super().answer(docs)

    publish(test=sums(1, 10))
    config = new_config()
    evaluate(Unlucky(config), max_samples=8)
    disk_fills.append(True)
    try:
        with contextlib.suppress(OSError):
            evaluate(Unlucky(config))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run = evaluate(Unlucky(config), max_samples=8)
    evidence.append(f"the 8 questions that were safely stored before: {run}")
    return run.score == 1 and run.calls == 0


def two_writers(evidence):
    """The second job runs while the first is about to write its parquet file."""
    publish(test=sums(1, 6))
    config = new_config()
    first, second = Oracle(config), Oracle(config)
    first_docs, second_docs = docs_for(first)[:3], docs_for(second)[3:]
    jobs, start_writing = [], pq.ParquetWriter.__init__

    def let_the_second_job_in(*args, **kwargs):
        if not jobs and threading.current_thread() is threading.main_thread():
            jobs.append(pool.submit(second.greedy_until, second_docs))
            wait(jobs, PATIENCE_SECONDS)
        start_writing(*args, **kwargs)

    with (
        ThreadPoolExecutor(1) as pool,
        mock.patch.object(pq.ParquetWriter, "__init__", let_the_second_job_in),
        contextlib.suppress(KeyError),  # How the cache fails when its rows are gone.
    ):
        first.greedy_until(first_docs)
    if jobs:
        jobs[0].result()
    else:  # Another process writes for both jobs, so neither can get in the other's way.
        second.greedy_until(second_docs)
    run = evaluate(Oracle(config))
    evidence.append(f"after each job has stored 3 answers: {run}")
    return run.score == 1 and run.calls == 0


def ranks_disagree(evidence):
    """Two threads stand for ranks on two nodes, of which one has run part of the task before."""
    rank, shares, barrier = threading.local(), {}, threading.Barrier(2, timeout=30)

    class DataParallel(Oracle):
        def answer(self, docs):
            responses = super().answer(docs)
            if not hasattr(rank, "number"):
                return responses
            shares[rank.number] = responses
            barrier.wait()
            # Like accelerate's gather: every other response comes from the other rank.
            theirs = shares[1 - rank.number]
            for place in range(1 - rank.number, min(len(responses), len(theirs)), 2):
                responses[place] = theirs[place]
            return responses

    def work(number, model, docs):
        rank.number = number
        return model.greedy_until(docs)

    publish(test=sums(1, 6))
    config = new_config()
    evaluate(DataParallel(config), max_samples=2)
    models = [DataParallel(config), DataParallel(config.model_copy(update={"cache_dir": "other"}))]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2), models, list(map(docs_for, models))))
    run = evaluate(DataParallel(config))
    evidence += [f"what rank 0 stored: {run}", *run.table(only_wrong=True)]
    return run.score == 1


def flipped_bit(evidence):
    # So long and random that it is most of whatever file holds it.
    essay = random.Random(0).randbytes(20_000).hex()

    class Wordy(Oracle):
        def respond(self, doc):
            return ModelResponse(text=[solve(doc.query), essay])

    publish(test=sums(1, 1))
    config = new_config()
    with _store_in_this_folder():
        evaluate(Wordy(config))
    file = max(Path("cache").rglob("*.parquet"), key=os.path.getsize)
    flipped = bytearray(file.read_bytes())
    flipped[len(flipped) // 3] ^= 1
    file.write_bytes(flipped)
    with _store_in_this_folder():
        run = evaluate(Wordy(config))
    unchanged = run.served[0][1].text[1] == essay
    evidence.append(
        f"served {'the right' if unchanged else 'ALTERED'} text, {run.calls} model calls"
    )
    return unchanged


def _store_in_this_folder():
    """Under `evalcache run`, give a block a store here, which is written when the block ends."""
    evalcache = sys.modules.get("evalcache.adapters.lighteval") and sys.modules["evalcache"]
    return evalcache.session(store="cache") if evalcache else contextlib.nullcontext()
