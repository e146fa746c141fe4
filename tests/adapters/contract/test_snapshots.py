"""The snapshot that replies name is part of a hosted model's identity, for every client."""

import shutil
import sys

import pytest

from evalcache.identity import hosted
from tests.adapters.contract.job import CLIENTS, Job
from tests.adapters.contract.job import run as run_with
from tests.support.commands import run_ok
from tests.support.openai_server import serving
from tests.support.stores import command

OLD, NEW = "m-2026-01-01", "m-2026-06-01"
QUESTIONS = ("one", "two", "three", "four")
SMALL = "Hi"


@pytest.fixture(params=CLIENTS)
def run(request):
    return lambda job, **options: run_with(request.param, job, **options)


@pytest.fixture
def job(api_server):
    api_server.snapshot = OLD
    api_server.answer = lambda body: api_server.named(body)
    return Job(api_server.url, QUESTIONS)


def answerers(outcome):
    return {answer for _, answer in outcome.answers}


def test_a_moved_alias_does_not_mix_two_snapshots_in_one_score(run, job, api_server):
    run(job.but(questions=QUESTIONS[:2]))
    assert api_server.take_prompts() == ["one", "two"]
    api_server.snapshot = NEW
    moved = run(job)
    assert (answerers(moved), moved.counts) == ({NEW}, (0, 4))
    assert moved.report["reasons"][f"snapshot: {OLD!r} -> {NEW!r}"] == 2
    api_server.snapshot = OLD
    assert run(job).counts == (2, 2)


def test_an_alias_costs_one_small_call_which_the_summary_counts(run, job, api_server, capfd):
    cold = run(job)
    api_server.take_prompts()
    warm = run(job)
    [small] = api_server.requests
    assert (small.get("max_tokens") or small["max_completion_tokens"]) <= 16
    assert (warm.counts, warm.report["receipt"]) == ((4, 0), cold.report["receipt"])
    assert [each["id"] for each in warm.report["models"]] == [cold.report["models"][0]["id"]]
    assert warm.report["alias_calls"][0]["snapshot"].endswith(OLD)
    assert capfd.readouterr().err.count("1 small call") == 1


def test_a_pinned_name_costs_no_call_and_outlives_its_gateway(run):
    with serving() as first:
        job = Job(first.url, QUESTIONS, model_name=OLD)
        run(job)
        assert len(first.requests) == 4
    with serving(first.server_port) as second:
        assert (run(job).counts, second.requests) == ((4, 0), [])


def test_a_replay_and_a_dry_run_use_what_was_last_seen(run, job, api_server):
    cold = run(job, tag="paper")
    api_server.snapshot, _ = NEW, api_server.take_prompts()
    assert command("pack", "paper", "paper.zip")[0] == 0
    assert run(job, dry_run=True).counts == (4, 0)
    assert run(job, replay=True).answers == cold.answers
    assert api_server.requests == []
    run(job)
    assert answerers(run(job, replay=True)) == {NEW}
    assert answerers(run(job, replay=True, sources=["paper.zip"])) == {OLD}


@pytest.mark.parametrize("name", ["m", OLD])
def test_a_fallback_s_reply_is_passed_on_and_never_filed_under_the_first(
    run, job, api_server, name
):
    job = job.but(model_name=name)
    run(job.but(questions=QUESTIONS[:1]))
    api_server.fallbacks = {"three": "other-2026-01-01"}
    mixed = run(job)
    assert ("three", "other-2026-01-01") in mixed.answers
    assert any("filed under that model" in warning for warning in mixed.report["warnings"])
    api_server.fallbacks, _ = {}, api_server.take_prompts()
    assert answerers(run(job)) == {OLD}
    assert api_server.take_prompts() == ([SMALL, "three"] if name == "m" else ["three"])


