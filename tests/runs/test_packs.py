"""A pack is a stranger's file."""

import json
import random
import zipfile
from pathlib import Path

import pytest
from blake3 import blake3

import evalcache
from evalcache import Model, Store
from evalcache.runs import packs
from tests.support.commands import counts, tree
from tests.support.stores import answer, as_json, command, requests

MODEL = Model("m", weights="checkpoint")


def evaluate(numbers=(0, 1), compute=None, **options):
    with evalcache.session(**options) as session:
        assert Store().get_or_compute(MODEL, requests(numbers), compute) == answer(
            requests(numbers)
        )
    return session.report


def replay(file="../run.zip", **options):
    return evaluate(store="own", sources=[file], replay=True, **options)


@pytest.fixture
def receipt(monkeypatch):
    """Packs a run, and moves to a reviewer's empty folder."""
    Path("checkpoint").mkdir()
    for name in ("config.json", "model.safetensors", "modeling.py", "notes.json"):
        Path("checkpoint", name).write_text("{}")
    evaluate([7], answer)
    report = evaluate(compute=answer, tag="paper")
    status, output = command("pack", "paper", "run.zip")
    assert (status, "holds the run's prompts" in output) == (0, True)
    Path("reviewer").mkdir()
    monkeypatch.chdir("reviewer")
    return report["receipt"]


def repacked(edit, *, reseal):
    with zipfile.ZipFile("../run.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members.pop("manifest.json"))
    edit(members)
    if reseal:
        manifest["files"] = {name: blake3(data).hexdigest() for name, data in members.items()}
    with zipfile.ZipFile("edited.zip", "w") as archive:
        for name, data in (members | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return "edited.zip"


def segment(members):
    return next(name for name in members if name.endswith(".parquet"))


def test_it_holds_the_run_s_rows_and_small_files_and_no_more(receipt):
    names = zipfile.ZipFile("../run.zip").namelist()
    assert [name for name in names if name.startswith("files")] == ["files/0/config.json"]
    assert as_json("merge", "../run.zip", "--store", "own")["added"] == 2


def test_a_replay_takes_the_model_on_the_pack_s_word_and_says_so(receipt, capsys):
    report = replay()
    assert (report["receipt"], report["packs"][0]["matches"]) == (receipt, True)
    assert (report["models"][0]["verified"], "pack's word" in report["warnings"][0]) == (
        False,
        True,
    )
    assert ("the receipt matches" in capsys.readouterr().err, tree(".")) == (True, {})
    assert not replay(numbers=[0])["packs"][0]["matches"]
    assert "DOES NOT MATCH" in capsys.readouterr().err


def test_a_replay_that_asks_for_more_than_the_pack_holds_does_not_match(receipt, capsys):
    with evalcache.session(store="own", sources=["../run.zip"], replay=True) as session:
        Store().get_or_compute(MODEL, requests([0, 1]), None)
        with pytest.raises(evalcache.ReplayMissError):
            Store().get_or_compute(MODEL, requests([2]), None)
    assert (session.report["receipt"], session.report["packs"][0]["matches"]) == (None, False)
    assert "receipt matches" not in capsys.readouterr().err


def test_its_word_counts_only_in_a_replay_and_only_for_files_that_are_not_here(receipt):
    with (
        pytest.raises(evalcache.EvalcacheError, match="neither a local path"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        evaluate(store="own", sources=["../run.zip"])
    Path("checkpoint").mkdir()
    with pytest.raises(evalcache.ReplayMissError):
        replay()
    Path("checkpoint").rmdir()
    Path("checkpoint").symlink_to("../checkpoint")
    assert counts(evaluate(store="own", sources=["../run.zip"])) == (2, 0)


@pytest.mark.parametrize("reseal", [False, True])
@pytest.mark.parametrize(
    "edit",
    [
        lambda members: members.pop(segment(members)),
        lambda members: members.pop("record.json"),
        lambda members: members.update({"record.json": b"[]"}),
        lambda members: members.update(
            {segment(members): bytes(60) + members[segment(members)][60:]}
        ),
        lambda members: members.update({"../escaped.json": b"{}"}),
        lambda members: members.update({"files/0/../../../config.json": b"{}"}),
        lambda members: members.update({"files/0/modeling.py": b"print()"}),
        lambda members: members.update(
            {
                f"format-1/responses/{'0' * 32}/{'0' * 16}/{'0' * 32}.parquet": members.pop(
                    segment(members)
                )
            }
        ),
    ],
)
def test_an_altered_pack_is_refused(receipt, edit, reseal):
    with pytest.raises(evalcache.EvalcacheError, match="not a sound pack"):
        replay(repacked(edit, reseal=reseal))
    assert not Path("../escaped.json").exists()


def test_a_cut_or_flipped_pack_is_refused_or_serves_the_same(receipt):
    whole, rng, refused = Path("../run.zip").read_bytes(), random.Random(0), 0
    for trial in range(200):
        data = bytearray(whole if trial % 4 else whole[: rng.randrange(1, len(whole))])
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        Path("damaged.zip").write_bytes(data)
        try:
            assert replay("damaged.zip")["receipt"] == receipt
        except evalcache.EvalcacheError as error:
            assert "not a sound pack" in str(error)
            refused += 1
    assert refused > 100


def test_a_pack_past_the_limit_is_refused_before_it_is_unpacked(receipt, monkeypatch):
    monkeypatch.setattr(packs, "LARGEST_PACK", 1000)
    monkeypatch.setattr(zipfile.ZipFile, "open", pytest.fail)
    with pytest.raises(evalcache.EvalcacheError, match="past the limit"):
        replay()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: Path("../checkpoint/config.json").write_text("[]"), "has changed or gone"),
        (lambda: [path.unlink() for path in Path("..").rglob("*.parquet")], "lacks 2 responses"),
    ],
)
def test_a_run_that_is_no_longer_whole_is_not_packed(receipt, spoil, message):
    spoil()
    status, output = command("pack", "paper", "again.zip")
    assert (status, message in output, tree(".")) == (2, True, {})
