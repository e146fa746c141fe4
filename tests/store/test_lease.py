"""Without flock, a lease keeps out every other job for as long as its holder lives."""

import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest

from evalcache.store import lease
from evalcache.store.lease import leased
from tests.support.processes import start

SECONDS = 0.5
ELSEWHERE = b"filelock/2\npid=1\nhost=elsewhere\nmode=lease\ntoken=a\nduration=0.5\n"


@pytest.fixture
def path(scratch):
    (scratch / "folder").mkdir()
    return scratch / "folder" / ".lock.lease"


def is_free(path, timeout=0):
    try:
        with leased(path, SECONDS, timeout):
            return True
    except TimeoutError:
        return False


def hold(pipe, path):
    with leased(path, SECONDS, 0):
        pipe.send("locked")
        time.sleep(600)


@pytest.fixture
def holder(path):
    process, pipe = start(hold, path)
    pipe.recv()
    yield process
    process.kill()
    process.join()


def test_a_killed_holder_on_this_host_is_replaced_at_once(path, holder):
    holder.kill()
    holder.join()
    assert is_free(path)
    assert not list(path.parent.iterdir())


def test_a_suspended_holder_on_this_host_keeps_the_lease(path, holder):
    os.kill(holder.pid, signal.SIGSTOP)
    assert not is_free(path, 3 * SECONDS)


def test_a_holder_on_another_host_keeps_the_lease_until_it_dies(path, holder, monkeypatch):
    monkeypatch.setattr(lease, "_host", lambda: "elsewhere")
    assert not is_free(path, 3 * SECONDS)
    holder.kill()
    assert is_free(path, 10)


@pytest.mark.parametrize("record", [ELSEWHERE, b"", b"\xff=\n"])
@pytest.mark.parametrize("clock_error", [-3600, 3600])
def test_a_lease_runs_out_by_the_clock_of_a_job_that_never_waits(path, record, clock_error):
    path.write_bytes(record)
    os.utime(path, (time.time() + clock_error,) * 2)
    assert not is_free(path)
    time.sleep(SECONDS)
    assert is_free(path)


def test_a_reused_process_id_does_not_keep_a_lease_alive(path):
    with leased(path, SECONDS, 0):
        record = path.read_bytes()
    path.write_bytes(record.replace(b"started=", b"started=1"))
    assert is_free(path, 10)


def test_a_waiter_that_died_while_it_cleared_a_lease_blocks_nobody(path):
    path.write_bytes(ELSEWHERE)
    Path(f"{path}.break").write_bytes(ELSEWHERE)
    assert is_free(path, 10)
    assert not list(path.parent.iterdir())


def test_the_waiters_for_a_dead_holder_enter_one_at_a_time(path, monkeypatch):
    path.write_bytes(ELSEWHERE)
    unlink, inside = Path.unlink, threading.Lock()

    def slow_unlink(self, **options):
        time.sleep(0.05)
        unlink(self, **options)

    def enter(_):
        with leased(path, SECONDS, 30):
            assert inside.acquire(blocking=False)
            time.sleep(0.05)
            inside.release()

    monkeypatch.setattr(Path, "unlink", slow_unlink)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(enter, range(6)))


def test_a_holder_that_was_replaced_leaves_the_new_lease_alone(path):
    with leased(path, SECONDS, 0):
        path.write_bytes(ELSEWHERE)
    assert path.read_bytes() == ELSEWHERE


def test_a_passing_error_does_not_leave_the_lease_behind(path, monkeypatch):
    def fail_once(self):
        monkeypatch.undo()
        raise OSError(errno.EIO, "Input/output error")

    with leased(path, SECONDS, 0):
        monkeypatch.setattr(Path, "unlink", fail_once)
    assert not path.exists()


@pytest.mark.skipif(not hasattr(filelock, "SoftFileLease"), reason="needs filelock 3.30")
def test_our_lease_and_filelock_s_exclude_each_other(path):
    # filelock would clear away a file that it cannot parse after two seconds.
    theirs = filelock.SoftFileLease(path, lease_duration=SECONDS, timeout=2.5)
    with leased(path, SECONDS, 0), pytest.raises(filelock.Timeout):
        theirs.acquire()
    with theirs:
        assert not is_free(path, 3 * SECONDS)
    assert is_free(path)
