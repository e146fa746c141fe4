"""A model of the user's own is known by what can be seen of it, in every harness."""

import argparse
import dataclasses

import pytest
from inspect_ai.model import ModelAPI, ModelOutput, get_model, modelapi
from lighteval.models.model_output import ModelResponse
from lm_eval.api.model import LM

import evalcache
from tests.support import harness, inspect_runs, lm_eval_runs
from tests.support.stores import as_json

LIMITS = {"tokens": 8}
CALLS = 0


class Chatty:
    """It keeps a history, a count and a note, and has a setting that it may double."""

    def prepare(self, system="kind", limit=8):
        self.messages, self.limit, self.calls, self.secret = [system], limit, 0, "apple"
        self.options = argparse.Namespace(verbose=False)

    def say(self, question):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.last = question
        self.messages.append(question)
        if question == "never asked":
            self.limit *= 2
            LIMITS["tokens"] *= 2
        parts = self.messages[0], self.limit, LIMITS["tokens"], self.secret, self.options.verbose
        return " ".join(map(str, parts))


class Declared(Chatty):
    def cache_key(self):
        return {"system": self.messages[0]}


class ForLighteval(harness.Echo):
    def __init__(self, **options):
        super().__init__()
        self.prepare(**options)

    def respond(self, doc):
        return ModelResponse(text=[self.say(doc.query)])


class ForLmEval(LM):
    def __init__(self, **options):
        super().__init__()
        self.prepare(**options)

    def generate_until(self, requests):
        return [self.say(request.args[0]) for request in requests]

    loglikelihood = loglikelihood_rolling = None


class ForInspect(ModelAPI):
    def __init__(self, model_name, base_url=None, api_key=None, config=None, **options):
        super().__init__(model_name)
        self.prepare(**options)

    async def generate(self, input, tools, tool_choice, config):
        return ModelOutput.from_content("m", self.say(input[-1].text))


CLASSES = {
    (base, mixin): type(f"{mixin.__name__}{base.__name__}", (mixin, base), {"__module__": __name__})
    for base in (ForLighteval, ForLmEval, ForInspect)
    for mixin in (Chatty, Declared)
}
for each in (Chatty, Declared):
    modelapi(each.__name__.lower())(CLASSES[ForInspect, each])


@pytest.fixture(params=[ForLighteval, ForLmEval, ForInspect])
def build(request):
    """Returns a model's object, and a function that gives its answer and the number of hits."""

    def build(mixin=Chatty, **options):
        with evalcache.session():
            if request.param is ForInspect:
                model = get_model(f"{mixin.__name__.lower()}/m", memoize=False, **options)
            else:
                model = CLASSES[request.param, mixin](**options)

        def ask():
            if request.param is ForLighteval:
                responses, (hits, _) = harness.call(model, [harness.doc("a"), harness.doc("b")])
                return responses[0].text[0], hits
            if request.param is ForLmEval:
                outcome = lm_eval_runs.evaluate(model, lm_eval_runs.task(["a", "b"]))
                return outcome.responses["generate_until"][0][0][0], outcome.counts[0]
            outcome = inspect_runs.evaluate(model, inspect_runs.task(["a", "b"]))
            return outcome.answers[1, 1], outcome.counts[0]

        return getattr(model, "api", model), ask

    return build


def test_what_it_does_to_itself_while_it_answers_does_not_count(build):
    _, ask = build()
    assert [ask(), ask(), build()[1]()] == [("kind 8 8 apple False", hits) for hits in (0, 2, 2)]


@pytest.mark.parametrize("has_answered", [False, True])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda model, _: model.messages.__setitem__(0, "rude"), "rude 8 8 apple False"),
        (lambda model, _: setattr(model, "limit", 16), "kind 16 8 apple False"),
        (lambda _, patch: patch.setitem(LIMITS, "tokens", 16), "kind 8 16 apple False"),
        (lambda model, _: setattr(model, "secret", "pear"), "kind 8 8 pear False"),
        (lambda model, _: setattr(model.options, "verbose", True), "kind 8 8 apple True"),
    ],
)
def test_what_others_do_to_it_counts(build, edit, expected, has_answered, monkeypatch):
    model, ask = build()
    (ask if has_answered else build()[1])()
    edit(model, monkeypatch)
    assert ask() == (expected, 0)


@pytest.mark.parametrize("options", [{"system": "rude"}, {"limit": 16}])
def test_what_it_began_with_counts_though_its_code_may_change_it(build, options):
    first, second = build()[1](), build(**options)[1]()
    assert (first[0] != second[0], second[1]) == (True, 0)


def test_a_cache_key_says_what_counts(build):
    hits = [build(Declared, **options)[1]()[1] for options in ({}, {"limit": 1}, {"system": "x"})]
    assert hits == [0, 2, 0]


@pytest.mark.parametrize("build", [ForLighteval, ForLmEval], indirect=True)
def test_a_model_that_reorders_its_requests_in_place_is_refused(build, monkeypatch):
    def reversing(real):
        return lambda self, asked: asked.reverse() or real(self, asked)

    monkeypatch.setattr(ForLmEval, "generate_until", reversing(ForLmEval.generate_until))
    monkeypatch.setattr(harness.Echo, "greedy_until", reversing(harness.Echo.greedy_until))
    with pytest.raises(evalcache.EvalcacheError, match="changed the list"):
        build()[1]()


@dataclasses.dataclass
class Record:
    tokens: list


def test_a_large_table_of_records_counts_whole_as_one_field(build):
    def hits(last):
        model, ask = build()
        model.table = {f"row {n}": Record([n, 1]) for n in range(500)} | {"last": Record([last])}
        return ask()[1]

    assert [hits(1), hits(1), hits(2)] == [0, 2, 0]
    key = evalcache.Store().to_dataframe().key[0]
    assert len(as_json("show", key)["model_fields"]) < 50


def test_a_model_that_is_slow_to_key_is_told_of_cache_key(build, capfd, monkeypatch):
    monkeypatch.setattr("evalcache.adapters.objects._MANY_FIELDS", 100)
    model, ask = build()
    model.records = [Record([n]) for n in range(100)]
    ask()
    assert "give it a cache_key()" in capfd.readouterr().err
