"""A cached model's own calls pass through. A judge's are cached."""

import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from lighteval.metrics.utils.llm_as_judge import JudgeLM

import evalcache
from evalcache import Model, Request, Store
from tests.owner.http import clients
from tests.support.commands import counts, run_ok

POST = "import sys, requests; print(requests.post(sys.argv[1], json=%r).text)"
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def greetings():
    return Task([Sample("hello")])
"""


@pytest.mark.parametrize("helper", ["itself", "an old thread", "a task", "a process"])
def test_a_new_sample_of_a_cached_model_is_not_a_copy_from_the_http_cache(server, helper):
    def call():
        return clients.openai_chat(server.root, False)[0]

    def in_a_process():
        code = POST % {"model": "m", "messages": clients.ASKED}
        command = [sys.executable, "-c", code, f"{server.url}/chat/completions"]
        return json.loads(subprocess.check_output(command))["choices"][0]["text"]

    with ThreadPoolExecutor(1) as pool:
        pool.submit(print).result()
        one = {
            "itself": call,
            "an old thread": lambda: pool.submit(call).result(),
            "a task": lambda: asyncio.run(clients.openai_async(server.root, False))[0],
            "a process": in_a_process,
        }[helper]
        for repeats in (1, 2):
            with evalcache.session() as session:
                asked = [Request("q")] * repeats
                answers = Store().get_or_compute(Model("m"), asked, lambda it: [one() for _ in it])
    assert (len(set(answers)), counts(session.report)) == (2, (1, 1))


def test_a_judge_is_cached_while_another_thread_computes(server):
    computing, judged = threading.Event(), threading.Event()

    def compute(asked):
        computing.set()
        judged.wait(60)
        return ["a"]

    with evalcache.session() as session, ThreadPoolExecutor() as pool:
        pool.submit(Store().get_or_compute, Model("m"), [Request("q")], compute)
        computing.wait(60)
        clients.openai_chat(server.root, False)
        judged.set()
    assert session.report["stored"] == 2


@pytest.mark.parametrize("backend", ["openai", "tgi", "litellm", "inference-providers"])
def test_lighteval_s_judge_hits_until_its_rubric_is_edited(server, backend, monkeypatch):
    """lighteval#414, #962"""
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", clients.KEY)
    monkeypatch.setattr("litellm.cache", None)

    def grades(rubric):
        def template(question, answer, **others):
            return [{"role": "user", "content": f"{rubric} {question} {answer}"}]

        with evalcache.session() as session:
            judge = JudgeLM(
                "openai/m" if backend == "litellm" else "m",
                template,
                str,
                backend,
                url=server.url,
                api_key=clients.KEY,
                hf_provider="auto" if backend == "inference-providers" else None,
            )
            scores = judge.evaluate_answer_batch(["q", "r"], ["a"] * 2, [None] * 2, [None] * 2)[0]
        return scores, counts(session.report)

    cold, warm = grades("Grade this fairly:"), grades("Grade this fairly:")
    assert (cold[1], warm, server.take_count()) == ((0, 2), (cold[0], (2, 0)), 2)
    assert grades("Grade this harshly:")[1] == (0, 2)
    assert not Path(".litellm_cache").exists()


def test_a_harness_behind_the_proxy_hits_on_a_new_port_and_counts_once(server):
    Path("task.py").write_text(INSPECT_TASK)
    command = ["inspect", "eval", "task.py", "--model", "openai-api/local/m", "--display", "none"]
    variables = {"LOCAL_BASE_URL": server.url, "LOCAL_API_KEY": "dummy"}
    reports = [run_ok(*command, flags=["--proxy", "LOCAL_BASE_URL"], env=variables) for _ in "12"]
    assert (list(map(counts, reports)), server.take_count()) == ([(0, 1), (1, 0)], 1)
