"""What every adapter owes a sampled request, and an API's replies as they arrive."""

import itertools
import json
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.model_input import GenerationParameters
from lighteval.models.model_output import ModelResponse

import evalcache
from tests.adapters.contract.job import CLIENTS, HARNESSES, Job
from tests.adapters.contract.job import run as run_with
from tests.support import harness
from tests.support.commands import EVALCACHE, environment
from tests.support.stores import as_json


def texts(outcome):
    return [answer for _, answer in outcome.answers]


@pytest.mark.parametrize("client", CLIENTS)
def test_three_evaluations_in_a_run_give_no_copies_and_a_rerun_the_same(client, api_server):
    api_server.number_answers()
    job, runs = Job(api_server.url, temperature=1.0), []
    for _ in ("cold", "warm"):
        with evalcache.session() as session:
            runs.append([texts(run_with(client, job)) for _ in range(3)])
    assert len({answer for answers in runs[0] for answer in answers}) == 9
    assert (runs[1], session.report["reused_samples"]) == (runs[0], 9)


@pytest.mark.parametrize("client", CLIENTS)
def test_only_sampled_requests_differ_between_repeats(client, api_server):
    api_server.number_answers()
    greedy, sampled = Job(api_server.url), Job(api_server.url, temperature=1.0)
    assert [run_with(client, greedy, repeat=n).counts for n in (1, 2)] == [(0, 3), (3, 0)]
    first = run_with(client, sampled)
    models = len(as_json("ls")["models"])
    assert run_with(client, sampled.but(limit=2), repeat=2).counts == (0, 2)
    second = run_with(client, sampled, repeat=2)
    assert (second.counts, len({*texts(first), *texts(second)})) == ((2, 1), 6)
    assert run_with(client, sampled, repeat=2, replay=True).answers == second.answers
    assert len(as_json("ls")["models"]) == models


@pytest.mark.parametrize("client", HARNESSES)
def test_a_seeded_local_model_does_not_repeat_itself(client, tiny_checkpoint):
    shutil.copytree(tiny_checkpoint, checkpoint := Path("sampling").absolute())
    # lighteval leaves it to the checkpoint whether a temperature has any effect.
    settings = checkpoint / "generation_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_sample": True}))

    def sample(**options):
        torch.manual_seed(1)
        return texts(run_with(client, Job(checkpoint, temperature=5.0), **options))

    with evalcache.session():
        first, second = sample(), sample()
    assert len({tuple(first), tuple(second), tuple(sample(repeat=2))}) == 3
    assert sample() == first


def test_lighteval_keys_the_seed_of_a_sampled_request_alone(tiny_checkpoint):
    def counts(seed, temperature):
        torch.manual_seed(seed)
        return run_with("lighteval", Job(tiny_checkpoint, temperature=temperature)).counts

    assert [counts(seed, 1.0) for seed in (1, 2, 1)] == [(0, 3), (0, 3), (3, 0)]
    assert [counts(seed, 0.0) for seed in (1, 2)] == [(0, 3), (3, 0)]


def test_a_lighteval_model_of_one_s_own_is_keyed_by_the_script_s_seeds_and_not_by_its_own():
    class Dice(harness.Echo):
        def respond(self, doc):
            answer = ModelResponse(text=[str(random.random())])
            random.seed(7), torch.manual_seed(7)
            return answer

    def counts(seed):
        config = ModelConfig(
            model_name="d", generation_parameters=GenerationParameters(temperature=1)
        )
        with evalcache.session() as session:
            random.seed(seed), torch.manual_seed(0)
            for query in "ab":
                Dice(config).greedy_until([harness.doc(query)])
        return session.report["hits"]

    assert [counts(seed) for seed in (1, 2, 1)] == [0, 0, 2]


@pytest.mark.parametrize("client", ["lighteval", "lm_eval"])
def test_an_api_s_replies_survive_a_sigterm_in_the_middle_of_a_chunk(client, api_server):
    numbers, stuck, released = itertools.count(), threading.Semaphore(0), threading.Event()

    def answer(body):
        if next(numbers) >= 50:
            stuck.release()
            released.wait(120)
        return "a"

    api_server.answer = answer
    job = f"Job({api_server.url!r}, questions=tuple(f'q{{n}}' for n in range(60)))"
    package = "tests.adapters.contract"
    script = f"from {package}.job import Job; from {package}.with_{client} import run"
    command = [EVALCACHE, "run", "--", sys.executable, "-c", f"{script}; run({job})"]
    with subprocess.Popen(command, env=environment()) as process:
        # Each of the backend's workers asks again only when it has handed over its last answer.
        for _ in range(10 if client == "lighteval" else 1):
            assert stuck.acquire(timeout=300)
        process.send_signal(signal.SIGTERM)
    released.set()
    assert as_json("verify")["rows"] == 50