@pytest.mark.parametrize("first", ["one", SMALL])
def test_a_fallback_that_comes_first_costs_no_other_answer(run, job, api_server, first):
    if first == SMALL:
        run(job.but(questions=("zero",)))
    api_server.fallbacks = {first: "other-2026-01-01"}
    assert run(job).report["stored"] == 4
    api_server.fallbacks, _ = {}, api_server.take_prompts()
    assert answerers(run(job)) == {OLD}
    assert set(api_server.take_prompts()) == {SMALL, first}


def test_what_a_server_lists_counts_beside_a_dated_name(job, api_server):
    hits = []
    for root in "aab":
        api_server.pages = {"/v1/models": {"data": [{"id": OLD, "root": root}]}}
        hits.append(run_with("http", job.but(model_name=OLD)).counts[0])
    assert hits == [0, 4, 0]


def test_a_pinned_name_that_becomes_an_alias_is_followed(run, job, api_server):
    api_server.snapshot = None
    run(job.but(questions=QUESTIONS[:1]))
    api_server.snapshot = NEW
    run(job)
    assert answerers(run(job)) == {NEW}
    assert run(job).counts == (4, 0)


def test_an_alias_that_cannot_be_resolved_serves_nothing_old(run, job, api_server):
    run(job)
    api_server.snapshot, api_server.failures[SMALL] = NEW, 400
    outcome = run(job)
    assert (answerers(outcome), outcome.report["alias_calls"][0]["snapshot"]) == ({NEW}, None)
    api_server.failures.clear()
    assert run(job).counts == (4, 0)


def test_all_the_processes_of_a_run_share_one_small_call(job, api_server):
    post = f"requests.post('{api_server.url}/chat/completions', json=%r)"
    bodies = [{"model": "m", "messages": [{"role": "user", "content": q}]} for q in QUESTIONS]
    script = " & ".join(f'{sys.executable} -c "import requests; {post % body}"' for body in bodies)
    assert [run_ok("sh", "-c", f"{script} & wait")["hits"] for _ in "12"] == [0, 4]
    assert api_server.take_prompts().count(SMALL) == 1


@pytest.fixture
def provider(api_server, monkeypatch):
    """Makes the mock's address that of a known provider."""
    monkeypatch.setitem(hosted._PROVIDERS, "mock", "127.0.0.1")
    api_server.pages = {"/v1/models": 500}
    return api_server


def test_a_known_provider_is_not_asked_what_it_serves(run, job, provider):
    provider.snapshot = None
    assert [run(job).counts for _ in "12"] == [(0, 4), (4, 0)]
    assert (provider.looks, len(provider.requests)) == ([], 4)


def test_a_name_that_moves_in_silence_is_no_evidence(run, job, provider):
    provider.snapshot = None
    assert [run(job.but(model_name="m-latest")).counts for _ in "12"] == [(0, 4), (0, 4)]


@pytest.mark.parametrize(("snapshot", "hits"), [(None, 4), (NEW, 0)])
def test_rows_under_a_bare_name_hit_only_if_it_is_no_alias(run, job, provider, snapshot, hits):
    """Release 0.1 stored such rows, and no note of what the replies named."""
    provider.snapshot = None
    run(job)
    shutil.rmtree("store/format-1/servers")
    provider.snapshot = snapshot
    assert run(job).counts[0] == hits


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("gpt-4o", "openai/gpt-4o", True),
        ("claude-3-5-sonnet@20240620", "claude-3-5-sonnet-20240620", True),
        ("org/Model", "org/model@main", True),
        ("azure/gpt-4o", "openai/gpt-4o", False),
        ("gpt-4o", "gpt-4o-2024-08-06", False),
        ("4o", "gpt-4o", False),
    ],
)
def test_which_names_are_one_name(first, second, is_same):
    assert hosted.is_same_name(first, second) == is_same


@pytest.mark.parametrize(
    ("name", "is_dated"),
    [
        ("gpt-4o-2024-08-06", True),
        ("anthropic.claude-3-5-sonnet-20241022-v2:0", True),
        ("checkpoint-1200", False),
        ("runs/2026-01-01/final", False),
        ("step-20261399", False),
    ],
)
def test_which_names_are_dated(name, is_dated):
    assert hosted.is_dated(name) == is_dated
