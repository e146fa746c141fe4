"""A model of the user's own is cached only on the user's word, in every harness."""

import os
import runpy
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
from inspect_ai.model import ModelAPI, ModelOutput, get_model, modelapi
from lighteval.models.model_output import ModelResponse
from lighteval.models.transformers.transformers_model import TransformersModel
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM

import evalcache
from tests.support import harness, inspect_runs, lm_eval_runs
from tests.support.commands import evalcache as evalcache_command
from tests.support.stores import command

QUESTIONS = ["a", "b"]


class ForLighteval(harness.Echo):
    cache_key = None

    def __init__(self, **options):
        super().__init__()
        self.options = options

    def respond(self, doc):
        return ModelResponse(text=[self.say(doc.query)])


class ForLmEval(LM):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def generate_until(self, requests):
        return [self.say(request.args[0]) for request in requests]

    loglikelihood = loglikelihood_rolling = None


class ForInspect(ModelAPI):
    def __init__(self, model_name, base_url=None, api_key=None, config=None, **options):
        super().__init__(model_name)
        self.options = options

    async def generate(self, input, tools, tool_choice, config):
        return ModelOutput.from_content("m", self.say(input[-1].text))


def ask(cls, arguments):
    if issubclass(cls, ForInspect):
        modelapi("own")(cls)
        model = get_model("own/m", memoize=False, **arguments)
        [log] = inspect_runs.run(model, inspect_runs.task(QUESTIONS), max_samples=1)
        return [sample.output.completion for sample in log.samples]
    if issubclass(cls, ForLmEval):
        results = lm_eval_runs.simple_evaluate(cls(**arguments), lm_eval_runs.task(QUESTIONS))
        return [row["resps"][0][0] for row in results["samples"]["generate_until"]]
    docs = list(map(harness.doc, QUESTIONS))
    return [response.text[0] for response in cls(**arguments).greedy_until(docs)]


def run(cls, arguments=None, **options):
    """Returns the answers, and the report."""
    with evalcache.session(**options) as session:
        answers = ask(cls, arguments or {})
    return answers, session.report


@pytest.fixture(params=[ForLighteval, ForLmEval, ForInspect])
def base(request):
    return request.param


@pytest.fixture
def own(base):
    """Makes a model class from the function that gives its answers."""

    def make(say, **members):
        return type("Own", (base,), {"say": say, "__module__": __name__, **members})

    return make


def helper(ending="first"):
    return ending


def test_whatever_an_unnamed_model_reads_it_answers_as_without_a_cache(own, monkeypatch):
    trained = np.random.default_rng(0)

    def say(self, question):
        parts = [os.environ["STYLE"], sys.argv[-1], Path("note").read_text(), np.__version__]
        return f"{question} {parts} {trained.bit_generator.state} {self.options} {helper()}"

    monkeypatch.setenv("STYLE", "first")
    Path("note").write_text("first")
    cls, arguments, seen = own(say), {"timeout": 1}, []
    for change in [
        lambda: None,
        lambda: monkeypatch.setenv("STYLE", "second"),
        lambda: monkeypatch.setattr(sys, "argv", ["script", "second"]),
        lambda: Path("note").write_text("second"),
        lambda: monkeypatch.setattr(np, "__version__", np.__version__ + ".post1"),
        trained.random,
        lambda: arguments.update(timeout=2),
        lambda: monkeypatch.setattr(helper, "__defaults__", ("second",)),
    ]:
        change()
        answers, report = run(cls, arguments)
        assert (answers, report["stored"]) == (ask(cls, arguments), 0)
        seen.append(answers[0])
    assert len(set(seen)) == len(seen)


def test_one_line_gives_both_ways_to_name_it_before_it_first_answers(own, capfd):
    told = []
    _, report = run(own(lambda self, question: told.append(capfd.readouterr().err) or "x"))
    shown = "".join(told) + capfd.readouterr().err
    [line] = [line for line in shown.splitlines() if "Not caching" in line]
    assert line in told[0]
    assert "cache_key()" in line and "--model-version" in line
    assert (report["receipt"], len(report["uncached_models"])) == (None, 1)


@pytest.mark.parametrize("guard", [{"replay": True}, {"dry_run": True}, {"max_misses": 9}])
def test_an_unnamed_model_is_refused_under_a_guard(own, guard):
    asked = []
    with pytest.raises(evalcache.EvalcacheError, match="cannot run under --"):
        run(own(lambda self, question: asked.append(question) or "x"), **guard)
    assert asked == []


def test_the_refusal_ends_a_command_with_status_2_though_the_script_swallows_it():
    Path("script.py").write_text(
        "import lm_eval\n"
        "from lm_eval.api.model import LM\n"
        "class Own(LM):\n"
        "    generate_until = loglikelihood = loglikelihood_rolling = None\n"
        "try:\n"
        "    lm_eval.evaluate(lm=Own(), task_dict={})\n"
        "except Exception:\n"
        "    pass\n"
    )
    done = evalcache_command("run", "--replay", "--", sys.executable, "script.py")
    assert (done.returncode, "cache_key()" in done.stderr) == (2, True)


