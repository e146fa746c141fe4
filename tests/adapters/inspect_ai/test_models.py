"""Which model answers, and how the store is used meanwhile."""

import threading
import time
from unittest import mock

import torch
from inspect_ai.model import ModelAPI, ModelOutput, ModelUsage, get_model, modelapi
from inspect_ai.solver import solver

from evalcache import Store
from evalcache.owner.writer import COMMIT_SECONDS
from evalcache.store.files import LocalFiles
from tests.support.inspect_runs import chat_api, evaluate, task
from tests.support.openai_server import serving
from tests.support.stores import segments


@modelapi("scaled")
class Scaled(ModelAPI):
    def __init__(self, model_name, **options):
        super().__init__(model_name)
        self.network = torch.nn.Linear(1, 1, bias=False)
        self.network.weight.data.fill_(2)

    async def generate(self, input, tools, tool_choice, config):
        self.last = input[-1].text
        return ModelOutput.from_content("scaled", str(self.network(torch.ones(1)).item()))


def test_a_network_that_a_provider_holds_counts_beside_its_model_version():
    model, options = get_model("scaled/m", memoize=False), {"model_version": "1"}
    assert [evaluate(model, task(["q"]), **options).counts for _ in "12"] == [(0, 1), (1, 0)]
    model.api.network.weight.data += 1
    assert evaluate(model, task(["q"]), **options).answers == {(1, 1): "3.0"}


def test_a_row_s_text_is_the_completion(api_server):
    evaluate(chat_api(api_server.url), task(["q"]))
    assert list(Store().to_dataframe().text) == ["Q"]


def test_the_url_in_the_environment_counts(monkeypatch, api_server):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    with serving() as other:
        for server, counts in ((api_server, (0, 1)), (other, (0, 1)), (api_server, (1, 0))):
            monkeypatch.setenv("OPENAI_BASE_URL", server.url)
            model = get_model("openai/m", responses_api=False, memoize=False)
            assert evaluate(model, task(["q"])).counts == counts


def test_a_mock_with_a_script_or_a_function_is_not_cached():
    def say(text):
        output = ModelOutput.from_content("mock", text)
        output.usage = ModelUsage()
        return output

    for text in "ab":
        scripted = evaluate(get_model("mockllm/m", custom_outputs=[say(text)]), task(["q"]))
        assert (scripted.answers, scripted.report["stored"]) == ({(1, 1): text}, 0)

    for text in "ab":
        model = get_model("mockllm/m", custom_outputs=lambda *arguments, text=text: say(text))
        assert evaluate(model, task(["q"])).answers == {(1, 1): text}


def test_responses_are_stored_in_groups_and_never_on_the_event_loop(api_server):
    threads = set()

    def watched(name):
        real = getattr(LocalFiles, name)

        def note(*args, **kwargs):
            threads.add(threading.current_thread())
            return real(*args, **kwargs)

        return mock.patch.object(LocalFiles, name, note)

    rows = task([f"q{number}" for number in range(60)])
    start = time.monotonic()
    with watched("publish"), watched("open"), watched("check_writable"):
        assert evaluate(chat_api(api_server.url), rows).report["stored"] == 60
        seconds = time.monotonic() - start
        assert evaluate(chat_api(api_server.url), rows).counts == (60, 0)
    assert len(segments("store")) <= 1 + seconds / COMMIT_SECONDS
    assert threads
    assert threading.main_thread() not in threads


@modelapi("relay")
class Relay(ModelAPI):
    persona = None

    def __init__(self, model_name, **options):
        super().__init__(model_name)

    def cache_key(self):
        return {"persona": self.persona}

    async def generate(self, input, tools, tool_choice, config):
        if self.persona:
            return ModelOutput.from_content("relay", self.persona)
        return await get_model(role="target").generate(input)


def test_a_provider_that_relays_gets_the_answer_and_usage_of_the_model_behind_it(api_server):
    api_server.answer = lambda body: body["model"]
    for name in ("small", "big", "small"):
        roles = {"model_roles": {"target": chat_api(api_server.url, name)}}
        outcome = evaluate(get_model("relay/m", memoize=False), task(["q"]), arguments=roles)
        assert outcome.answers == {(1, 1): name}
        assert outcome.logs[0].stats.model_usage[f"openai-api/local/{name}"].total_tokens == 10
    assert len(api_server.requests) == 2


def test_a_provider_that_a_solver_changes_is_another_model():
    @solver
    def switching(persona):
        async def solve(state, generate):
            get_model().api.persona = "neutral"
            await get_model().generate("hello")
            get_model().api.persona = persona
            return await generate(state)

        return solve

    for persona in ("kind", "rude"):
        rows = task(["q"], solver=switching(persona))
        assert evaluate(get_model("relay/m", memoize=False), rows).answers == {(1, 1): persona}
