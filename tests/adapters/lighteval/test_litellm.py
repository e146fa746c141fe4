from pathlib import Path

import pytest
from lighteval.models.endpoints.litellm_model import LiteLLMModelConfig

from tests.support.commands import tree
from tests.support.harness import evaluate, task
from tests.support.openai_server import serving

ROWS = {"validation": ["a", "b"], "test": ["c", "d"]}


def remote(url, **options):
    defaults = {"api_key": "sk-dummy", "api_max_retry": 1, "api_retry_sleep": 0}
    return LiteLLMModelConfig(
        model_name="openai/m", base_url=url, max_model_length=99, **defaults | options
    )


@pytest.mark.parametrize("failure", [500, 401, None])
def test_only_what_failed_is_sent_again(api_server, failure, capsys):
    api_server.failures["c"] = failure
    first = evaluate(remote(api_server.url), task(ROWS))
    assert (first.scores["em"], first.report["stored"], first.report["failed"]) == (0.75, 3, 1)
    assert "1 call failed" in capsys.readouterr().err

    api_server.failures.clear()
    api_server.take_prompts()
    assert evaluate(remote(api_server.url), task(ROWS)).scores["em"] == 1
    assert api_server.take_prompts() == ["c"]


def test_a_rotated_key_hits_and_is_nowhere_on_disk(api_server):
    evaluate(remote(api_server.url, api_key="sk-secret-1"), task(ROWS), report="report.json")
    rotated = remote(api_server.url, api_key="sk-secret-2", timeout=5, concurrent_requests=2)
    assert evaluate(rotated, task(ROWS)).counts == (4, 0)
    assert list(Path("out").rglob("results_*.json"))
    assert not [path for path, data in tree(".").items() if b"sk-secret" in data]


@pytest.mark.parametrize("variable", [None, "OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_two_servers_with_one_model_name_miss(api_server, monkeypatch, variable):
    def score(server):
        if variable:
            monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
            monkeypatch.setenv(variable, server.url)
        return evaluate(remote(None if variable else server.url), task(ROWS)).scores["em"]

    with serving() as other:
        other.answer = lambda body: "wrong"
        assert (score(api_server), score(other), score(api_server)) == (1, 0, 1)
    assert len(api_server.requests) == 4


def test_litellm_s_own_cache_is_neither_read_nor_written(api_server, monkeypatch):
    import litellm

    monkeypatch.setattr(litellm, "cache", litellm.Cache(type="local"))
    evaluate(remote(api_server.url, cache_dir="stock"), task({"test": ["a"]}), stock=True)
    [stale] = litellm.cache.cache.cache_dict
    api_server.answer = lambda body: "new"
    outcome = evaluate(remote(api_server.url), task({"test": ["a", "b"]}))
    assert sorted(outcome.answers) == [("a", ["new"]), ("b", ["new"])]
    assert list(litellm.cache.cache.cache_dict) == [stale]


def test_each_generation_size_gets_its_own_answers_for_one_call_each(api_server):
    api_server.answer = lambda body: str(body["max_completion_tokens"])
    tasks = task({"test": ["a"]}), task({"test": ["b"]}, "u", generation_size=9)
    assert evaluate(remote(api_server.url), *tasks).answers == [("a", ["4"]), ("b", ["9"])]
    assert api_server.take_prompts() == ["a", "b"]
