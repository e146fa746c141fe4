import itertools
import random
import threading
import time

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError, ResponseStreamingError

import evalcache
from evalcache import Store
from evalcache.hooks.sessions import entered
from evalcache.store import layout, s3
from evalcache.store.verify import verify
from tests.support.processes import check_race
from tests.support.stores import MODEL, another_job, answer, as_json, fill, recomputed, requests

pytestmark = pytest.mark.slow


def test_racing_writers_and_a_restart_lose_nothing(s3_server, s3_store):
    stored = check_race(s3_store, [range(60), range(60)])

    def compute_while_it_goes_down(asked):
        s3_server.stop()
        return answer(asked)

    try:
        with evalcache.session(store=s3_store) as session:
            results = Store().get_or_compute(MODEL, requests([60]), compute_while_it_goes_down)
        with pytest.raises(evalcache.EvalcacheError, match="Cannot use the store"):
            recomputed(s3_store, [0])
    finally:
        s3_server.stop()
        s3_server.start()
    assert results == answer(requests([60]))
    assert "Cannot write to" in session.report["warnings"][0]
    assert Store(s3_store).get(MODEL, requests(stored)) == list(stored.values())


def test_of_two_writers_that_saw_the_same_listing_one_looks_again(s3_store):
    files, seen = layout.open_store(s3_store), []

    def build(names):
        seen.append(len(names))
        if len(seen) == 1:
            files.publish("folder", lambda names: b"theirs")
        return b"ours"

    files.publish("folder", build)
    assert seen == [0, 1]
    assert {files.open(f"folder/{n}").read() for n in files.versions("folder")} == {
        b"theirs",
        b"ours",
    }


def test_a_warm_run_s_requests_grow_with_segments_not_rows(s3_store, calls):
    def requests_for(rows):
        store, rng = Store(f"{s3_store}/{rows}"), random.Random(0)
        answers = [rng.randbytes(400) for _ in range(rows)]
        store.put(MODEL, requests(range(rows)), answers)
        calls.clear()
        assert store.get_or_compute(MODEL, requests(range(rows)), None) == answers
        return len(calls)

    assert requests_for(10) + 1 == requests_for(2000) == requests_for(8000)


@pytest.mark.parametrize("junk", [b"", b"junk"])
def test_damage_is_recomputed_and_set_aside(s3_server, s3_store, junk):
    fill(s3_store, range(3))
    files = layout.open_store(s3_store)
    [folder] = layout.partition_folders(files)
    key = f"{s3_store.split('/', 3)[3]}/{folder}/{min(files.versions(folder))}"
    s3_server.client.put_object(Bucket=s3_server.bucket, Key=key, Body=junk)
    assert [recomputed(s3_store, range(3)) for _ in range(2)] == [3, 0]
    assert [len(verify(files, fix=True).findings) for _ in range(2)] == [1, 0]


def test_wrong_credentials_stop_the_run_before_inference(s3_store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(evalcache.EvalcacheError, match="credentials") as raised:
        Store(s3_store)
    assert "wrong-secret" not in str(raised.value)


@pytest.mark.parametrize("url", ["s3://user:password@bucket/x", "gs://bucket/password"])
def test_other_urls_are_refused_without_being_repeated(url):
    with pytest.raises(evalcache.EvalcacheError, match="s3://BUCKET/PREFIX") as raised:
        Store(url)
    assert "password" not in str(raised.value)


@pytest.fixture
def calls(monkeypatch):
    """Each request to S3, as its name and arguments."""
    made, send = [], BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *a: made.append(a[1:]) or send(*a))
    return made


@pytest.mark.parametrize(("count", "tasks", "most"), [(40, 1, 200), (57, 57, 400)])
def test_single_calls_make_few_requests(s3_store, calls, count, tasks, most):
    with evalcache.session(store=s3_store):
        for number in range(count):
            Store().get_or_compute(MODEL, requests([number], str(number % tasks)), answer)
    assert len(calls) < most


def test_a_writer_merges_only_segments_that_have_settled(s3_store):
    with evalcache.session(store=s3_store):
        for number in range(20):
            fill(None, [number])
        time.sleep(s3.SETTLE_SECONDS + 1)
        for number in range(20, 23):
            fill(None, [number])
    assert 4 <= as_json("ls", "--store", s3_store)["models"][0]["segments"] < 12
    assert recomputed(s3_store, range(23)) == 0