def test_a_wrapper_round_an_sdk_pays_once_and_follows_its_server(own, api_server):
    def say(self, question):
        with openai.OpenAI(base_url=api_server.url, api_key="dummy") as client:
            messages = [{"role": "user", "content": question}]
            reply = client.chat.completions.create(model="m", messages=messages)
        return reply.choices[0].message.content

    cls, api_server.snapshot = own(say), "m-2026-01-01"
    assert run(cls)[0] == run(cls, tag="wrapped")[0] == ["A", "B"]
    assert api_server.take_prompts() == ["Hi", "a", "b"]
    assert "was not cached" in command("pack", "wrapped", "wrapped.zip")[1]
    api_server.snapshot, api_server.answer = "m-2026-02-02", lambda body: "new"
    assert run(cls)[0] == ["new", "new"]


def test_a_wrapper_round_a_built_in_model_computes_once(base, tiny_checkpoint):
    class Wrapper(base):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            if base is ForLighteval:
                self.inner = TransformersModel(harness.local_model(tiny_checkpoint))
            elif base is ForLmEval:
                self.inner = HFLM(str(tiny_checkpoint), device="cpu")
            else:
                where = {"model_path": str(tiny_checkpoint), "device": "cpu", "do_sample": False}
                self.inner = get_model("hf/local", memoize=False, **where)

        def greedy_until(self, docs):
            return self.inner.greedy_until(docs)

        def generate_until(self, requests):
            return self.inner.generate_until(requests)

        async def generate(self, input, tools, tool_choice, config):
            return await self.inner.generate(input, config=config.merge({"max_tokens": 4}))

    (cold, _), (warm, report) = run(Wrapper), run(Wrapper)
    assert cold == warm == run(Wrapper, off=True)[0]
    assert (report["hits"], report["misses"]) == (2, 0)


@pytest.mark.parametrize("word", ["cache_key", "model_version"])
def test_a_named_model_hits_until_its_word_its_config_or_its_checkpoint_changes(own, word):
    state = {"word": "first"}
    members = {"cache_key": lambda self: state["word"]} if word == "cache_key" else {}
    cls, arguments = own(lambda self, question: question, **members), {"timeout": 1}
    arguments["checkpoint"] = "weights.bin"
    Path("weights.bin").write_text("first")

    def hits():
        options = {} if members else {"model_version": state["word"]}
        return run(cls, arguments, **options)[1]["hits"]

    for change in [
        lambda: None,
        lambda: state.update(word="second"),
        lambda: arguments.update(timeout=2),
        lambda: Path("weights.bin").write_text("second"),
    ]:
        change()
        assert (hits(), hits()) == (0, 2)


@pytest.mark.parametrize("where", ["file", "notebook"])
def test_an_edit_to_a_named_model_s_class_misses(base, where):
    def answer(word):
        source = (
            "class Own(Base):\n"
            "    def cache_key(self): return 'same'\n"
            f"    def say(self, question): return {word!r}\n"
        )
        scope = {"Base": base, "__name__": "cell"}
        if where == "file":
            Path("own.py").write_text(source)
            scope = runpy.run_path("own.py", scope)
        else:
            exec(source, scope)
        answers, report = run(scope["Own"])
        return answers[0], report["hits"]

    assert [answer(word) for word in "xxy"] == [("x", 0), ("x", 2), ("y", 0)]


def test_a_subclass_of_a_backend_is_the_user_s_own(tiny_checkpoint):
    class Scaled(HFLM):
        def _model_call(self, *args, **kwargs):
            return super()._model_call(*args, **kwargs) * float(os.environ["SCALE"])

    def outcome(scale, **options):
        with pytest.MonkeyPatch.context() as patch, evalcache.session(**options):
            patch.setenv("SCALE", scale)
            lm = Scaled(str(tiny_checkpoint), device="cpu")
            return lm_eval_runs.evaluate(lm, lm_eval_runs.task(["q"], "multiple_choice"))

    assert outcome("1").responses != outcome("2").responses == outcome("2", off=True).responses
    assert [outcome("2", model_version="2").counts for _ in "12"] == [(0, 3), (3, 0)]


@pytest.mark.parametrize("base", [ForLighteval, ForLmEval])
def test_a_named_model_that_reorders_its_requests_in_place_is_refused(own, base):
    name = "greedy_until" if base is ForLighteval else "generate_until"

    def reversing(self, asked):
        asked.reverse()
        return getattr(base, name)(self, asked)

    with pytest.raises(evalcache.EvalcacheError, match="changed the list"):
        run(own(lambda self, question: question, **{name: reversing}), model_version="1")
