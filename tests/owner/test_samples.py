"""Within a run no sample is used twice, a rerun gets the same ones, and jobs stay independent."""

import errno
import itertools
import multiprocessing
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

import evalcache
from evalcache import Model, Request, Store
from evalcache.owner.draws import Draws
from evalcache.store import layout
from evalcache.store.files import LocalFiles
from tests.identity.test_disclosures import sglang
from tests.support.commands import counts, run_ok
from tests.support.commands import evalcache as cli
from tests.support.openai_server import serving
from tests.support.stores import as_json
from tests.support.stores import command as store_command

DICE, ROLL = Model("dice", config={"temperature": 1}), [Request("roll")]
BODY = {"model": "m", "messages": [{"role": "user", "content": "q"}]}


def roll(store=None, model=DICE, **options):
    return (store or Store()).get_or_compute(model, ROLL, lambda _: [random.random()], **options)[0]


def ask(server, **more):
    reply = requests.post(f"{server.url}/chat/completions", json=BODY | more)
    return reply.json()["choices"][0]["message"]["content"]


def in_session(work, **options):
    with evalcache.session(**options) as session:
        result = work()
    return result, session.report


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 9)), st.sets(st.integers(0, 9)))))
def test_the_counter_acts_like_a_set_of_taken_draws(steps):
    draws, taken = Draws(), set()
    for gives_back, preferred, avoided in steps:
        if gives_back:
            for draw in preferred:
                draws.give_back(b"q", draw)
                taken.discard(draw)
            continue
        new = (draw for draw in itertools.count() if draw not in avoided)
        expected = next(draw for draw in itertools.chain(preferred, new) if draw not in taken)
        assert draws.take(b"q", preferred, avoided) == expected
        taken.add(expected)
    assert draws.take(b"another") == 0


def test_a_loop_gets_new_samples_and_a_rerun_the_same_and_says_so(capsys):
    cold, report = in_session(lambda: [roll() for _ in range(4)])
    assert (len(set(cold)), report["reused_samples"]) == (4, 0)
    assert "--repeat" not in capsys.readouterr().err
    more, report = in_session(lambda: [roll() for _ in range(6)])
    assert (more[:4], len(set(more)), report["reused_samples"]) == (cold, 6, 4)
    line = "4 sampled answers came from earlier runs; for new ones, add: --repeat 2"
    assert line in capsys.readouterr().err


def test_a_store_outside_any_run_is_a_run_of_its_own():
    first, second = Store(), Store()
    samples = [roll(first) for _ in range(3)]
    assert len(set(samples)) == 3
    later = Store()
    assert [roll(later) for _ in range(3)] == samples
    assert roll(second) not in samples  # It began before those were stored.


def test_a_named_draw_keeps_its_meaning_and_is_not_handed_out_again():
    (named, again, unnamed), _ = in_session(lambda: (roll(draw=0), roll(draw=0), roll()))
    assert named == again != unnamed
    assert [roll(draw=0), roll(draw=1)] == [named, unnamed]
    assert roll(draw=10**15) == roll(draw=10**15)


def test_sessions_inside_a_run_share_its_counter_but_its_replays_have_their_own():
    with evalcache.session():
        first, second = in_session(roll)[0], in_session(roll)[0]
        assert first != second
        assert [in_session(roll, replay=True)[0] for _ in range(2)] == [first, second]
        assert counts(in_session(roll)[1]) == (0, 1)


def test_a_failed_call_and_a_crashed_one_free_their_draws():
    def crash_on_second_chunk(asked):
        if next(chunks):
            raise MemoryError
        return [random.random() for _ in asked]

    asked, chunks = [Request("a"), Request("b")], itertools.count()
    with evalcache.session(checkpoint_every=1) as session:
        assert Store().get_or_compute(DICE, ROLL, lambda _: [None]) == [None]
        roll()
        with pytest.raises(MemoryError):
            Store().get_or_compute(DICE, asked, crash_on_second_chunk)
        Store().get_or_compute(DICE, asked, lambda it: [0.5] * len(it))
    assert (session.report["stored"], set(Store().to_dataframe().draw)) == (3, {0})


def test_two_replicas_of_one_verified_model_give_no_copies(api_server):
    Path("checkpoint").mkdir()
    Path("checkpoint/model.safetensors").write_bytes(b"weights")
    pages = sglang(str(Path("checkpoint").absolute()))
    pages["/metrics"] = f"process_start_time_seconds {time.time() + 9}\n"
    with serving() as replica:
        api_server.number_answers()
        api_server.pages, replica.pages, replica.answer = pages, pages, api_server.answer

        def in_turn():
            return [ask(server) for server in (api_server, replica) * 4]

        (cold, report), (warm, again) = in_session(in_turn), in_session(in_turn)
    assert [model["verified"] for model in report["models"]] == [True]
    assert (len(set(cold)), warm, counts(again)) == (8, cold, (8, 0))


def test_samples_that_are_in_flight_while_an_alias_is_resolved_are_no_copies(api_server):
    api_server.snapshot, together = "m-2026-01-01", threading.Barrier(4, timeout=60)
    numbers = itertools.count()
    api_server.answer = lambda body: f"{(n := next(numbers))} {n < 4 and together.wait()}"

    def sample():
        with ThreadPoolExecutor(4) as pool:
            return [
                *pool.map(lambda _: ask(api_server), range(4)),
                ask(api_server),
                ask(api_server),
            ]

    cold, warm = in_session(sample)[0], in_session(sample)[0]
    assert (len(set(cold)), sorted(warm)) == (6, sorted(cold))


