"""A failure to read or write is not damage, and costs no paid answer."""

import errno
import fcntl
import io
import itertools
import multiprocessing
import os
import random
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

import evalcache
from evalcache import Request, Store
from evalcache.hooks.sessions import current
from evalcache.store import files, layout
from evalcache.store.files import LocalFiles
from tests.owner.test_single_requests import ask
from tests.support.commands import EVALCACHE, execute, tree
from tests.support.processes import start
from tests.support.stores import (
    MODEL,
    answer,
    as_json,
    command,
    fill,
    recomputed,
    requests,
    segments,
)


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(layout, "RETRY_SECONDS", (0, 0, 0))


def failing_reads(monkeypatch, fails, number=errno.EIO):
    """Make each read fail for whose number `fails` holds. Returns the count of reads."""
    reads = itertools.count()

    class Flaky(io.FileIO):
        def read(self, size=-1):
            if fails(next(reads)):
                raise OSError(number, os.strerror(number))
            return super().read(size)

    monkeypatch.setattr(LocalFiles, "open", lambda it, name, _="": Flaky(f"{it.location}/{name}"))
    return reads


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_a_read_that_fails_once_is_tried_again(monkeypatch, number):
    fill("store", range(300))
    reads = failing_reads(monkeypatch, lambda read: False)
    recomputed("store", range(300))
    for unlucky in range(next(reads)):
        failing_reads(monkeypatch, unlucky.__eq__, number)
        assert recomputed("store", range(300)) == 0


def test_a_read_that_keeps_failing_stops_the_run_before_inference(monkeypatch):
    fill("store", range(3))
    failing_reads(monkeypatch, lambda read: True)
    with pytest.raises(evalcache.EvalcacheError, match="Input/output error"):
        Store().get_or_compute(MODEL, requests(range(3)), pytest.fail)


@pytest.mark.parametrize("words", [["verify", "--fix"], ["compact"], ["rm", "--key"]])
@pytest.mark.slow
def test_upkeep_loses_no_row_to_a_failed_read(monkeypatch, words):
    for numbers in (range(200), [200]):
        fill("clean", numbers)
    key = [Store("clean").to_dataframe().set_index("query").key["question 0"]] * ("rm" in words)
    for unlucky in itertools.count():
        shutil.copytree("clean", store := f"store-{unlucky}")
        with monkeypatch.context() as patch:
            reads = failing_reads(patch, unlucky.__eq__)
            assert command(*words, *key, "--store", store)[0] in (0, 2)
        assert recomputed(store, range(1, 201)) == 0
        assert not Path(store, layout.SET_ASIDE).exists()
        if next(reads) <= unlucky:
            break


def test_rm_leaves_a_damaged_segment_as_it_is():
    fill("store", range(300))
    key = Store().to_dataframe().key[299]
    [path] = segments("store")
    path.write_bytes(path.read_bytes()[:4] + bytes(40) + path.read_bytes()[44:])
    before = tree("store/format-1/responses")
    status, output = command("rm", "--key", key)
    assert (status, "verify --fix" in output) == (2, True)
    assert tree("store/format-1/responses").items() >= before.items()


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on address space")
@pytest.mark.slow
def test_a_lack_of_memory_is_not_damage():
    rng = random.Random(0)
    Store().put(MODEL, requests(range(2)), [rng.randbytes(1000) * 100_000 for _ in range(2)])
    before, outcomes = segments("store"), set()
    for kilobytes in range(400_000, 2_400_000, 200_000):
        done = execute("sh", "-c", f"ulimit -v {kilobytes}; exec {EVALCACHE} verify --fix")
        outcomes.add("short" if "not enough memory" in done.stderr else done.returncode)
        assert segments("store") == before
    assert {"short", 0} <= outcomes


