"""Evaluates half of one task, then starts on a second, which the test kills."""

import sys

from tests.adapters.contract.job import Job, run

TWENTY = tuple(f"question {number}" for number in range(20))
DOOMED = tuple(f"doomed {number}" for number in range(12))

if __name__ == "__main__":
    harness, url = sys.argv[1:]
    run(harness, Job(url, TWENTY, limit=10, metrics=2))
    run(harness, Job(url, DOOMED), checkpoint_every=4)
