"""What Inspect asks, and what comes back."""

import asyncio
import json

import inspect_ai
import pytest
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    CachePolicy,
    ChatMessageAssistant,
    ChatMessageTool,
    ChatMessageUser,
    GenerateConfig,
)
from inspect_ai.scorer import model_graded_qa
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolCall, ToolDef, ToolFunction

import evalcache
from tests.support.inspect_runs import chat_api, evaluate, task
from tests.support.openai_server import prompt_of


@pytest.fixture
def model(api_server):
    return chat_api(api_server.url)


def ask(model, *calls):
    """Direct calls, one after another. Returns their answers, then (hits, misses)."""

    async def main():
        return [(await model.generate(**call)).completion for call in calls]

    with evalcache.session() as session:
        answers = asyncio.run(main())
    return answers, (session.report["hits"], session.report["misses"])


def adder(description="Adds."):
    async def add(x: int, y: int):
        return x + y

    return ToolDef(add, "add", description, {"x": "One.", "y": "Another."})


def conversation(call_id, result="3"):
    return [
        ChatMessageUser(content="merged"),
        ChatMessageUser(content="with this"),
        ChatMessageAssistant(content="", tool_calls=[ToolCall(call_id, "add", {"x": 1, "y": 2})]),
        ChatMessageTool(content=result, tool_call_id=call_id, function="add"),
        *(ChatMessageUser(content="x" * 5000), ChatMessageAssistant(content="y")) * 5,
        ChatMessageUser(content="last"),
    ]


def test_new_ids_hit_and_any_change_of_content_misses(model):
    """inspect_ai#1478"""
    ask(model, {"input": conversation("first")})
    assert ask(model, {"input": conversation("second")})[1] == (1, 0)
    edited = conversation("first")
    edited[-3] = ChatMessageUser(content="x" * 5001)
    assert ask(model, {"input": conversation("first", "4")}, {"input": edited})[1] == (0, 2)


def test_tools_choice_config_and_scopes_are_keyed_and_how_a_call_is_made_is_not(model):
    base = {"input": "q", "tools": [adder()]}
    ask(model, base)
    patient = GenerateConfig(timeout=9, max_retries=2, max_connections=3, cache_prompt=True)
    assert ask(model, base | {"config": patient, "cache": True})[1] == (1, 0)
    for change in (
        {"tools": [adder("Sums.")]},
        {"tool_choice": ToolFunction("add")},
        {"tool_choice": "any"},
        {"config": GenerateConfig(seed=1)},
        {"config": GenerateConfig(system_message="Be brief.")},
        {"config": GenerateConfig(extra_body={"top_a": 1})},
        {"config": GenerateConfig(extra_headers={"x-route": "sk-hidden"})},
        {"config": GenerateConfig(extra_body={"a": {"headers": {"x": "sk-hidden"}}})},
        {"config": GenerateConfig(extra_body={"b": 1, "accessToken": "sk-hidden"})},
        {"cache": CachePolicy(scopes={"role": "critic"})},
    ):
        assert ask(model, base | change)[1] == (0, 1), change
    assert "sk-hidden" not in repr(evalcache.Store().to_dataframe().to_dict())


def test_asking_again_is_a_new_draw(model, api_server):
    api_server.number_answers()
    answers, _ = ask(model, *[{"input": "q"}] * 3)
    assert len(set(answers)) == 3
    assert ask(model, *[{"input": "q"}] * 3) == (answers, (3, 0))


def test_twin_samples_keep_their_own_answers_in_any_order(model, api_server):
    api_server.number_answers()
    twins = [Sample("same", id=number) for number in range(12)]
    cold = evaluate(model, task(twins))
    assert len(set(cold.answers.values())) == 12
    assert evaluate(model, task(twins[::-1]), replay=True).answers == cold.answers


def test_an_agent_replays_turn_by_turn_with_its_usage_and_limits(model, api_server):
    """inspect_ai#3946"""
    call = {"name": "add", "arguments": json.dumps({"x": 1, "y": 2})}
    reply = {"content": None, "tool_calls": [{"id": "c", "type": "function", "function": call}]}
    api_server.answer = lambda body: reply
    agent = task(["q"], solver=[use_tools(adder().as_tool()), generate()], token_limit=25)
    cold, warm = evaluate(model, agent), evaluate(model, agent)
    assert (cold.counts, warm.counts, len(api_server.requests)) == ((0, 3), (3, 0), 3)
    assert warm.samples[0].limit.type == "token"
    assert warm.logs[0].stats.model_usage == cold.logs[0].stats.model_usage
    assert warm.logs[0].stats.model_usage[str(model)].total_tokens == 30
    assert warm.samples[0].output.choices == cold.samples[0].output.choices


