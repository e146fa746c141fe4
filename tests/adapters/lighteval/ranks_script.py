"""Run under torchrun. Each rank writes what it got in each scenario to rank-N.json."""

import json
import os
import sys
from pathlib import Path

from lighteval.metrics.metrics import Metrics

import evalcache
from tests.support.harness import local_model, make_pipeline, task

RANK = os.environ.get("RANK", "0")
QUESTIONS = [f"question {'x' * n}" for n in range(7)]


def responses(checkpoint, questions, **options):
    rows = task({"test": questions}, metrics=[Metrics.exact_match, Metrics.loglikelihood_acc])
    with evalcache.session(**options):
        try:
            outputs = make_pipeline(local_model(checkpoint, batch_size=1), rows)._run_model()
        except evalcache.EvalcacheError as error:
            return type(error).__name__
    return {
        method.name: [reply.text or round(reply.logprobs[0], 3) for reply in replies]
        for method, replies in outputs.items()
    }


if __name__ == "__main__":
    checkpoint = sys.argv[1]
    scenarios = {
        "cold": responses(checkpoint, QUESTIONS, store="cold", checkpoint_every=3),
        "warm": responses(checkpoint, QUESTIONS, store="cold", replay=True),
        # One rank filled half of it, and only rank 0 can see it.
        "half warm": responses(checkpoint, QUESTIONS, store="half" if RANK == "0" else "unseen"),
        "one miss": responses(checkpoint, QUESTIONS, store="nearly"),
        "error on rank 0": responses(checkpoint, ["new"], store="cold", replay=True),
        "different data": responses(checkpoint, [f"rank {RANK}"], store="cold"),
    }
    Path(f"rank-{RANK}.json").write_text(json.dumps(scenarios))
