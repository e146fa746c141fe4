"""Real SDKs and HTTP clients, unmodified."""

import asyncio
import contextlib
import errno
import threading
import time

import aiohttp
import openai
import pytest
import requests

import evalcache
from evalcache import Store
from evalcache.store.partition import Partition
from tests.owner.http import clients
from tests.owner.http.clients import ASKED, CLIENTS, KEY, ask
from tests.support.commands import counts, tree
from tests.support.stores import command, segments

every_client = pytest.mark.parametrize("client", CLIENTS)
both_ways = pytest.mark.parametrize("stream", [False, True])


def sdk(server, **options):
    return openai.OpenAI(base_url=server.url, api_key=KEY, **options)


@every_client
@both_ways
def test_a_second_run_makes_no_call_and_gets_the_same_parts(server, client, stream):
    """litellm#11145, MailFathom#2061"""
    runs = []
    for _ in ("cold", "warm"):
        with evalcache.session() as session:
            runs.append([ask(client, server.root, stream) for _ in range(2)])
        runs.append((counts(session.report), server.take_count(), session.report["warnings"]))
    cold, cold_counts, warm, warm_counts = runs
    assert (cold_counts, warm_counts, warm) == (((0, 2), 2, []), ((2, 0), 0, []), cold)
    assert (cold[0] != cold[1], len(cold[0]) > 1) == (True, stream)
    rows = Store().to_dataframe().sort_values("draw")
    assert list(rows.text) == ["".join(parts) for parts in cold]
    assert (set(rows["query"]), set(rows.model)) == ({"question"}, {"m"})
    assert "-secret" not in repr(rows.to_dict())
    assert not any(b"-secret" in content for content in tree("store").values())


@every_client
@both_ways
@pytest.mark.parametrize("fault", [500, "cut", "abort"])
def test_a_reply_that_is_not_a_whole_answer_gives_its_draw_back(server, client, stream, fault):
    """gonka#1722"""
    server.faults = [fault]
    with evalcache.session() as session:
        with contextlib.suppress(Exception):
            ask(client, server.root, stream)
        if len(server.calls) == 1:  # Unless the client has tried again by itself.
            ask(client, server.root, stream)
    assert (session.report["stored"], session.report["failed"] + session.report["retried"]) == (
        1,
        1,
    )
    rows = Store().to_dataframe()
    assert (list(rows.draw), rows.text[0].split()[1]) == ([0], "1")


@pytest.mark.parametrize(
    "client", [clients.openai_chat, clients.requests_to_ollama, clients.aiohttp_chat]
)
def test_a_reply_that_comes_compressed_is_stored(server, client):
    server.faults = ["gzip"]
    for _ in ("cold", "warm"):
        with evalcache.session():
            assert ask(client, server.root, False)[0].startswith("Answer 0")


@every_client
def test_a_replay_s_miss_is_not_sent_or_retried_or_swallowed(server, client):
    with (
        pytest.raises(evalcache.ReplayMissError, match="'question'"),
        evalcache.session(replay=True) as session,
        contextlib.suppress(Exception),
    ):
        ask(client, server.root, False)
    assert (server.calls, counts(session.report)) == ([], (0, 1))


def test_an_sdk_s_own_retries_stop_at_a_replay_and_hit_later(server):
    def call():
        return sdk(server, max_retries=3).chat.completions.create(model="m", messages=ASKED)

    with pytest.raises(evalcache.ReplayMissError), evalcache.session(replay=True) as session:
        call()
    assert session.report["requests"] == 1
    server.faults = [500, 429]
    with evalcache.session():
        first = call()
    with evalcache.session(replay=True):
        assert call() == first


def test_embeddings_hit(server):
    for _ in ("cold", "warm"):
        with evalcache.session():
            reply = sdk(server).embeddings.create(model="m", input=["a", "b"])
            assert [item.embedding for item in reply.data] == [[0.0, 0.5]] * 2
    assert server.take_count() == 1