def test_a_grader_is_cached_in_the_run_and_when_a_log_is_scored_again(model, api_server):
    api_server.answer = lambda body: "GRADE: C" if body["model"] == "judge" else prompt_of(body)
    judge = chat_api(api_server.url, "judge")
    graded = task(["a", "b"], scorer=model_graded_qa(model=judge), epochs=2)
    cold, warm = evaluate(model, graded), evaluate(model, graded)
    assert (cold.counts, warm.counts) == ((0, 8), (8, 0))
    assert {e.cache for s in warm.samples for e in s.events if e.event == "model"} == {"read"}
    sent = {prompt_of(body) for body in api_server.requests if body["model"] == "judge"}
    assert len(sent) == 4, "each prompt keeps a random code of its own"
    with evalcache.session() as session:
        for _ in range(2):  # The grader samples, so the second pass gets new grades.
            log = inspect_ai.score(cold.logs[0], graded.scorer, model=model, display="none")
    assert (session.report["hits"], len(api_server.requests)) == (4, 12)
    assert log.results.scores[-1].metrics["accuracy"].value == 1


def test_a_retried_sample_reuses_its_answers_after_a_failed_call(model, api_server):
    @solver
    def two_steps():
        async def solve(state, generate):
            await generate(state)
            try:
                await model.generate("second")
            finally:
                api_server.failures.clear()
            return state

        return solve

    api_server.failures["second"] = 500
    outcome = evaluate(model, task(["first"], solver=two_steps()), arguments={"retry_on_error": 1})
    assert outcome.logs[0].status == "success"
    assert api_server.take_prompts() == ["first", "second", "second"]
    assert evaluate(model, task(["first"], solver=two_steps())).counts == (2, 0)


@solver
def fussy():
    async def solve(state, generate):
        assert not (await generate(state)).output.completion.endswith("#0")
        return state

    return solve


def test_a_sample_that_died_of_its_answer_gets_a_new_one(model, api_server):
    api_server.number_answers()
    for counts in ((0, 2), (2, 0)):
        outcome = evaluate(model, task(["q"], solver=fussy()), arguments={"retry_on_error": 1})
        assert (outcome.answers, outcome.counts) == ({(1, 1): "q #1"}, counts)


def test_twins_that_run_apart_do_not_share_and_moved_rows_still_hit(model, api_server):
    api_server.number_answers()
    rows = ["same", "same", "other"]
    apart = {}
    for number in (2, 1, 3):
        apart |= evaluate(model, task(rows), arguments={"sample_id": number}).answers
    assert len(set(apart.values())) == 3
    assert evaluate(model, task(rows), replay=True).answers == apart
    moved = evaluate(model, task(rows[::-1]), replay=True)
    assert set(moved.answers.values()) == set(apart.values())


def test_two_tasks_of_one_name_get_answers_of_their_own(model, api_server):
    api_server.number_answers()
    for counts in ((0, 2), (2, 0)):
        outcome = evaluate(model, task(["q"]), task(["q"]))
        assert (len({s.output.completion for s in outcome.samples}), outcome.counts) == (2, counts)


def test_branches_of_a_sample_keep_their_answers_whichever_is_quicker(model, api_server):
    api_server.number_answers()

    def answers(slow):
        async def branch(name):
            await model.generate(name)
            await asyncio.sleep(0.2 * (name == slow))
            return (await model.generate("same")).completion

        async def main():
            return await asyncio.gather(branch("left"), branch("right"))

        with evalcache.session():
            return asyncio.run(main())

    assert answers("left") == answers("right")


@pytest.mark.parametrize("immediate", [True, False])
def test_an_eval_set_retries_past_a_bad_answer(model, api_server, immediate):
    api_server.number_answers()
    retries = {"retry_attempts": 3, "retry_wait": 0.01, "retry_immediate": immediate}
    with evalcache.session():
        tasks = [task(["q"], solver=fussy())]
        passed, _ = inspect_ai.eval_set(tasks, "logs", model=model, display="none", **retries)
    assert (passed, len(api_server.requests)) == (True, 2)