def test_a_repeat_has_samples_of_its_own_and_shares_the_rest(monkeypatch):
    def evaluate():
        random.seed(0)
        greedy = Store().get_or_compute(Model("m"), ROLL, lambda _: [time.time()])
        by_params = [Request("q", params={"temperature": 1})]
        return *greedy, roll(), *Store().get_or_compute(Model("m"), by_params, lambda _: [roll()])

    first, second = in_session(evaluate)[0], in_session(evaluate, repeat=2)[0]
    assert (first[0] == second[0], len({*first, *second})) == (True, 5)
    assert in_session(evaluate, repeat=1)[0] == first
    monkeypatch.setenv("EVALCACHE_REPEAT", "2")
    again, report = in_session(evaluate, replay=True)
    assert (again, report["repeat"], len(as_json("ls")["models"])) == (second, 2, 2)
    assert Store().get(DICE, ROLL) == [second[1]]


def test_a_pack_of_a_repeat_replays_without_being_told():
    script = "from tests.owner.test_samples import roll; roll()"
    run_ok(sys.executable, "-c", script)
    report = run_ok(sys.executable, "-c", script, flags=["--repeat", "3"])
    assert (counts(report), report["reasons"]) == ((0, 1), {"new repeat": 1})
    assert store_command("pack", report["run"], "run.zip")[0] == 0
    flags = ["--store", "empty", "--from", "run.zip", "--replay"]
    assert run_ok(sys.executable, "-c", script, flags=flags)["packs"][0]["matches"]


@pytest.mark.parametrize(
    ("flags", "variable"), [(["--repeat", "0"], ""), ([], "two"), ([], "-1"), ([], "0")]
)
def test_a_repeat_is_a_number_from_one_up(flags, variable):
    done = cli("run", *flags, "--", "echo", "ran", env={"EVALCACHE_REPEAT": variable})
    assert (done.returncode, done.stdout, "from 1 up" in done.stderr) == (2, "", True)


@pytest.mark.parametrize("way", ["http", "greedy http", "python"])
def test_jobs_that_start_together_stay_independent_and_each_can_be_replayed(api_server, way):
    api_server.number_answers()
    one = {"http": lambda: ask(api_server), "python": roll}.get(
        way, lambda: ask(api_server, temperature=0)
    )
    began, in_step = threading.Barrier(3, timeout=60), threading.Barrier(3, timeout=60)
    numbered = api_server.answer
    if way == "greedy http":  # A greedy answer may be shared, unless all have asked before it came.
        api_server.answer = lambda body: (in_step.wait(), numbered(body))[1]

    def job(number):
        with evalcache.session() as session:
            began.wait()
            if way != "greedy http":
                time.sleep(number * 0.2)  # The others have stored some by now.
            answers = [one() for _ in range(5)]
            began.wait()
        return answers, session.report

    with ThreadPoolExecutor(3) as pool:
        jobs = list(pool.map(job, range(3)))
    api_server.answer = numbered
    assert len({answer for answers, _ in jobs for answer in answers}) == 15
    assert (as_json("verify")["rows"], as_json("verify")["findings"]) == (15, [])
    for answers, report in jobs:
        assert (report["stored"], report["warnings"]) == (5, [])
        file = f"{report['run']}.zip"
        assert store_command("pack", report["run"], file)[0] == 0
        for store in ("store", "empty"):
            options = {"store": store, "sources": [file], "replay": True}
            again, replayed = in_session(lambda: [one() for _ in range(5)], **options)
            assert (again, replayed["receipt"]) == (answers, report["receipt"])
    # Jobs with one seed give the same samples, so a later run must not count on those of both.
    assert counts(in_session(lambda: [one() for _ in range(7)])[1]) == (5, 2)


def test_a_sample_whose_write_only_seemed_to_fail_is_stored_once(monkeypatch):
    publish, attempts = LocalFiles.publish, itertools.count()

    def loses_its_first_reply(*arguments):
        published = publish(*arguments)
        if not next(attempts):
            raise OSError(errno.EIO, "Input/output error")
        return published

    monkeypatch.setattr(layout, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(LocalFiles, "publish", loses_its_first_reply)
    report = in_session(roll)[1]
    assert (report["stored"], list(Store().to_dataframe().draw)) == (1, [0])


def test_a_row_from_a_clock_that_is_far_ahead_still_hits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time: now() + 86_400)
        sample = roll()
    assert in_session(roll)[0] == sample


def test_a_seeded_script_that_asks_for_more_gets_no_copies():
    def rolls(number):
        random.seed(0)
        return in_session(lambda: [roll() for _ in range(number)])[0]

    three, six = rolls(3), rolls(6)
    assert (six[:3], len(set(six))) == (three, 6)


def test_copies_of_a_store_in_a_pool_outside_any_run_share_no_sample():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert len(set(pool.map(roll, [Store()] * 6, chunksize=1))) == 6


def test_a_session_that_overrides_the_run_s_repeat_is_pointed_out():
    with evalcache.session(repeat=3) as outer:
        assert in_session(roll, repeat=1)[1]["repeat"] == 1
        assert in_session(roll)[1]["repeat"] == 3
    assert "--repeat 3 does not give" in outer.report["warnings"][0]


def test_a_run_that_used_a_second_store_can_be_packed():
    report = in_session(lambda: roll(Store("second")))[1]
    assert store_command("pack", report["run"], "run.zip")[0] == 0


@pytest.mark.parametrize(("openings", "warnings"), [("ab", []), ("aa", [True])])
def test_conversations_that_only_end_alike_are_not_called_copies(scripted, openings, warnings):
    with evalcache.session() as session:
        for opening in openings:
            ask(scripted, messages=[{"role": "system", "content": opening}, *BODY["messages"]])
    assert ["all copies" in each for each in session.report["warnings"]] == warnings
