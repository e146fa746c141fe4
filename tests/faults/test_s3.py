import random

import pytest
from botocore.client import BaseClient

import evalcache
from evalcache import Store
from evalcache.store import layout
from evalcache.store.verify import verify
from tests.support.processes import check_race
from tests.support.stores import MODEL, answer, fill, recomputed, requests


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


def test_a_warm_run_s_requests_grow_with_segments_not_rows(s3_store, monkeypatch):
    calls, send = [], BaseClient._make_api_call
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *a: calls.append(a[1]) or send(*a))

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