def failing_writes(monkeypatch, fails):
    writes, publish = itertools.count(), LocalFiles.publish

    def flaky(self, folder, build):
        if self.location.endswith("store") and fails(next(writes)):
            raise OSError(errno.ENOSPC, "No space left on device")
        return publish(self, folder, build)

    monkeypatch.setattr(LocalFiles, "publish", flaky)


def test_a_write_that_fails_is_kept_served_and_tried_again(monkeypatch):
    failing_writes(monkeypatch, lambda write: write == 1)
    with evalcache.session(checkpoint_every=2) as session:
        assert [recomputed(None, range(6)) for _ in range(2)] == [6, 0]
    assert (session.report["stored"], recomputed(None, range(6))) == (6, 0)


@pytest.mark.parametrize("in_a_run", [False, True])
def test_answers_that_never_get_in_are_saved_elsewhere(monkeypatch, capsys, in_a_run):
    with monkeypatch.context() as patch:
        failing_writes(patch, lambda write: True)
        if in_a_run:
            with evalcache.session():
                recomputed(None, range(5))
        else:
            recomputed(None, range(5))
    words = capsys.readouterr().err.splitlines()[-1].partition("run: evalcache ")[2]
    assert as_json(*shlex.split(words))["added"] == 5
    assert recomputed(None, range(5)) == 0


def test_a_lock_that_is_held_too_long_delays_the_write(monkeypatch):
    monkeypatch.setattr(files, "LOCK_TIMEOUT_SECONDS", 0.05)
    fill("store", [0])
    with evalcache.session() as session, FileLock(segments("store")[0].with_name(".lock")):
        assert recomputed(None, range(3)) == 2
        assert len(segments("store")) == 1
    assert (session.report["stored"], recomputed(None, range(3))) == (2, 0)


def answer_and_die():
    ask(current(), "q").answer("paid for")
    os.kill(os.getpid(), 9)


def test_the_run_stores_what_a_killed_worker_had_not():
    with evalcache.session() as session:
        worker = multiprocessing.get_context("fork").Process(target=answer_and_die)
        worker.start()
        worker.join()
    assert (worker.exitcode, session.report["stored"]) == (-9, 1)
    assert list(Store().to_dataframe().text) == ["paid for"]


def test_every_task_s_folder_is_checked_before_inference():
    for task in "ab":
        fill("store", [0], task)
    for folder in [path.parent for path in segments("store")]:
        folder.rename("aside")
        folder.symlink_to("nowhere")
        with pytest.raises(evalcache.EvalcacheError, match="cannot be written"):
            Store().get_or_compute(MODEL, requests([1], "a") + requests([1], "b"), pytest.fail)
        folder.unlink()
        Path("aside").rename(folder)


def test_a_colleague_s_closed_segment_stops_only_a_run_that_may_need_it(monkeypatch):
    fill("store", [0])
    [closed], real = segments("store"), LocalFiles.open
    fill("store", [1])

    def guarded(self, name, version=""):
        if name.endswith(closed.name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(self, name)

    monkeypatch.setattr(LocalFiles, "open", guarded)
    with evalcache.session():
        assert recomputed(None, [1]) == 0
        Store().get_or_compute(MODEL, [Request("q", task="other")], answer)
        with pytest.raises(evalcache.EvalcacheError, match=f"{closed.name}.*may not read"):
            recomputed(None, [0])


def without_flock(pipe, store, holds):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock, files.LEASE_SECONDS = flock, 1
    if holds:
        [folder] = layout.partition_folders(opened := layout.open_store(store))
        opened.publish(folder, lambda names: pipe.send("locked") or time.sleep(600))
    pipe.send([recomputed(store, range(3)) for _ in range(2)])


def test_without_flock_a_dead_holder_blocks_nobody(scratch):
    fill("store", [0])
    holder, pipe = start(without_flock, str(scratch / "store"), True)
    pipe.recv()
    holder.kill()
    holder.join()
    assert list(Path("store").rglob("*.lease"))
    assert start(without_flock, str(scratch / "store"), False)[1].recv() == [2, 0]
