"""Run under torchrun. Rank 0 writes what it got in each scenario to ranks.json."""

import json
import os
import sys
from pathlib import Path

from lm_eval.models.huggingface import HFLM

import evalcache
from tests.support.lm_eval_runs import KINDS, simple_evaluate, task

# An odd number, so that lm-eval pads one rank, and with a twin on each rank.
QUESTIONS = [f"question {'x' * n * 30}" for n in (0, 0, 1, 2, 3, 4, 5)]


class DataParallel(HFLM):
    """lm-eval shards its requests only where it sees GPUs. This makes it do so on the CPU."""

    def __init__(self, pretrained):
        super().__init__(pretrained, device="cpu", batch_size="auto", max_batch_size=1)
        if hasattr(self, "accelerator"):
            self._rank = self.accelerator.process_index
            self._world_size = self.accelerator.num_processes

    def cache_key(self):
        return "data parallel"


def responses(checkpoint, questions, **options):
    with evalcache.session(**options):
        try:
            tasks = [task(questions, kind) for kind in KINDS]
            results = simple_evaluate(DataParallel(str(checkpoint)), *tasks)
        except evalcache.EvalcacheError as error:
            return type(error).__name__
    samples = results["samples"] if results else {}
    return {
        f"{name} {row['doc_id']}": repr(row["filtered_resps"])
        for name, rows in samples.items()
        for row in rows
    }


def sampled(checkpoint):
    settings = {"do_sample": True, "temperature": 2.0, "max_gen_toks": 12, "until": ["never"]}
    with evalcache.session(store="sampled"):
        rows = task(["same", "same"], repeats=3, generation_kwargs=settings)
        results = simple_evaluate(DataParallel(checkpoint), rows)
    return results and [a for row in results["samples"]["generate_until"] for a in row["resps"][0]]


def scenarios(checkpoint):
    is_leader = os.environ["RANK"] == "0"
    found = {
        "cold": responses(checkpoint, QUESTIONS, store="cold", checkpoint_every=3),
        "warm": responses(checkpoint, QUESTIONS, store="cold", replay=True),
        "half warm": responses(checkpoint, QUESTIONS, store="half" if is_leader else "unseen"),
        "one miss": responses(checkpoint, QUESTIONS, store="nearly"),
        "error": responses(checkpoint, ["new", "newer"], store="cold", replay=True),
        "sampled": sampled(checkpoint),
    }
    if is_leader:
        Path("ranks.json").write_text(json.dumps(found))


if __name__ == "__main__":
    # Under its own name, so that it is the class that the test uses.
    from tests.adapters.lm_eval.ranks_script import scenarios as run_all

    run_all(sys.argv[1])
