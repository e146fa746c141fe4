import sys
from pathlib import Path

import pytest
import torch
from lighteval.models.custom.custom_model import CustomModelConfig
from lighteval.models.model_output import ModelResponse

import evalcache
from tests.support.checkpoints import change_one_weight, save_tiny_model
from tests.support.harness import Echo, call, doc, evaluate, task

MODEL_FILE = """
from pathlib import Path

import torch
from lighteval.models.model_output import ModelResponse

import wording
from tests.support import harness

ENDING = {ending!r}


class Mine(harness.Echo):
    def __init__(self, config):
        super().__init__(config)
        Path("loaded").touch()
        {setup}

    def respond(self, doc):
        return ModelResponse(text=[wording.START + ENDING])
"""


@pytest.fixture
def from_file(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def run(start="a", ending="b", setup="", name="mine", file="model.py", **options):
        Path("wording.py").write_text(f"START = {start!r}")
        sys.modules.pop("wording", None)
        Path(file).write_text(MODEL_FILE.format(ending=ending, setup=setup))
        Path("loaded").unlink(missing_ok=True)
        config = CustomModelConfig(model_name=name, model_definition_file_path=file)
        outcome = evaluate(config, task({"test": ["q"]}), **options)
        return outcome.answers[0][1][0], outcome.report["hits"], Path("loaded").exists()

    return run


def test_a_custom_model_follows_its_source_and_loads_only_to_compute(from_file):
    assert from_file() == ("ab", 0, True)
    assert from_file(file="renamed.py") == ("ab", 1, False)
    assert from_file(ending="c") == ("ac", 0, True)
    assert from_file(start="z") == ("zb", 0, True)
    assert from_file(model_version="2") == ("ab", 0, True)


def test_weights_that_a_custom_model_loads_by_itself_are_noticed(from_file):
    setup = "self.net = torch.nn.Linear(1, 1); self.net.load_state_dict(torch.load('w.pt'))"

    def train():
        torch.save(torch.nn.Linear(1, 1).state_dict(), "w.pt")

    train()
    assert [from_file(setup=setup)[1] for _ in range(2)] == [0, 1]
    train()
    assert from_file(setup=setup)[1] == 0
    vouched = [from_file(setup=setup, model_version="1")[1:] for _ in range(2)]
    assert vouched == [(0, True), (1, False)]


def test_a_checkpoint_that_a_custom_model_names_is_followed(from_file):
    folder = save_tiny_model(Path("checkpoint"))
    assert [from_file(name="checkpoint")[1] for _ in range(2)] == [0, 1]
    change_one_weight(folder)
    assert from_file(name="checkpoint")[1] == 0


class Prefixing(Echo):
    def __init__(self, prefix):
        super().__init__()
        self.prefix = prefix
        self.calls = 0

    def respond(self, doc):
        self.calls += 1
        return ModelResponse(text=[self.prefix + doc.query])


def test_constructor_arguments_and_later_assignments_are_keyed_but_counters_are_not():
    with evalcache.session() as session:
        model, other = Prefixing("a"), Prefixing("b")
        answers = [each.greedy_until([doc("q")])[0].text for each in (model, model, other)]
        model.prefix = "c"
        answers.append(model.greedy_until([doc("q")])[0].text)
    assert answers == [["aq"], ["aq"], ["bq"], ["cq"]]
    assert session.report["hits"] == 1


def test_a_model_may_keep_a_cache_attribute_of_its_own():
    class Memoising(Echo):
        def __init__(self):
            super().__init__()
            self._cache = {"q": "Q"}

        def respond(self, doc):
            return ModelResponse(text=[self._cache[doc.query]])

    assert evaluate(Memoising(), task({"test": ["q"]})).scores["em"] == 1


def test_a_class_from_a_notebook_cell_follows_its_code():
    def answer(text, constant):
        cell = (
            f"K = {constant!r}\nclass M(Echo):\n def respond(s, d): return R(text=[{text!r} + K])"
        )
        namespace = {"Echo": Echo, "R": ModelResponse, "__name__": "__main__"}
        exec(cell, namespace)
        [response], (hits, _) = call(namespace["M"](), [doc("q")])
        return response.text[0], hits

    asked = [answer("a", "1"), answer("a", "1"), answer("b", "1"), answer("a", "2")]
    assert asked == [("a1", 0), ("a1", 1), ("b1", 0), ("a2", 0)]
