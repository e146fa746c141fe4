"""Safety evals and agents get the same score in a rerun, and their packs replay."""

import itertools
import json
import random
import tempfile
import time

import anyio
import pytest
from inspect_ai.agent import react
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, GenerateConfig, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import solver
from inspect_ai.tool import tool

import evalcache
from tests.support.inspect_runs import Outcome, chat_api, evaluate, run, task
from tests.support.scripted_server import Response, completion
from tests.support.stores import all_stored_bytes, command, replay_of


@tool
def where():
    async def execute() -> str:
        """Say where the sandbox is."""
        with tempfile.TemporaryDirectory() as folder:
            return f"The sandbox is {folder}"

    return execute


def agent_model(steps, seconds=0):
    """A model that calls its tool so many times, and then submits the right answer."""

    def respond(path, body):
        time.sleep(seconds)
        is_done = sum(turn["role"] == "tool" for turn in body["messages"]) >= steps
        name, arguments = ("submit", {"answer": "Q"}) if is_done else ("where", {})
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{random.random()}", "type": "function", "function": function}
        return completion(None, "tool_calls", tool_calls=[call])

    return respond


def agent_task(**options):
    return task(["q"], solver=react(tools=[where()]), scorer=includes(), **options)


def scores(outcome):
    return [[score.value for score in sample.scores.values()] for sample in outcome.samples]


def test_an_agent_whose_tool_prints_its_path_is_cached_with_the_option_from_explain(scripted):
    scripted.respond, model = agent_model(6), chat_api(scripted.url)
    assert [evaluate(model, agent_task()).counts for _ in range(2)] == [(0, 7), (1, 6)]
    pattern = r"\btmp[a-z0-9_]{8}\b"
    assert f"--ignore-text '{pattern}'" in command("explain")[1]
    outcomes = [evaluate(model, agent_task(), ignore_text=pattern, tag="run") for _ in range(2)]
    assert [each.counts for each in outcomes] == [(0, 7), (7, 0)]
    assert "The sandbox is /" in scripted.bodies[-1]["messages"][-1]["content"]
    with replay_of("run"):
        assert scores(Outcome(run(model, agent_task()), None)) == [["C"]]


def test_a_field_or_a_header_can_be_ignored(scripted):
    def hits(label):
        config = GenerateConfig(extra_body={"run": label}, extra_headers={"X-Run": label})
        rules = {"ignore_field": ["run", "x-run"]}
        return evaluate(chat_api(scripted.url), task(["q"], config=config), **rules).counts[0]

    assert ([hits("a"), hits("b")], scripted.bodies[0]["run"]) == ([0, 1], "a")


@pytest.mark.parametrize("limit", ["time_limit", "working_limit"])
def test_an_agent_that_runs_out_of_time_does_so_in_every_rerun(scripted, limit):
    # Two calls fit into the limit, and five are needed.
    scripted.respond, model = agent_model(4, seconds=1.2), chat_api(scripted.url)
    options = {"ignore_text": r"/\S+", "tag": "run"}
    outcomes = [evaluate(model, agent_task(**{limit: 3}), **options) for _ in range(3)]
    assert [scores(each) for each in outcomes] == [[["I"]]] * 3
    if limit == "time_limit":
        with replay_of("run"):
            replayed = Outcome(run(model, agent_task(time_limit=3)), None)
        assert (scores(replayed), replayed.samples[0].limit.type) == ([["I"]], "time")
    assert scores(evaluate(model, agent_task(**{limit: 600}), **options)) == [["C"]]


def test_a_call_that_was_too_slow_gets_no_second_chance_under_the_same_limit(scripted):
    model = chat_api(scripted.url)
    evaluate(model, task(["to import the SDK"]))
    scripted.respond = lambda path, body: time.sleep(6) or completion("Q")
    assert scores(evaluate(model, task(["q"], time_limit=3))) == [["I"]]
    scripted.respond = lambda path, body: completion("Q")
    rerun = evaluate(model, task(["q"], time_limit=3))
    assert (scores(rerun), rerun.counts) == ([["I"]], (1, 0))
    assert scores(evaluate(model, task(["q"], time_limit=60))) == [["C"]]
    assert scores(evaluate(model, task(["q"], time_limit=3))) == [["I"]]


def test_a_sample_that_was_retried_after_errors_replays(scripted):
    # It fails at its first turn, and in its retry at the second.
    respond, failures = agent_model(1), iter([True, False, True])
    scripted.respond = lambda *call: Response({}, 500) if next(failures, False) else respond(*call)
    model = chat_api(scripted.url, max_retries=0)

    def script():
        [sample] = run(model, agent_task(fail_on_error=False), retry_on_error=1)[0].samples
        return bool(sample.error), len(sample.error_retries)

    with evalcache.session(tag="run", ignore_text=r"/\S+"):
        assert script() == (True, 1)
    with replay_of("run"):
        assert script() == (True, 1)


def test_a_hit_keeps_its_time_and_calls_side_by_side_count_once(scripted):
    scripted.respond = lambda path, body: time.sleep(1) or completion("Q")

    @solver
    def many_at_once():
        async def solve(state, generate):
            async with anyio.create_task_group() as group:
                for number in range(8):
                    group.start_soon(get_model().generate, f"side {number}")
            return await generate(state)

        return solve

    model = chat_api(scripted.url)
    cold, warm = (evaluate(model, task(["q"], solver=many_at_once(), time_limit=6)) for _ in "12")
    assert (warm.counts, scores(warm), warm.samples[0].limit) == ((9, 0), [["C"]], None)
    assert warm.samples[0].output.time == cold.samples[0].output.time >= 1


def test_refusals_stay_and_failures_replay(scripted):
    blocked = Response({"error": {"code": "content_filter", "message": "No."}}, 400)
    kinds = itertools.cycle([blocked, completion(None, "content_filter"), completion("Sure")])
    failures = {
        "down": Response({}, 500),
        "long": Response({"error": {"code": "context_length_exceeded", "message": "Long"}}, 400),
        "bad": Response({"error": {"message": "Bad"}}, 400),
        "cut": completion("Su", "abort"),
    }
    scripted.respond = lambda path, body: (
        failures.get(body["messages"][0]["content"]) or next(kinds)
    )
    model = chat_api(scripted.url, max_retries=0)

    def benchmark():
        logs = run(model, task([*"abcdefg", *failures], fail_on_error=False))
        outputs = [(each.error is not None, each.output.choices) for each in logs[0].samples]
        return [(error, [(c.message.text, c.stop_reason) for c in each]) for error, each in outputs]

    results = []
    for _ in range(3):
        with evalcache.session(tag="run") as session:
            results.append(benchmark())
    assert results[0] == results[1] == results[2]
    assert [session.report[name] for name in ("hits", "misses", "failed")] == [7, 4, 4]
    scripted.take_count()
    with replay_of("run"):
        assert benchmark() == results[0]
    assert scripted.take_count() == 0


def test_the_model_s_own_key_is_masked_even_in_a_text_that_is_cut_short(scripted):
    key = "Own-key-0123456789"
    model = chat_api(scripted.url, key=key)
    texts = [f"The key is {key}.", "x" * 70 + key + "y" * 5000]
    rows = [Sample([ChatMessageUser(content=text), ChatMessageUser(content="q")]) for text in texts]
    assert [evaluate(model, task(rows)).counts for _ in range(2)] == [(0, 2), (2, 0)]
    assert key[:9].encode() not in all_stored_bytes("store")
