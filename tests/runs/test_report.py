"""What `evalcache report` puts on its page, and packs as runs."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from blake3 import blake3

import evalcache
from evalcache import Model, Request, Store
from evalcache.runs.page import table
from evalcache.runs.page.charts import Axis
from evalcache.runs.refusals import refusal_in
from evalcache.runs.score_statistics import interval_of_mean
from tests.support.commands import ROOT
from tests.support.reports import PAGE, data, edit_record, record, rows, text, write_page
from tests.support.stores import as_json, command


def samples():
    return [[reply and reply["samples"] for reply in row["replies"]] for row in rows()]


def write_scores(file, scores):
    Path(file).write_text(
        "question,acc\n" + "".join(f"{q},{s}\n" for q, s in scores.items()), "utf-8-sig"
    )
    return file


def test_three_runs_are_lined_up_by_content():
    record("a", {"cats": "purr", "dogs": "bark"})
    record("b", {"owls": "hoot", "dogs": "woof"})
    record("c", {"dogs": "bark", "owls": "hunt", "cats": "purr"})
    assert "Wrote 3 runs and 3 questions" in write_page("a", "b", "c")
    assert samples() == [
        [["purr"], None, ["purr"]],
        [["bark"], ["woof"], ["bark"]],
        [None, ["hoot"], ["hunt"]],
    ]
    changed = [[bool(r and r.get("changed")) for r in row["replies"]] for row in rows()]
    assert changed == [[False] * 3, [False, True, False], [False, False, True]]


def test_with_no_run_it_shows_the_latest_even_if_all_of_it_hit():
    record("old", {"q": "a"}, model="m")
    latest = record("new", {"q": "a"}, model="m")
    assert as_json("report", "--out", PAGE)["runs"] == [latest["run"]]
    write_page("old", "new")
    assert "same answers as old" in text()


def test_the_overview_says_why_a_run_missed_and_how_it_differs():
    record("old", {"q": "a"}, model="m", config={"top_k": 1})
    report = record("new", {"q": "b"}, model="m", config={"top_k": 2})
    edit_record(report, uncached=[{"host": "example.test", "calls": 3}])
    write_page("old", "new")
    for expected in (
        report["receipt"],
        "1 miss: top_k: 1 -> 2",
        "Differs in top_k: 1 \u2192 2",
        "identified by its name and settings",
        "Uncached host: example.test, calls: 3",
    ):
        assert expected in text()
    assert "Ignored" not in text()


def test_a_record_of_an_earlier_release_shows():
    report = record("old", {"q": "a"})
    file = Path("store/format-1/runs", f"{report['run']}.json")
    old = json.loads(file.read_text())
    for fields in (old, old["saved"], old["options"], *old["models"]):
        for name in ("spent", "dollars", "repeat", "score_files", "borrowed", "identified"):
            fields.pop(name, None)
    file.write_text(json.dumps(old))
    write_page("old")
    assert samples() == [[["a"]]]
    assert "not recorded" in text()


def test_a_record_that_lists_no_responses_says_so():
    shutil.copytree(ROOT / "tests/frozen/version-1", "store")
    status, output = command("report")
    assert (status, "from an earlier release" in output) == (2, True)


def test_samples_are_paired_by_their_order_and_share_a_row():
    for tag, draw in (("a", 0), ("b", 5)):
        with evalcache.session(tag=tag):
            Store().get_or_compute(
                Model("m"), [Request("q")] * 2, lambda _, t=tag: ["x", t], draw=draw
            )
    write_page("a", "b")
    assert samples() == [[["x", "a"], ["x", "b"]]]
    assert [as_json("diff", "a", "b")[name] for name in ("paired", "changed")] == [2, 1]


def test_only_a_change_of_the_likeliest_choice_counts_as_changed():
    asked = [Request(q, choices=[c], method="loglikelihood") for q in ("p", "q", "") for c in "AB"]
    logprobs = {"a": [-1, -2, -1, -2, -1, -2], "b": [-1.5, -2, float("-inf"), -2, -1, -3]}
    for tag, values in logprobs.items():
        with evalcache.session(tag=tag):
            by_request = dict(zip(map(repr, asked), values, strict=True))
            Store().get_or_compute(
                Model(tag), asked, lambda some, v=by_request: [(v[repr(r)], False) for r in some]
            )
    write_page("a", "b")
    found = {
        (row["prompts"][0][0][1], *row["choices"]): (reply["logprobs"], "changed" in reply)
        for row in rows()
        for reply in row["replies"][1:]
    }
    assert found == {
        ("p", "A", "B"): ([-1.5, -2], False),
        ("q", "A", "B"): ([None, -2], True),
        # Texts that are scored with no context have nothing to do with each other.
        ("", "A"): ([-1], False),
        ("", "B"): ([-3], True),
    }


def test_past_its_size_the_page_keeps_changed_answers_and_says_what_it_left_out(monkeypatch):
    monkeypatch.setattr(table, "LARGEST_DATA", 12_000)
    answers = {f"{number:02} {'word ' * 200}": "same" for number in range(30)}
    record("a", answers)
    record("b", answers | dict.fromkeys(list(answers)[-4:], "other"))
    output = write_page("a", "b")
    kept = samples()
    assert 4 < len(kept) < 12 and kept[-4:] == [[["same"], ["other"]]] * 4
    assert len(data()["paragraphs"]) == len(kept)
    assert f"leaves out {30 - len(kept)} of 30 questions, none of them changed" in text()
    assert f"no room for {30 - len(kept)} more questions" in output


def test_a_table_s_scores_are_found_inside_the_prompts():
    for tag in "ab":
        record(tag, {f"Q: {q}?\nA:": tag for q in ("why cats purr", "how dogs bark")})
    first = write_scores("a.csv", {"why cats purr": 1, "how dogs bark": 0, "where eels go": 0})
    second = write_scores("b.csv", {" how\u00a0dogs bark": 1, "why cats purr": 1})
    write_page("a", "b", "--scores", first, second)
    assert [[reply["scores"]["acc"] for reply in row["replies"]] for row in rows()] == [
        [0, 1],
        [1, 1],
    ]
    assert "a, 1 could not be matched to a prompt, such as that of 'where eels go'" in text()
    assert "2 questions, 2 shared" in text() and "+0.500" in text()


def test_scores_stay_paired_when_the_template_is_edited():
    topics = ["why cats purr", "how dogs bark", "when owls hunt"]
    for tag, template in (("a", "Say {}"), ("b", "Tell me {}")):
        prompts = list(map(template.format, topics))
        record(tag, dict.fromkeys(prompts, tag), model="m")
        details = [{"doc": {"query": p}, "metric": {"em": tag in p.split()[-1]}} for p in prompts]
        Path(f"{tag}.jsonl").write_text("\n".join(map(json.dumps, details)))
    scores = as_json("diff", "a", "b", "--scores", "a.jsonl", "b.jsonl")["scores"]
    assert (scores["questions"], scores["metrics"][0]["first"]) == (3, pytest.approx(1 / 3))


def test_noted_score_files_need_no_option_and_may_be_gone():
    for tag, score in (("a", 0), ("b", 1)):
        Path(tag).mkdir()
        file = write_scores(f"{tag}/t.csv", {"q": score})
        edit_record(record(tag, {"q": tag}), score_files=[str(Path(file).resolve())])
    assert as_json("diff", "a", "b")["scores"]["metrics"][0]["difference"] == 1
    shutil.rmtree("b")
    assert "Run b lacks the scores of 1 of its 1 tasks" in write_page("a", "b")
    assert "There are no scores for b" in text()


def test_repeats_are_one_group_with_its_spread():
    questions = ["one", "two", "three", "four"]
    files = []
    for repeat, right in enumerate((1, 2, 3, 4), 1):
        sampling = {"model": "m" if repeat < 4 else "n", "config": {"temperature": 1}}
        record(f"r{repeat}", dict.fromkeys(questions, f"x{repeat}"), repeat=repeat, **sampling)
        scores = {question: int(n < right) for n, question in enumerate(questions)}
        files.append(write_scores(f"{repeat}.csv", scores))
    write_page("r1", "r2", "r3", "r4", "--scores", *files)
    assert "r1 r2 r3 3 repeats, 0.250 to 0.750, SD 0.250 0.500" in text()
    assert "r4 1.000 0.510 to 1.000 +0.500" in text()
    assert samples() == [[["x1"], ["x2"], ["x3"], ["x4"]]] * 4
    assert as_json("diff", "r1", "r2")["prompts"] == []


def test_diff_takes_one_task_and_lists_all_changes():
    for tag in "ab":
        with evalcache.session(tag=tag):
            asked = [Request(f"q{n}", task=task) for task in ("s|0", "t") for n in range(12)]
            Store().get_or_compute(Model(tag), asked, lambda some, t=tag: [t] * len(some))
    assert as_json("diff", "a", "b", "--task", "s")["changed"] == 12
    assert "and 14 more; --all lists them all" in command("diff", "a", "b")[1]
    assert command("diff", "a", "b", "--all")[1].count(": q") == 24
    write_page("a", "b", "--task", "t")
    assert [row["task"] for row in rows()] == ["t"] * 12


def test_a_pack_is_a_run_and_needs_no_store():
    for tag in "ab":
        report = record(tag, {"q": tag})
        edit_record(report, score_files=["/home/author/samples.jsonl"])
        assert command("pack", tag, f"{tag}.zip")[0] == 0
    shutil.rmtree("store")
    assert b"/home/author" not in zipfile.ZipFile("b.zip").read("record.json")
    write_page("a.zip", "b.zip")
    assert (data()["runs"], samples()) == (["a.zip", "b.zip"], [[["a"], ["b"]]])
    assert as_json("diff", "a.zip", "b.zip")["changed"] == 1
    assert [run["receipt"] for run in as_json("runs", "b.zip")["runs"]] == [report["receipt"]]
    assert as_json("export", "rows.jsonl", "--run", "b.zip")["rows"] == 1
    assert json.loads(Path("rows.jsonl").read_text())["response"] == "b"


def test_a_file_with_a_tag_s_name_is_not_taken_for_a_pack():
    record("paper", {"q": "a"})
    Path("paper").write_text("notes")
    assert "Wrote 1 run" in write_page("paper")


@pytest.mark.parametrize(
    "fields", [{"time": "noon"}, {"time": 1e300}, {"command": [1]}, {"spent": {"dollars": "1"}}]
)
def test_a_pack_with_an_odd_record_is_refused_in_a_sentence(fields):
    record("a", {"q": "a"})
    command("pack", "a", "a.zip")
    with zipfile.ZipFile("a.zip") as sound, zipfile.ZipFile("odd.zip", "w") as odd:
        members = {name: sound.read(name) for name in sound.namelist()}
        members["record.json"] = json.dumps(json.loads(members["record.json"]) | fields).encode()
        manifest = json.loads(members["manifest.json"])
        manifest["files"]["record.json"] = blake3(members["record.json"]).hexdigest()
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            odd.writestr(name, content)
    status, output = command("report", "odd.zip")
    assert (status, "is not a sound pack" in output) == (2, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("report a --out a.zip", "ends in .html"),
        ("report a a --scores x.csv", "1 path for 2 runs"),
        ("report gone.zip", "There is no pack at gone.zip"),
        ("report z", "No run has the id, tag or receipt z"),
        ("diff a a --task s", "No run has the task s. They have: t"),
        ("pack a.zip b.zip", "a pack already"),
    ],
)
def test_a_mistake_is_named(words, message):
    record("a", {"q": "a"})
    command("pack", "a", "a.zip")
    status, output = command(*words.split())
    assert (status, message in output) == (2, True), output


def test_open_starts_the_user_s_browser(monkeypatch):
    opened = []
    monkeypatch.setattr("webbrowser.open", lambda url: opened.append(url) or True)
    record("a", {"q": "a"})
    write_page("--open")
    assert opened == [Path(PAGE).resolve().as_uri()]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ({"choices": [{"message": {"content": None, "refusal": 'No "way"'}}]}, 'No "way"'),
        ({"stop_reason": "refusal"}, ""),
        ({"choices": [{"message": {"content": "I refuse", "refusal": None}}]}, None),
        ({"choices": [{"message": {"content": '{"refusal": "a", "reason": "refusal"}'}}]}, None),
    ],
)
def test_only_the_api_s_own_mark_makes_a_refusal(reply, expected):
    assert refusal_in({"body": json.dumps(reply), "headers": {}, "text": ""}) == expected


def test_the_interval_of_a_share_is_wilson_s():
    assert interval_of_mean([1] * 81 + [0] * 182) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert interval_of_mean([0] * 20) == pytest.approx([0, 0.1611], abs=1e-4)


@pytest.mark.parametrize("values", [[0], [1, 1], [-0.07, 0.31], [0.5, 0.5001], [-4000, -12.5]])
def test_an_axis_holds_its_values(values):
    axis = Axis.around(values)
    assert 2 <= len(axis.ticks) <= 8
    assert all(0 <= float(axis.at(value).rstrip("%")) <= 100 for value in values)