@pytest.mark.parametrize("library", ["openai", "requests", "aiohttp"])
def test_a_miss_streams_through_as_it_arrives(server, library):
    server.gate = threading.Event()
    url, body = f"{server.url}/chat/completions", {"model": "m", "messages": ASKED, "stream": True}
    opens = threading.Timer(30, server.gate.set)
    opens.start()

    async def with_aiohttp():
        async with aiohttp.ClientSession() as client, client.post(url, json=body) as reply:
            return await reply.content.readany()

    with evalcache.session() as session:
        if library == "aiohttp":
            asyncio.run(with_aiohttp())
        elif library == "requests":
            with requests.post(url, json=body, stream=True) as reply:
                next(reply.iter_lines())
        else:
            with sdk(server).chat.completions.create(**body) as chunks:
                next(chunks)
    assert not server.gate.is_set()
    opens.cancel()
    server.gate.set()
    assert (session.report["stored"], session.report["failed"]) == (0, 1)


@pytest.mark.parametrize("library", ["openai", "requests"])
def test_a_client_that_stops_at_the_finish_reason_still_pays_once(server, library):
    body = {"model": "m", "messages": ASKED, "stream": True}
    for _ in ("cold", "warm"):
        with evalcache.session():
            if library == "openai":
                with sdk(server).chat.completions.create(**body) as chunks:
                    next(chunk for chunk in chunks if chunk.choices[0].finish_reason)
            else:
                reply = requests.post(f"{server.url}/chat/completions", json=body, stream=True)
                next(line for line in reply.iter_lines() if b'"stop"' in line)
    assert server.take_count() == 1


def test_tasks_get_their_draws_in_order_and_a_slow_store_does_not_stall_them(server, monkeypatch):
    threads, read = set(), Partition.read

    def slow(*args):
        threads.add(threading.current_thread())
        time.sleep(0.01)
        return read(*args)

    async def repeats():
        async with openai.AsyncOpenAI(base_url=server.url, api_key=KEY) as client:
            await client.models.with_raw_response.list()  # Its first call yields to the others.
            calls = [client.chat.completions.create(model="m", messages=ASKED) for _ in range(12)]
            return [reply.choices[0].message.content for reply in await asyncio.gather(*calls)]

    monkeypatch.setattr(Partition, "read", slow)
    runs = []
    for _ in ("cold", "warm"):
        with evalcache.session():
            runs.append(asyncio.run(repeats()))
    assert (runs[0], len(set(runs[0]))) == (runs[1], 12)
    assert threads and threading.main_thread() not in threads


def test_a_hit_outlasts_a_failed_read(server, monkeypatch):
    def ask_each():
        return [ask(CLIENTS[0], server.root, False) for _ in range(3)]

    def fail_every_other_time(*args):
        attempts.append(args)
        if len(attempts) % 2 == 0:
            raise OSError(errno.EIO, "Input/output error")
        return search(*args)

    with evalcache.session():
        stored = ask_each()
    attempts, search = [], Partition._search
    monkeypatch.setattr(Partition, "_search", fail_every_other_time)
    with evalcache.session() as session:
        assert ask_each() == stored
    assert (session.report["hits"], len(attempts)) == (3, 5)


def test_a_hit_in_a_source_does_not_hide_damage_in_the_store(server):
    for store, draws in (("own", 1), ("source", 2)):
        with evalcache.session(store=store):
            answers = [ask(CLIENTS[0], server.root, False) for _ in range(draws)]
    segments("own")[0].with_name("junk.parquet").write_text("junk")
    with evalcache.session(store="own", sources=["source"]) as session:
        assert [ask(CLIENTS[0], server.root, False) for _ in range(2)][1] == answers[1]
    assert "Damage in 1 file" in session.report["warnings"][0]


def test_a_removed_row_stops_being_a_hit(server):
    def ask_each():
        return [ask(CLIENTS[0], server.root, False) for _ in range(2)]

    with evalcache.session():
        stored = ask_each()
    with evalcache.session():
        assert ask(CLIENTS[0], server.root, False) == stored[0]
        assert command("rm", "--all")[0] == 0
        assert ask(CLIENTS[0], server.root, False) not in stored