def test_a_slow_writer_whose_name_was_taken_and_freed_gives_way(s3_store, monkeypatch):
    put, first = s3.S3Files._put, [True]

    def stalled(self, name, data, **condition):
        if name.endswith(".parquet") and first and first.pop():
            for number in (0, 5):
                Store(s3_store).put(MODEL, requests([number]), ["theirs"])
            as_json("compact", "--store", s3_store)
        return put(self, name, data, **condition)

    monkeypatch.setattr(s3, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(s3.S3Files, "_put", stalled)
    assert Store(s3_store).put(MODEL, requests([0, 1]), ["ours"] * 2) == ["theirs", "ours"]
    assert Store(s3_store).get(MODEL, requests([0, 1])) == ["theirs", "ours"]


def test_rm_and_a_rerun_beside_a_running_job_leave_no_key_ambiguous(s3_store):
    chunks = itertools.count()

    def compute(asked):
        if next(chunks) == 1:
            as_json("rm", "--task", "t", "--store", s3_store)
            with entered(another_job(s3_store)):
                Store().put(MODEL, requests(range(9)), ["rerun"] * 9)
        return answer(asked)

    with evalcache.session(store=s3_store, checkpoint_every=3):
        results = Store().get_or_compute(MODEL, requests(range(9)), compute)
    assert results[3:] == ["rerun"] * 6
    assert as_json("verify", "--store", s3_store)["findings"] == []


def test_a_server_that_ignores_the_condition_is_found_before_inference(s3_store, monkeypatch):
    send = BaseClient._make_api_call

    def ignoring(client, name, arguments):
        return send(client, name, {k: v for k, v in arguments.items() if k != "IfNoneMatch"})

    monkeypatch.setattr(BaseClient, "_make_api_call", ignoring)
    with pytest.raises(evalcache.EvalcacheError, match="ignores If-None-Match"):
        Store(s3_store).get_or_compute(MODEL, requests([0]), pytest.fail)


@pytest.mark.parametrize("operation", ["GetObject", "PutObject"])
def test_a_cut_connection_is_tried_again(s3_store, monkeypatch, operation):
    fill(s3_store, [0])
    send, cuts = BaseClient._make_api_call, [True]

    def cutting(client, name, arguments):
        reply = send(client, name, arguments)
        if name == operation and arguments["Key"].endswith(".parquet") and cuts and cuts.pop():
            raise ResponseStreamingError(error="cut short")
        return reply

    monkeypatch.setattr(BaseClient, "_make_api_call", cutting)
    assert [recomputed(s3_store, range(2)) for _ in range(2)] == [1, 0]
    assert (cuts, as_json("verify", "--store", s3_store)["rows"]) == ([], 2)


@pytest.mark.parametrize("trouble", ["RequestTimeout", "a lost reply"])
def test_a_write_that_times_out_or_loses_its_reply_counts_as_stored(s3_store, monkeypatch, trouble):
    send, troubles = BaseClient._make_api_call, [trouble]

    def troubled(client, name, arguments):
        if name == "PutObject" and arguments["Key"].endswith(".parquet") and troubles:
            if troubles.pop() == "RequestTimeout":
                raise ClientError({"Error": {"Code": "RequestTimeout"}}, name)
            send(client, name, arguments)  # boto3 sends it again when no reply comes.
        return send(client, name, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", troubled)
    fill("other", range(2))
    assert as_json("merge", "other", "--store", s3_store)["added"] == 2
    troubles.append(trouble)
    with evalcache.session(store=s3_store) as session:
        assert recomputed(s3_store, range(4)) == 2
    assert (troubles, session.report["stored"], session.report["warnings"]) == ([], 2, [])


def test_a_delete_between_two_writers_listings_does_not_let_both_win(s3_store):
    for number in range(3):
        fill(s3_store, [number])
    ours, theirs = (layout.open_store(s3_store) for _ in range(2))
    [folder], seen = layout.partition_folders(ours), []

    def build(names):
        if not seen:
            theirs.delete(*(f"{folder}/{name}" for name in sorted(theirs.versions(folder))[::2]))
            seen.append(theirs.publish(folder, lambda names: b"theirs")[0])
        return b"after" if seen[0] in names else b"unaware"

    assert ours.open(f"{folder}/{ours.publish(folder, build)[0]}").read() == b"after"


def test_no_segment_s_name_comes_back_after_rm(s3_store):
    files, names = layout.open_store(s3_store), []
    for _ in range(3):
        fill(s3_store, [0])
        names += layout.segment_names(files.versions(next(layout.partition_folders(files))))
        as_json("rm", "--all", "--store", s3_store)
    assert len(set(names)) == 3


def test_the_tasks_of_a_run_are_fetched_side_by_side(s3_store, monkeypatch):
    asked = [request for task in "abcd" for request in requests(range(3), task)]
    Store(s3_store).put(MODEL, asked, stored := [f"{r.task} {r.query}" for r in asked])
    real, all_four = s3.S3Files.fetch, threading.Barrier(4, timeout=30)

    def fetch(*arguments):
        all_four.wait()
        return real(*arguments)

    monkeypatch.setattr(s3.S3Files, "fetch", fetch)
    assert Store(s3_store).get(MODEL, asked) == stored


def _of_many_tasks(store):
    asked = [request for task in range(10) for request in requests(range(3), str(task))]
    Store(store).put(MODEL, asked, stored := [f"{r.task} {r.query}" for r in asked])
    return asked, stored


@pytest.mark.parametrize(("names", "listings"), [(16, 1), (1, 12)])
def test_many_tasks_share_one_listing_unless_it_is_cut_short(
    s3_store, calls, monkeypatch, names, listings
):
    asked, stored = _of_many_tasks(s3_store)
    for other in range(5):
        fill(s3_store, [0], f"other {other}")
    monkeypatch.setattr(s3, "_NAMES_FOR_A_REQUEST", names)
    calls.clear()
    assert Store(s3_store).get(MODEL, [*asked, *requests([0], "new")]) == [*stored, None]
    assert sum("/responses/" in given.get("Prefix", "") for _, given in calls) == listings


def test_a_segment_replaced_after_the_shared_listing_is_still_found(s3_store, monkeypatch):
    asked, stored = _of_many_tasks(s3_store)
    fill(s3_store, [7], "0")
    real = s3.S3Files.versions_at_once

    def overtaken(*arguments):
        listed = real(*arguments)
        as_json("compact", "--store", s3_store)
        assert listed != real(*arguments)
        return listed

    monkeypatch.setattr(s3.S3Files, "versions_at_once", overtaken)
    assert Store(s3_store).get(MODEL, asked) == stored
