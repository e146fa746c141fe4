"""A built-in backend hits only while its code, its files and its date are what they were."""

import base64
import datetime
import functools
import hashlib
import importlib
import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from transformers.models.gpt2 import modeling_gpt2
from transformers.utils import chat_template_utils

import evalcache
from evalcache import Model, Request, Store
from evalcache.identity.runtime import version_of, version_of_module
from evalcache.identity.source import edited_source
from tests.adapters.contract.job import HARNESSES, Job, run
from tests.support import lm_eval_runs
from tests.support.commands import OFFLINE, counts, run_ok
from tests.support.stores import command

every_harness = pytest.mark.parametrize("harness", HARNESSES)
NEGATED = "def forward(self, hidden): return -REAL(self, hidden)"


@pytest.fixture
def job(tiny_checkpoint):
    return Job(tiny_checkpoint, ("one", "two"))


@every_harness
@pytest.mark.parametrize("what", ["method", "function", "class"])
def test_the_user_s_patch_of_a_layer_makes_it_their_own_model(harness, job, what, monkeypatch):
    plain, mlp = run(harness, job), modeling_gpt2.GPT2MLP
    forward, attend = mlp.forward, modeling_gpt2.ALL_ATTENTION_FUNCTIONS["sdpa"]

    class Negated(mlp):
        def forward(self, hidden):
            return -forward(self, hidden)

    with monkeypatch.context() as patch:
        if what == "method":
            patch.setattr(mlp, "forward", Negated.forward)
        elif what == "class":
            patch.setattr(modeling_gpt2, "GPT2MLP", Negated)
        else:
            registry = modeling_gpt2.ALL_ATTENTION_FUNCTIONS._local_mapping
            patch.setitem(registry, "sdpa", lambda *a, **k: (-attend(*a, **k)[0], None))
        patched = run(harness, job)
        assert patched.answers == run(harness, job, off=True).answers != plain.answers
        assert (patched.counts, "code of your own" in patched.report["warnings"][0]) == (
            (0, 0),
            True,
        )
        assert [run(harness, job, model_version="1").counts for _ in "12"] == [(0, 2), (2, 0)]
    assert run(harness, job).counts == (2, 0)


def negated(module, inputs, output):
    return -output if isinstance(module, modeling_gpt2.GPT2MLP) else None


def backwards(lm, patch):
    encode = lm.tokenizer.encode
    patch.setattr(lm.tokenizer, "encode", lambda text, **k: encode(text[::-1], **k), raising=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda lm, _: vars(lm.model).update(
            generate=functools.partial(lm.model.generate, repetition_penalty=9.0)
        ),
        lambda lm, _: vars(lm).update(
            _model_generate=functools.partial(lm._model_generate, repetition_penalty=9.0)
        ),
        backwards,
        lambda lm, patch: patch.setattr(type(lm), "max_length", 5),
        lambda _, patch: patch.setattr(modeling_gpt2.GPT2MLP, "forward", torch.nn.Identity.forward),
        lambda _, patch: patch.setattr(
            torch.nn.functional, "log_softmax", torch.nn.functional.softmax
        ),
        lambda _, patch: patch.setitem(torch.nn.modules.module._global_forward_hooks, -1, negated),
        lambda _, patch: patch.setattr(torch, "addmm", lambda bias, x, w: bias - x @ w),
    ],
    ids=[
        "a partial on the network",
        "a partial on the backend",
        "the tokenizer",
        "a constant for a property",
        "another layer's method",
        "another function of torch",
        "a global hook",
        "an operator",
    ],
)
def test_other_ways_to_patch_a_model_miss_too(change, tiny_checkpoint, monkeypatch):
    from lm_eval.models.huggingface import HFLM

    tasks = [lm_eval_runs.task(["question"], kind) for kind in lm_eval_runs.KINDS[:2]]
    with evalcache.session():
        lm = HFLM(str(tiny_checkpoint), device="cpu")
    plain = lm_eval_runs.evaluate(lm, *tasks)
    change(lm, monkeypatch)
    uncached = lm_eval_runs.evaluate(lm, *tasks, stock=True)
    assert lm_eval_runs.evaluate(lm, *tasks).responses == uncached.responses != plain.responses


