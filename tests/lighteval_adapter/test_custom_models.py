import argparse
import contextlib
import importlib
import sys
from pathlib import Path

import numpy as np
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


@pytest.mark.parametrize(
    "values",
    [("a", "b"), np.arange(2), np.float32([0.1, 0.2]), ({"t": 0}, {"t": 1}), (["a"], ["b"])],
)
@pytest.mark.parametrize("seen", ["built inside", "built before", "built by a mixin"])
def test_two_models_with_other_arguments_do_not_share_answers(values, seen):
    class Holder:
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
        [response], (hits, _) = call(model, [doc("q")])
        return response.text[0], hits

    first, second = values
    expected = [(str(first), 0), (str(second), 0), (str(first), 1)]
    assert [answer(first), answer(second), answer(first)] == expected


@pytest.mark.parametrize("inside", [True, False])
def test_a_function_that_it_is_given_counts(inside):
    class Applying(Echo):
        def __init__(self, change):
            super().__init__()
            self.change = change

        def respond(self, doc):
            return ModelResponse(text=[self.change(doc.query)])

    def answer(ending):
        with evalcache.session() if inside else contextlib.nullcontext():
            model = Applying(lambda text: text + ending)
        [response], (hits, _) = call(model, [doc("q")])
        return response.text[0], hits

    assert [answer(ending) for ending in "aba"] == [("qa", 0), ("qb", 0), ("qa", 1)]


def test_a_log_that_is_passed_in_is_not_keyed():
    class Logging(Echo):
        def __init__(self, log):
            super().__init__()
            self.log = log

        def respond(self, doc):
            self.log.append(doc.query)
            return super().respond(doc)

    log = []
    with evalcache.session():
        for _ in range(2):
            Logging(log).greedy_until([doc("q")])
    assert log == ["q"]


def answer_from(source, file=None, **names):
    """Define a model as a notebook cell or a script would, and ask it once."""
    scope = {"Echo": Echo, "R": ModelResponse, "__name__": "__main__", **names}
    if file:
        Path(file).write_text(source)
        scope["__file__"] = file = str(Path(file).absolute())
    exec(compile(source, file or "<cell>", "exec"), scope)
    with evalcache.session() as session:
        [response] = scope["M"]().greedy_until([doc("q")])
    return response.text[0], session.report["hits"]


def respond(expression, before=""):
    return f"class M(Echo):\n {before}\n def respond(self, doc):\n  return R(text=[{expression}])\n"


def follows(answer):
    return [answer("a"), answer("a"), answer("b")] == [("a", 0), ("a", 1), ("b", 0)]


@pytest.mark.parametrize(
    "cell",
    [
        respond("'VALUE'"),
        "K = 'VALUE'\n" + respond("K"),
        "K = {'k': 'VALUE'}\n" + respond("K['k']"),
        "def helper(): return 'VALUE'\n" + respond("helper()"),
        respond("self.K", "K = 'VALUE'"),
        respond("self.k", "def __init__(self, k='VALUE'): self.k = k"),
    ],
)
def test_an_edited_notebook_cell_misses(cell):
    assert follows(lambda value: answer_from(cell.replace("VALUE", value)))


@pytest.mark.parametrize(
    ("expression", "wrap"),
    [
        ("G", str),
        ("G.prefix", lambda value: argparse.Namespace(prefix=value, unused=object())),
        ("chr(int(G.weight))", lambda v: torch.nn.PReLU(init=ord(v))),
    ],
)
def test_a_global_that_a_script_s_model_reads_is_keyed(expression, wrap):
    assert follows(lambda value: answer_from(respond(expression), "script.py", G=wrap(value)))


@pytest.mark.parametrize(
    "script",
    [
        "from pack.sub.words import WORD\n" + respond("WORD"),
        "from pack.sub.words import speaker\n" + respond("speaker.say()"),
        "import pack.sub.words\n" + respond("pack.sub.words.Speaker().say()"),
        respond("self.word()", "def word(self):\n  from pack import sub\n  return sub.WORD"),
    ],
)
def test_an_edit_to_another_of_the_user_s_files_misses(script, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("pack/sub").mkdir(parents=True)
    Path("pack/sub/__init__.py").write_text("from .words import WORD")

    def answer(value):
        speaker = f"class Speaker:\n def say(self): return {value!r}\nspeaker = Speaker()"
        Path("pack/sub/words.py").write_text(f"WORD = {value!r}\n{speaker}")
        for name in ("pack", "pack.sub", "pack.sub.words"):
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return answer_from(script, "script.py")

    assert follows(answer)


def test_the_environment_is_not_keyed_and_the_run_says_so(monkeypatch, capsys):
    script = "import os\nLOG = os.environ['LOG']\n" + respond("LOG and 'a'")
    for hits, log in enumerate(["first.log", "second.log"]):
        monkeypatch.setenv("LOG", log)
        assert answer_from(script, "script.py") == ("a", hits)
        assert "reads environment variables" in capsys.readouterr().err
