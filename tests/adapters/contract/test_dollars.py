"""Every adapter counts what its calls spend and its hits save, and obeys --max-dollars."""

import json
from pathlib import Path

import pytest
import requests

import evalcache
from evalcache.errors import EvalcacheError
from tests.adapters.contract.job import CLIENTS, Job, run
from tests.owner.http.clients import anthropic_messages, ask
from tests.support import lm_eval_runs

# The test server counts 7 input tokens and 3 output tokens for a call, so that costs a dollar.
PRICES = "[prices.m]\ninput = 100_000\noutput = 100_000\n"


def amount(report, kind):
    return tuple(report[kind][name] for name in ("input_tokens", "output_tokens", "dollars"))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_cold_run_spends_what_a_warm_one_saves(client, api_server):
    Path("evalcache.toml").write_text(PRICES)
    job = Job(api_server.url)
    cold, mixed = run(client, job), run(client, job.but(questions=("two", "three", "four")))
    assert (amount(cold.report, "spent"), amount(cold.report, "saved")) == ((21, 9, 3), (0, 0, 0))
    for level in (mixed.report, *mixed.report["models"]):
        assert (amount(level, "spent"), amount(level, "saved")) == ((7, 3, 1), (14, 6, 2))


@pytest.mark.parametrize("client", CLIENTS)
def test_a_known_name_has_its_list_price(client, api_server):
    prices = pytest.importorskip("genai_prices")
    name = "gpt-4o-2024-08-06"
    expected = prices.calc_price(prices.Usage(input_tokens=21, output_tokens=9), name).total_price
    report = run(client, Job(api_server.url, model_name=name), max_dollars=1).report
    assert report["spent"]["dollars"] == pytest.approx(float(expected))


@pytest.mark.parametrize("client", CLIENTS)
def test_no_call_starts_once_the_dollars_are_spent(client, api_server):
    Path("evalcache.toml").write_text(PRICES)
    # Calls that are under way go on. lighteval and Inspect make 10 and 20 at once.
    most = {"lighteval": 12, "inspect_ai": 22}.get(client, 3)
    job = Job(api_server.url, questions=tuple(f"question {number}" for number in range(most + 1)))
    with pytest.raises(EvalcacheError, match=r"--max-dollars allows \$3\.00"):
        run(client, job, max_dollars=3, report="report.json")
    paid = len(api_server.take_prompts())
    assert 3 <= paid <= most
    assert json.loads(Path("report.json").read_text())["spent"]["dollars"] == pytest.approx(paid)
    assert run(client, job).counts == (paid, most + 1 - paid)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_model_with_no_price_is_refused_unless_it_only_hits(client, api_server):
    job = Job(api_server.url)
    with pytest.raises(EvalcacheError, match="has no known price"):
        run(client, job, max_dollars=100)
    assert api_server.take_prompts() == []
    assert amount(run(client, job).report, "spent") == (21, 9, None)
    assert amount(run(client, job, max_dollars=0).report, "saved") == (21, 9, None)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_reply_that_is_not_stored_is_paid_for_too(client, api_server):
    api_server.endings["two"] = "aborted"
    report = run(client, Job(api_server.url)).report
    assert (report["stored"], amount(report, "spent")) == (2, (21, 9, None))


def test_a_local_model_s_tokens_are_counted_and_have_no_price(tiny_checkpoint):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint)
    questions, choices = ["one two", "three"], [" yes", " no", " n"]
    tasks = [lm_eval_runs.task(questions), lm_eval_runs.task(questions, "multiple_choice")]
    cold, warm = (lm_eval_runs.evaluate(lm_eval_runs.hf(tiny_checkpoint), *tasks) for _ in range(2))
    read = questions * 4 + choices * 2
    written = [row[0][0] for row in cold.responses["generate_until"]]
    expected = [sum(len(tokenizer.encode(text)) for text in texts) for texts in (read, written)]
    assert expected[0] > 0
    assert amount(cold.report, "spent") == amount(warm.report, "saved") == (*expected, None)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic_s_tokens_are_counted_once_in_a_stream(server, stream):
    for kind in ("spent", "saved"):
        with evalcache.session() as session:
            ask(anthropic_messages, server.root, stream)
        assert amount(session.report, kind) == (7, 3, None)


def test_lm_eval_s_concurrent_calls_stop_within_one_wave(api_server):
    Path("evalcache.toml").write_text(PRICES)
    model = lm_eval_runs.chat_api(api_server.url, num_concurrent=4)
    task = lm_eval_runs.task([f"question {number}" for number in range(20)])
    with pytest.raises(EvalcacheError, match=r"has spent \$8\.00"):
        lm_eval_runs.evaluate(model, task, max_dollars=5)
    assert len(api_server.take_prompts()) == 8
    assert amount(lm_eval_runs.evaluate(model, task).report, "saved") == (56, 24, 8)


def test_a_call_that_is_not_cached_cannot_be_priced_and_is_refused(api_server):
    posted = []
    api_server.on_post = posted.append
    with pytest.raises(EvalcacheError, match="the cost of"), evalcache.session(max_dollars=5):
        requests.post(f"{api_server.url}/batches", json={"input_file_id": "f"}, timeout=20)
    assert posted == []