def test_a_patch_of_a_backend_s_sdk_leaves_its_calls_cached_as_they_are_sent(
    api_server, monkeypatch
):
    import litellm

    job, real = Job(api_server.url, ("one",)), litellm.completion
    run("lighteval", job)
    other = [{"role": "user", "content": "think"}]
    monkeypatch.setattr(litellm, "completion", lambda **call: real(**call | {"messages": other}))
    assert [run("lighteval", job).answers for _ in "12"] == [[("one", "THINK")]] * 2
    assert api_server.take_prompts() == ["one", "think"]


def test_the_user_s_patch_of_a_lighteval_backend_makes_it_their_own_model(job, monkeypatch):
    from lighteval.models.model_output import ModelResponse
    from lighteval.models.transformers.transformers_model import TransformersModel

    run("lighteval", job)
    monkeypatch.setattr(
        TransformersModel, "greedy_until", lambda self, docs: [ModelResponse(text=["x"])] * 2
    )
    assert run("lighteval", job).answers == [("one", "x"), ("two", "x")]


@every_harness
def test_an_installed_package_s_patch_is_keyed_by_its_version(harness, job, monkeypatch):
    site = Path("site-packages").absolute()
    (site / "fast_kernels-0.dist-info").mkdir(parents=True)
    (site / "fast_kernels.py").write_text(NEGATED)
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "fast_kernels", raising=False)

    def hits(version):
        metadata = f"Name: fast_kernels\nVersion: {version}\n"
        (site / "fast_kernels-0.dist-info/METADATA").write_text(metadata)
        version_of.cache_clear()
        version_of_module.cache_clear()
        return run(harness, job).counts[0]

    hits("1")
    kernels = importlib.import_module("fast_kernels")
    kernels.REAL = modeling_gpt2.GPT2MLP.forward
    monkeypatch.setattr(modeling_gpt2.GPT2MLP, "forward", kernels.forward)
    assert [hits(version) for version in "112"] == [0, 2, 0]


def test_an_edit_to_a_harness_that_runs_from_a_clone_misses(tiny_checkpoint):
    installed = Path(importlib.util.find_spec("lm_eval").origin).parent
    shutil.copytree(installed, "clone/lm_eval", ignore=lambda at, names: {"tasks"} & set(names))
    (tasks := Path("clone/lm_eval/tasks")).mkdir()
    for file in installed.glob("tasks/*.py"):
        shutil.copy(file, tasks)
    Path("words.jsonl").write_text('{"first": "one", "second": "two"}')
    task = {"task": "words", "dataset_path": "json", "test_split": "train"}
    task |= {"dataset_kwargs": {"data_files": "words.jsonl"}, "output_type": "loglikelihood"}
    Path("words.yaml").write_text(
        json.dumps(task | {"doc_to_text": "first", "doc_to_target": "second"})
    )
    model = ["--model_args", f"pretrained={tiny_checkpoint}", "--device", "cpu"]

    def after_editing(name, *flags):
        with Path("clone/lm_eval", name).open("a") as file:
            file.write("\nEDITED = True\n")
        variables = {"PYTHONPATH": f"{OFFLINE}:{Path('clone').absolute()}"}
        return run_ok("lm_eval", *model, "--tasks", "words.yaml", env=variables, flags=flags)

    assert [counts(after_editing("tasks/__init__.py")) for _ in "12"] == [(0, 1), (1, 0)]
    assert after_editing("utils.py")["reasons"] == {"the source of lm_eval changed": 1}


