import os
import random
import resource
import stat
import tempfile
import time
from pathlib import Path

import pytest

import evalcache
from evalcache.store.layout import open_store
from evalcache.store.verify import verify
from tests.support.processes import check_race, start
from tests.support.stores import MODEL, answer, fill, recomputed, requests, segments


def write_until_killed(pipe, store):
    done, tempfile.tempdir = [], str(Path(store).parent)

    def compute(asked):
        pipe.send(done)  # Being asked for more means that these are committed.
        done[:] = [int(request.query.split()[1]) for request in asked]
        return answer(asked)

    with evalcache.session(store=store, checkpoint_every=3):
        evalcache.Store().get_or_compute(MODEL, requests(range(3000)), compute)


@pytest.mark.slow
def test_kill_9_at_any_point_loses_no_committed_row(scratch):
    rng, store, committed = random.Random(0), str(scratch / "store"), []
    for _ in range(50):
        process, pipe = start(write_until_killed, store)
        committed += pipe.recv() + pipe.recv()
        # The writer spends nearly all its time in writes, under the lock.
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -9
        with pytest.raises(EOFError):
            while True:
                committed += pipe.recv()
        assert recomputed(store, committed) == 0
    assert len(committed) == len(set(committed)) >= 150
    assert not verify(open_store(store), fix=False).findings


def test_sixteen_writers_with_differing_answers_lose_none_and_agree(scratch):
    check_race(str(scratch / "store"), [range(3 * n, 3 * n + 24) for n in range(16)])


def hold_the_lock(pipe, store, folder):
    open_store(store).publish(folder, lambda names: pipe.send("locked") or time.sleep(600))


def test_a_killed_lock_holder_blocks_nobody(scratch):
    fill("store", [0])
    folder = segments("store")[0].parent.relative_to("store").as_posix()
    process, pipe = start(hold_the_lock, str(scratch / "store"), folder)
    pipe.recv()
    process.kill()
    assert [recomputed("store", range(3)) for _ in range(2)] == [2, 0]


def fill_the_disk(store):
    # Room for the run's notes, and none for a segment.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def turn_read_only(store):
    for path in [Path(store), *Path(store).rglob("*")]:
        path.chmod(0o555)
    if os.geteuid() == 0:  # Permissions do not bind root.
        os.seteuid(65534)


def run_into(pipe, store, trouble):
    calls = []

    def compute(asked):
        calls.append(asked)
        if len(calls) == 2:
            trouble(store)
        return answer(asked)

    with evalcache.session(store=store, checkpoint_every=4) as session:
        results = evalcache.Store().get_or_compute(MODEL, requests(range(12)), compute)
        os.seteuid(os.getuid())
    pipe.send((results, session.report))


@pytest.mark.parametrize("trouble", [fill_the_disk, turn_read_only])
def test_a_store_that_fails_mid_run_does_not_stop_it(scratch, trouble):
    _, pipe = start(run_into, str(scratch / "store"), trouble)
    results, report = pipe.recv()
    assert results == answer(requests(range(12)))
    assert report["stored"] == (12 if trouble is turn_read_only and not os.getuid() else 4)
    assert "Cannot write to" in report["warnings"][0]
    assert not list(Path("store").rglob("*.tmp"))
    with evalcache.session(replay=True):
        assert recomputed(None, range(4)) == 0


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_files_honour_the_umask(umask):
    before = os.umask(umask)
    try:
        fill("store", [0])
    finally:
        os.umask(before)
    for path in Path("store").rglob("*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask
