import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import evalcache
from evalcache import Model, Store
from evalcache.identity import files
from tests.support.commands import tree
from tests.support.stores import requests


def shares_answers(first, second, change=lambda: None, **options):
    with evalcache.session(**options):
        Store().put(first, requests([0]), ["stored"])
        change()
        return Store().get(second, requests([0])) == ["stored"]


def configured(**config):
    return Model("m", config=config)


@pytest.fixture
def folder():
    Path("checkpoint").mkdir()
    Path("checkpoint/config.json").write_text("{}")
    Path("checkpoint/model.safetensors").write_bytes(b"weights")
    return Path("checkpoint")


@pytest.mark.parametrize(
    "name",
    ["temperature", "never_heard_of", "max_new_tokens", "eos_token", "stop_tokens", "answer_key"],
)
def test_any_other_setting_is_keyed(name):
    assert not shares_answers(configured(**{name: "a"}), configured(**{name: "b"}))


@pytest.mark.parametrize("name", ["api_key", "hf_token", "timeout", "cache_dir", "batch_size"])
def test_secrets_operations_and_execution_are_not_keyed(name):
    assert shares_answers(configured(**{name: "a"}), configured(**{name: "b"}))


def test_strict_keys_execution_and_nothing_more():
    assert not shares_answers(configured(batch_size=1), configured(batch_size=2), strict=True)
    assert shares_answers(configured(timeout=1), configured(timeout=2), strict=True)


def test_a_url_is_keyed_without_its_credentials():
    url = "http://user:{0}@127.0.0.1:{1}/v1?api-key={0}&mode=x"
    first = configured(url=url.format("old", 1))
    assert shares_answers(first, configured(url=url.format("new", 1)))
    assert not shares_answers(first, configured(url=url.format("old", 2)))


def test_no_secret_reaches_the_store_or_the_report(capsys):
    import pyarrow.parquet as pq

    from evalcache.store.segment import Segment

    secret = "s3cr3t-value"
    config = {
        "api_key": secret,
        "headers": {"Authorization": secret, "X-Unusual": secret},
        "base_url": f"https://u:{secret}@127.0.0.1/{secret}?key={secret}",
        "odd_name_for_a_password_field": secret,
    }
    model = Model(f"https://u:{secret}@127.0.0.1/m", config=config)
    with evalcache.session(report="report.json"):
        Store().get_or_compute(model, requests([0]), lambda asked: ["a"])
    [segment] = Path("store").rglob("*.parquet")
    decoded = [Segment(segment).footer.about, str(pq.read_table(segment).to_pylist()).encode()]
    assert b"config.base_url" in decoded[0]
    for data in [*tree(".").values(), *decoded, capsys.readouterr().err.encode()]:
        assert secret.encode() not in data


def test_a_version_tells_two_models_of_one_name_apart():
    assert not shares_answers(Model("m", version="1"), Model("m", version="2"))


def test_a_folder_is_known_by_content_not_by_place(folder):
    shutil.copytree(folder, "moved")
    assert shares_answers(Model("a", weights=folder), Model("b", weights="moved"))


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        ("model.safetensors", True),
        ("tokenizer.json", True),
        ("chat_template.jinja", True),
        ("code/modeling.py", True),
        ("optimizer_config.py", True),
        ("optimizer.pt", False),
        ("train.log", False),
        ("checkpoint-500/model.safetensors", False),
        ("0b3045db2bf0b049/t|0/3d388c80def9119f/GENERATIVE.parquet", False),
        ("results/m/results_2026-01-01T00-00-00.json", False),
    ],
)
def test_which_files_of_a_folder_count(folder, name, matters):
    def write():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"changed")

    model = Model("m", weights=folder)
    assert shares_answers(model, model, write) != matters


def test_a_rewrite_that_keeps_size_and_mtime_is_noticed(folder, monkeypatch):
    monkeypatch.setattr(files, "SETTLE_NS", 0)
    weights = folder / "model.safetensors"
    before = weights.stat()

    def rewrite():
        while weights.stat().st_ctime_ns == before.st_ctime_ns:
            weights.write_bytes(b"Weights")
            os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))

    model = Model("m", weights=folder)
    assert not shares_answers(model, model, rewrite)


@pytest.mark.parametrize(("settle_ns", "read_again"), [(0, False), (10**12, True)])
def test_only_settled_files_are_remembered(folder, monkeypatch, settle_ns, read_again):
    monkeypatch.setattr(files, "SETTLE_NS", settle_ns)
    first = files.FileDigests(Path("notes")).of_path(folder)
    opened, real_open = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: opened.append(path.name) or real_open(path, *a, **k)
    )
    assert files.FileDigests(Path("notes")).of_path(folder) == first
    assert ("model.safetensors" in opened) == read_again


def test_a_damaged_note_is_not_believed(folder, monkeypatch):
    monkeypatch.setattr(files, "SETTLE_NS", 0)
    first = files.FileDigests(Path("notes")).of_path(folder)
    for note in Path("notes").iterdir():
        note.write_text("x" + note.read_text()[1:])
    assert files.FileDigests(Path("notes")).of_path(folder) == first


def test_an_adapter_follows_its_base(folder):
    Path("adapter").mkdir()
    config = {"base_model_name_or_path": str(folder)}
    Path("adapter/adapter_config.json").write_text(json.dumps(config))
    model = Model("m", weights="adapter")
    assert shares_answers(model, model)
    assert not shares_answers(model, model, lambda: (folder / "config.json").write_text("[]"))


def test_a_hub_model_is_its_commit_and_works_offline(monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("hub").absolute()))
    repo = Path("hub/models--org--model")

    def point_main_at(commit):
        (repo / "snapshots" / commit).mkdir(parents=True)
        (repo / "snapshots" / commit / "config.json").write_text("{}")
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(commit)

    point_main_at("a" * 40)
    model = Model("m", weights="org/model")
    assert shares_answers(model, model)
    assert not shares_answers(model, model, lambda: point_main_at("b" * 40))
    with pytest.raises(evalcache.EvalcacheError, match="neither a local path nor a Hub model"):
        Store().get(Model("m", weights="org/absent"), [])


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net[0].weight.data[0, 0].add_(1e-3),
        lambda net: net[1].running_mean.add_(1),
        lambda net: net.bfloat16(),
        lambda net: net.train(),
        lambda net: net.register_forward_hook(lambda module, inputs, output: -output),
    ],
)
def test_a_model_in_memory_is_its_tensors_and_settings(change):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
    model = Model("m", weights=net)
    assert shares_answers(model, model)
    assert not shares_answers(model, model, lambda: change(net))


def test_a_schema_s_properties_are_not_taken_for_secrets():
    first, second = (
        configured(schema={name: {"type": "string"}}) for name in ("password", "token")
    )
    assert not shares_answers(first, second)


def test_a_layer_s_code_counts():
    def network(expression):
        scope = {"torch": torch, "__name__": "__main__"}
        exec(f"class Layer(torch.nn.Module):\n def forward(self, x): return {expression}", scope)
        return Model("m", weights=scope["Layer"]())

    assert shares_answers(network("x"), network("x"))
    assert not shares_answers(network("x"), network("-x"))
