"""lighteval models that the user has written."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from lighteval.models.custom.custom_model import CustomModelConfig
from lighteval.models.model_output import ModelResponse

import evalcache
from tests.support.checkpoints import change_one_weight, save_tiny_model
from tests.support.harness import Echo, call, doc, evaluate, task

MODEL_FILE = """
from pathlib import Path

from lighteval.models.model_output import ModelResponse

from tests.support import harness

ENDING = {ending!r}


class Mine(harness.Echo):
    cache_key = None

    def __init__(self, config):
        super().__init__(config)
        Path("loaded").touch()

    def respond(self, doc):
        return ModelResponse(text=[ENDING])
"""


def from_file(ending="a", name="mine", file="model.py", model_version="1"):
    """Returns the answer, the number of hits, and whether the model was loaded."""
    Path(file).write_text(MODEL_FILE.format(ending=ending))
    Path("loaded").unlink(missing_ok=True)
    config = CustomModelConfig(model_name=name, model_definition_file_path=file)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        outcome = evaluate(config, task({"test": ["q"]}), model_version=model_version)
    return outcome.answers[0][1][0], outcome.report["hits"], Path("loaded").exists()


def test_a_custom_model_follows_its_source_and_loads_only_to_compute():
    assert from_file() == ("a", 0, True)
    assert from_file(file="renamed.py") == ("a", 1, False)
    assert from_file(ending="b") == ("b", 0, True)
    assert from_file(model_version="2") == ("a", 0, True)
    assert [from_file(model_version=None) for _ in "12"] == [("a", 0, True)] * 2


def test_a_checkpoint_that_a_custom_model_names_is_followed():
    folder = save_tiny_model(Path("checkpoint"))
    assert [from_file(name="checkpoint")[1] for _ in range(2)] == [0, 1]
    change_one_weight(folder)
    assert from_file(name="checkpoint")[1] == 0


def test_a_model_may_keep_a_cache_attribute_of_its_own():
    class Memoising(Echo):
        def __init__(self):
            super().__init__()
            self._cache = {"q": "Q"}

        def respond(self, doc):
            return ModelResponse(text=[self._cache[doc.query]])

    assert evaluate(Memoising(), task({"test": ["q"]})).scores["em"] == 1


@pytest.mark.parametrize(
    "values",
    [("a", "b"), np.arange(2), np.float32([0.1, 0.2]), ({"t": 0}, {"t": 1}), (["a"], ["b"])],
)
@pytest.mark.parametrize("seen", ["built inside", "built before", "built by a mixin"])
def test_two_models_with_other_arguments_do_not_share_answers(values, seen):
    class Holder:
        cache_key = None

        def __init__(self, setting):
            self.setting = setting

        def respond(self, doc):
            return ModelResponse(text=[str(self.setting)])

    class Mixed(Holder, Echo):
        pass

    class Direct(Mixed):
        def __init__(self, setting):
            super().__init__(setting)

    def answer(value):
        kind = Mixed if seen == "built by a mixin" else Direct
        with contextlib.nullcontext() if seen == "built before" else evalcache.session():
            model = kind(value)
        [response], (hits, _) = call(model, [doc("q")], model_version="1")
        return response.text[0], hits

    first, second = values
    expected = [(str(first), 0), (str(second), 0), (str(first), 1)]
    assert [answer(first), answer(second), answer(first)] == expected


def answer_from(source):
    """Define a model as a notebook cell would, and ask it once."""
    scope = {"Echo": Echo, "R": ModelResponse, "__name__": "__main__"}
    exec(compile(source, "<cell>", "exec"), scope)
    with evalcache.session() as session:
        [response] = scope["M"]().greedy_until([doc("q")])
    return response.text[0], session.report["hits"]


def respond(expression, before=""):
    return f"class M(Echo):\n {before}\n def respond(self, doc):\n  return R(text=[{expression}])\n"


@pytest.mark.parametrize(
    "cell",
    [
        respond("'VALUE'"),
        respond("self.K", "K = 'VALUE'"),
        respond("self.k", "def __init__(self, k='VALUE'): self.k = k"),
    ],
)
@pytest.mark.parametrize("main_file", [None, __file__], ids=["notebook", "exec in a script"])
def test_an_edited_notebook_cell_misses(cell, main_file, monkeypatch):
    monkeypatch.setattr("__main__.__file__", main_file, raising=False)
    answers = [answer_from(cell.replace("VALUE", value)) for value in "aab"]
    assert answers == [("a", 0), ("a", 1), ("b", 0)]
