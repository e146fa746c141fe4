"""The process pool, when a worker or its parent is killed."""

import os
import subprocess
import sys

import psutil
import pytest

from evalcache.errors import EvalcacheError
from evalcache.workers import processes

WAITING = """
import operator, sys
from evalcache.workers import processes
with processes(1, 2, "") as workers:
    print(*workers.map(operator.add, [1]), flush=True)
    sys.stdin.read()
"""


def die(shared, task):
    os._exit(1)


def test_a_killed_worker_gives_an_error_with_advice():
    with (
        pytest.raises(EvalcacheError, match=r"A worker was killed.* Try less"),
        processes(None, 2, "Try less.") as workers,
    ):
        list(workers.map(die, [0]))


def test_workers_end_when_their_parent_is_killed():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WAITING], **pipes) as parent:
        assert parent.stdout.readline() == "(1, 2)\n"
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        try:  # The pipe closes when the last process that holds it ends.
            parent.communicate(timeout=30)
        except subprocess.TimeoutExpired:
            for child in children:
                child.kill()
            raise
    assert children