def test_only_the_edited_files_of_an_installed_package_count(monkeypatch):
    site, text = Path("site-packages").absolute(), b"LIMIT = 1"
    (site / "some_harness").mkdir(parents=True)
    (site / "some_harness-1.dist-info").mkdir()
    sha256 = hashlib.sha256(text).digest()
    line = f"some_harness/__init__.py,sha256={base64.urlsafe_b64encode(sha256)[:-1].decode()},9"
    (site / "some_harness-1.dist-info/RECORD").write_text(line)
    os.utime(site / "some_harness-1.dist-info/RECORD", (0, 0))
    monkeypatch.syspath_prepend(site)
    found = []
    for content in (text, b"LIMIT = 2", b"LIMIT = 3"):
        (site / "some_harness/__init__.py").write_bytes(content)
        found.append(edited_source.__wrapped__("some_harness", "tasks"))
    assert found[0] is None
    assert len(set(found)) == 3


@pytest.mark.parametrize("edit", ["through the link", "in place of the link", "a new file"])
def test_an_edit_in_the_hub_s_cache_misses(edit, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repo = Path("hub/models--org--model")
    snapshot = repo / "snapshots" / ("a" * 40)
    for folder in (snapshot, repo / "blobs", repo / "refs"):
        folder.mkdir(parents=True)
    (repo / "refs/main").write_text("a" * 40)

    def download(name, content, blob):
        (repo / "blobs" / blob).write_bytes(content)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")

    def stored():
        return Store().get(Model("m", weights="org/model"), [Request("q")])

    download("config.json", b"{}", hashlib.sha1(b"blob 2\0{}").hexdigest())
    Store().put(Model("m", weights="org/model"), [Request("q")], ["answer"])
    download("model.safetensors", b"weights", hashlib.sha256(b"weights").hexdigest())
    assert stored() == ["answer"]
    if edit == "in place of the link":
        (snapshot / "config.json").unlink()
    (snapshot / ("generation_config.json" if edit == "a new file" else "config.json")).write_text(
        '{"n_layer": 1}'
    )
    assert stored() == [None]


@every_harness
def test_a_template_that_prints_the_date_misses_on_another_day_and_replays(
    harness, job, monkeypatch
):
    folder = Path(shutil.copytree(job.model, "dated")).absolute()
    template = "{{ strftime_now('%d %B') }} {{ messages[-1].content }}{{ strftime_now('%d') }}"
    (folder / "chat_template.jinja").write_text(template)
    real = lm_eval_runs.hf
    monkeypatch.setattr(
        "tests.adapters.contract.with_lm_eval.hf",
        lambda at: real(at) | {"apply_chat_template": True},
    )

    def on(day, **options):
        class Clock(datetime.datetime):
            @classmethod
            def now(cls):
                return datetime.datetime(2026, 3, day, 9, 0, len(options))

        monkeypatch.setattr(chat_template_utils, "datetime", Clock)
        return run(harness, job.but(model=folder), **options)

    first = on(1, tag="first")
    assert on(1).counts == (2, 0)
    assert on(2, replay=True).report["receipt"] == first.report["receipt"]
    second = on(2)
    assert (second.counts, second.answers) == ((0, 2), on(2, off=True).answers)
    assert command("pack", "first", "first.zip")[0] == 0
    assert on(3, replay=True, sources=["first.zip"]).report["packs"][0]["matches"]


def test_lm_eval_s_stop_words_are_keyed_as_the_model_gets_them(api_server):
    api_server.answer = lambda body: repr(body["stop"])

    def outcome(**arguments):
        model = lm_eval_runs.chat_api(api_server.url, **arguments)
        return lm_eval_runs.evaluate(model, lm_eval_runs.task(["q"]))

    outcomes = [outcome(eos_string="</s>", num_concurrent=number) for number in (1, 2, 3, 1)]
    assert [each.counts[0] for each in outcomes] == [0, 0, 1, 1]
    assert ["</s>" in str(each.responses) for each in outcomes] == [True, False, False, True]
    assert [outcome(num_concurrent=number).counts[0] for number in (1, 2)] == [0, 1]
