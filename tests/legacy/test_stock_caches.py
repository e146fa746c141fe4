"""Caches that real stock lighteval writes here, then audited, repaired and migrated."""

import dataclasses
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lighteval.metrics.metrics import Metrics

from tests.adapters.lighteval.test_litellm import remote
from tests.legacy.in_process import kinds, run_json
from tests.support.checkpoints import CONTEXT, save_tiny_model
from tests.support.commands import tree
from tests.support.harness import doc, evaluate, local_model, task, write_splits
from tests.support.stores import as_json, command

CACHE = "stock-cache"
ROWS = ["one", "two two", "three three", "four four four"]


@pytest.fixture(params=["generative", "logprobs", "litellm"])
def backend(request, tiny_checkpoint, api_server, monkeypatch):
    """A model config, and a function from rows to a task."""
    if request.param == "litellm":
        monkeypatch.setattr("litellm.cache", None)
        return remote(api_server.url, cache_dir=CACHE), task
    shutil.copytree(tiny_checkpoint, "model")
    if request.param == "generative":
        return local_model("model"), task

    def two_choices(row, name):
        return doc(row["q"], choices=[" a", " " + row["q"]])

    options = {"metrics": [Metrics.loglikelihood_acc], "prompt_function": two_choices}
    return local_model("model"), lambda splits: task(splits, **options)


@pytest.fixture
def model(tiny_checkpoint):
    shutil.copytree(tiny_checkpoint, "model")
    return local_model("model")


def stock(config, *tasks, **selection):
    return evaluate(config.model_copy(deep=True), *tasks, stock=True, **selection)


def answers(outcome):
    return sorted(
        (d.doc.query, d.model_response.text, [round(p, 3) for p in d.model_response.logprobs])
        for d in outcome.details
    )


def republish(config, **splits):
    """Change the data under a task, which keeps its hash."""
    write_splits(config.hf_repo, splits)
    return config


def cache_file():
    [path] = Path(CACHE).rglob("*.parquet")
    return path


def verdicts(result):
    return {name: count for name, count in result["files"][0]["verdicts"].items() if count}


def test_a_healthy_cache_is_proved_and_nothing_changes(backend, usual_command):
    config, make = backend
    rows = make({"test": [*ROWS, "one"]})
    stock(config, rows)
    before = tree(".")
    status, result = run_json("audit", CACHE, *usual_command(config, rows, max_samples=2))
    assert (status, verdicts(result)) == (0, {"right": 5})
    assert (
        run_json("repair", CACHE, *usual_command(config, rows))[1]["files"][0]["action"] == "none"
    )
    assert tree(".") == before


def test_reordered_rows_are_found_and_repaired_for_stock_lighteval(backend, usual_command):
    config, make = backend
    rows = make({"test": ROWS})
    stock(config, rows)
    republish(rows, test=[ROWS[1], ROWS[0], ROWS[2], "edited"])
    uncached, words = evaluate(config, rows, off=True), usual_command(config, rows)
    assert answers(stock(config, rows)) != answers(uncached)

    status, result = run_json("audit", CACHE, *words)
    assert (status, verdicts(result)) == (1, {"right": 1, "rebound": 2, "stale": 1})
    pairs = {(e["asked"]["query"], e["answered"]["query"]) for e in result["files"][0]["examples"]}
    assert pairs == {(ROWS[0], ROWS[1]), (ROWS[1], ROWS[0]), ("edited", ROWS[3])}

    original = tree(CACHE)
    assert "2 renumbered" in command("repair", "--dry-run", CACHE, *words)[1]
    assert tree(CACHE) == original
    assert command("repair", CACHE, *words)[0] == 0
    repaired = tree(CACHE)
    assert (command("repair", CACHE, *words)[0], command("audit", CACHE, *words)[0]) == (0, 0)
    assert tree(CACHE) == repaired
    assert command("repair", "--undo", CACHE)[0] == 0
    assert tree(CACHE) == original

    command("repair", CACHE, *words)
    assert answers(stock(config, rows)) == answers(uncached)
    # Stock has paid for a row since. An undo keeps it, and a migration finds it.
    assert run_json("repair", "--undo", CACHE)[1]["files"][0]["kept_as"]
    assert original.items() <= tree(CACHE).items()
    assert run_json("migrate", CACHE, *words)[1]["imported"] == 4


def test_both_halves_of_duplicates_are_rescued_even_from_a_backup(backend, usual_command):
    config, make = backend
    rows = make({"validation": ROWS[:2], "test": ROWS[2:]})
    with pytest.raises(TypeError):
        stock(config, rows)
    assert kinds(run_json("audit", CACHE)[1]) == ["duplicate_ids"]
    assert "evalcache migrate" in " ".join(command("repair", CACHE)[1].split())
    assert not list(Path(CACHE).rglob("*.parquet"))

    source, words = tree(CACHE), usual_command(config, rows)
    assert [run_json("migrate", CACHE, *words)[1]["imported"] for _ in range(2)] == [4, 0]
    assert tree(CACHE) == source
    assert as_json("ls")["models"][0]["migrated"] == 4
    warm = evaluate(config, rows)
    assert (warm.counts, answers(warm)) == ((4, 0), answers(evaluate(config, rows, off=True)))


def test_a_task_with_two_splits_is_set_aside_though_its_rows_are_right(model, usual_command):
    rows = task({"validation": ROWS, "test": [row + "!" for row in ROWS]})
    stock(model, rows, max_samples=1)
    assert "colliding_ids" in kinds(run_json("audit", CACHE, *usual_command(model, rows))[1])
    step = run_json("repair", CACHE, *usual_command(model, rows))[1]["files"][0]
    assert (step["action"], step["set_aside"]) == ("set_aside", {"several splits": 1})


def test_stored_failures_are_found_and_retried(api_server, usual_command, monkeypatch):
    monkeypatch.setattr("litellm.cache", None)
    config, rows = remote(api_server.url, cache_dir=CACHE), task({"test": ROWS})
    api_server.failures["one"] = 500
    stock(config, rows, details=True)
    assert run_json("audit", "out")[1]["files"][0]["scores"]["em"]["high"] == 1
    api_server.failures.clear()
    assert kinds(run_json("audit", CACHE)[1]) == ["failed_rows"]
    assert run_json("migrate", CACHE, *usual_command(config, rows))[1]["left"] == {"failed": 1}
    command("repair", CACHE)
    api_server.take_prompts()
    assert (stock(config, rows).scores["em"], api_server.take_prompts()) == (1, ["one"])


def test_a_file_of_other_weights_is_refused_unless_trusted(model, usual_command):
    rows = task({"test": ROWS})
    stock(model, rows)
    save_tiny_model(Path("model"), seed=1)
    status, result = run_json("migrate", CACHE, *usual_command(model, rows))
    assert (status, result["imported"], result["left"]) == (1, 0, {"refused": 4})
    assert "does not agree with the model" in result["files"][0]["refusal"]
    assert (
        run_json("migrate", "--trust-model", CACHE, *usual_command(model, rows))[1]["imported"] == 4
    )


def test_only_the_batch_size_may_differ_and_sampled_rows_need_trust(model, usual_command):
    rows = task({"test": ROWS})
    sampling = local_model("model", generation_parameters={"temperature": 1})
    stock(sampling, rows)
    status, result = run_json("migrate", CACHE, *usual_command(model, rows))
    assert (status, result["left"]) == (1, {"another model config": 4})
    assert kinds(run_json("audit", CACHE, *usual_command(model, rows))[1]) == ["no_match"]
    words = usual_command(sampling.model_copy(update={"batch_size": 7}), rows)
    assert run_json("migrate", CACHE, *words)[1]["left"] == {"sampled": 4}
    assert run_json("migrate", "--trust-model", CACHE, *words)[1]["imported"] == 4


def test_rows_under_many_task_hashes_and_the_old_layout_are_gathered(model, usual_command):
    for part, size in ((ROWS[:2], 4), (ROWS[1:3], 4), (ROWS[3:], 9), (["five"], 2)):
        stock(model, task({"test": part}, generation_size=size))
    [folder] = Path(CACHE).rglob("t|0")
    folder.rename(folder.with_name("custom|t|0"))
    rows = task({"test": [*ROWS, "five"]})
    result = run_json("migrate", CACHE, *usual_command(model, rows))[1]
    assert (result["imported"], result["already_stored"]) == (3, 1)
    assert result["left"] == {"other generation settings": 2}
    assert answers(evaluate(model, rows)) == answers(evaluate(model, rows, off=True))


def test_a_cut_prompt_counts_only_if_it_fits_one_doc(model, usual_command):
    shared, config = "s" * CONTEXT, local_model("model", batch_size=1)
    rows = task({"test": ["a" + shared, "b" + shared, "c" + "u" * CONTEXT]})
    stock(config, rows)
    status, result = run_json("audit", CACHE, *usual_command(config, rows))
    assert (status, verdicts(result)) == (1, {"right": 1, "unprovable": 2})
    assert run_json("migrate", CACHE, *usual_command(config, rows))[1]["left"] == {"unprovable": 2}
    assert evaluate(config, rows).counts == (1, 2)


def test_a_prompt_with_a_new_start_does_not_pass_for_a_cut_one(model, usual_command):
    rows = task({"test": ROWS})
    stock(model, rows)
    republish(rows, test=[f"Please: {row}" for row in ROWS])
    assert "right" not in verdicts(run_json("audit", CACHE, *usual_command(model, rows))[1])
    assert (
        run_json("migrate", "--trust-model", CACHE, *usual_command(model, rows))[1]["imported"] == 0
    )


def multiple_choice(choices):
    """The data holds the choices, so that the task keeps its hash when they change."""
    rows = [{"q": query, "choices": choices(query)} for query in ROWS]
    return {"test": rows}, lambda row, name: doc(row["q"], choices=row["choices"])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (lambda q: list("ABCD"), lambda q: list("ABCD"), "right"),
        (lambda q: [" a", " b"], lambda q: [" a", " c"], "stale"),
        (lambda q: [" a", " b", " c"], lambda q: [" a", " b"], "stale"),
        # Of choices with one token each, stock lighteval records only the first.
        (lambda q: ["A", q[-1]], lambda q: ["A", q[0]], "unprovable"),
    ],
)
def test_logprobs_count_by_their_choices(model, usual_command, before, after, expected):
    splits, prompt = multiple_choice(before)
    rows = task(splits, metrics=[Metrics.loglikelihood_acc], prompt_function=prompt)
    stock(model, rows)
    words = usual_command(model, republish(rows, **multiple_choice(after)[0]))
    assert verdicts(run_json("audit", CACHE, *words)[1]) == {expected: 4}
    assert run_json("migrate", CACHE, *words)[1]["imported"] == (4 if expected == "right" else 0)
    assert answers(evaluate(model, rows)) == answers(evaluate(model, rows, off=True))


def test_rows_that_another_stop_word_cut_are_left_even_if_trusted(model, usual_command):
    uncached = evaluate(model, task({"test": ROWS}, generation_size=8), off=True)
    stop = uncached.answers[0][1][0][1]
    cut = sum(stop in text[0] for _, text in uncached.answers)
    stock(model, task({"test": ROWS}, generation_size=8, stop_sequence=["\n", stop]))
    rows = task({"test": ROWS}, generation_size=8)
    result = run_json("migrate", "--trust-model", CACHE, *usual_command(model, rows))[1]
    assert result["left"]["other generation settings"] >= cut > 0
    assert answers(evaluate(model, rows)) == answers(uncached)


@pytest.mark.parametrize("size", [-1, None])
def test_a_task_with_no_real_generation_size_migrates(model, usual_command, size):
    config, rows = (
        local_model("model", batch_size=1),
        task({"test": ROWS}, generation_size=size),
    )
    stock(config, rows)
    assert run_json("migrate", CACHE, *usual_command(config, rows))[1]["imported"] == 4
    assert evaluate(config, rows).counts == (4, 0)


@pytest.mark.parametrize("hash_is_stable", [True, False])
def test_an_api_s_answers_under_older_settings_are_left(
    api_server, usual_command, monkeypatch, hash_is_stable
):
    monkeypatch.setattr("litellm.cache", None)
    config, today = remote(api_server.url, cache_dir=CACHE), task({"test": ROWS[:3]})
    if not hash_is_stable:
        today.solver = [lambda: None]
    api_server.answer = lambda body: "cut" if "x" in body["stop"] else "whole"
    older = dataclasses.replace(today, stop_sequence=["x"], hf_repo=task({"test": ROWS}).hf_repo)
    stock(config, older)
    stock(config, today)
    words = usual_command(config, republish(today, test=ROWS))
    result = run_json("migrate", CACHE, *words)[1]
    left = {"another task config": 4} if hash_is_stable else {"refused": 1}
    assert (result["imported"], result["left"]) == (3, left)
    assert {text[0] for _, text in evaluate(config, today).answers} == {"whole"}


def test_a_file_that_stock_no_longer_reads_is_neither_accused_nor_repaired(model, usual_command):
    stock(model, task({"test": ROWS[::-1]}))
    rows = task({"test": ROWS})
    stock(model, rows)
    before, words = tree(CACHE), usual_command(model, rows)
    assert [command(name, CACHE, *words)[0] for name in ("audit", "repair")] == [0, 0]
    assert tree(CACHE) == before


def test_a_linked_task_folder_is_audited(model, usual_command):
    rows = task({"test": ROWS})
    stock(model, rows)
    [folder] = Path(CACHE).rglob("t|0")
    folder.symlink_to(folder.rename("elsewhere").absolute())
    Path("elsewhere/loop").symlink_to(Path(CACHE).absolute())
    words = usual_command(model, republish(rows, test=ROWS[::-1]))
    assert verdicts(run_json("audit", CACHE, *words)[1]) == {"rebound": 4}


def test_one_bad_file_never_stops_the_rest(model):
    stock(model, task({"test": ROWS}))
    good = cache_file()
    table = pq.read_table(good)
    spoilt = {
        "cut": lambda path: path.write_bytes(good.read_bytes()[:-50]),
        "empty": Path.touch,
        "foreign": lambda path: pq.write_table(pa.table({"x": [1]}), path),
        "no id": lambda path: pq.write_table(
            table.set_column(0, "sample_id", pa.array([None, "1", "2", "3"])), path
        ),
    }
    for name, write in spoilt.items():
        (folder := good.parent.with_name(name)).mkdir()
        write(folder / good.name)
    status, result = run_json("audit", CACHE)
    assert (status, kinds(result)) == (1, ["malformed_rows"] * 2 + ["unreadable"] * 2)
    assert {type(finding["count"]) for finding in result["findings"]} == {int}
    assert [command("audit", path)[0] for path in (good, good.parent)] == [0, 0]
    assert (command("repair", CACHE)[0], command("audit", CACHE)[0]) == (0, 0)
    assert sorted(pq.read_table(path).num_rows for path in Path(CACHE).rglob("*.parquet")) == [3, 4]


@pytest.mark.parametrize("step", ["copymode", "copystat", "replace"])
def test_a_repair_that_dies_at_any_step_loses_nothing(model, usual_command, monkeypatch, step):
    rows = task({"test": ROWS})
    stock(model, rows)
    original, words = tree(CACHE), usual_command(model, republish(rows, test=ROWS[::-1]))

    def die(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as dying:
        dying.setattr(Path if step == "replace" else shutil, step, die)
        assert command("repair", CACHE, *words)[0] != 0
    assert original.items() <= tree(CACHE).items()
    assert [command(name, CACHE, *words)[0] for name in ("repair", "audit")] == [0, 0]
    command("repair", "--undo", CACHE)
    assert tree(CACHE) == original


def test_a_published_score_gets_its_range(backend, usual_command):
    config, make = backend
    rows = make({"test": ROWS})
    stock(config, rows, details=True)
    assert run_json("audit", "out")[0] == 0
    shutil.rmtree("out")
    published = stock(config, republish(rows, test=[ROWS[1], ROWS[0], *ROWS[2:]]), details=True)
    misled = [n for n, d in enumerate(published.details) if d.doc.query in ROWS[:2]]
    [(metric, score)] = [item for item in published.scores.items() if "stderr" not in item[0]]
    low = sum(d.metric[metric] for d in published.details if d.doc.query in ROWS[2:]) / 4

    [details] = Path("out").rglob("details_*.parquet")
    for arguments in (["out"], [details, *usual_command(config, rows)]):
        status, result = run_json("audit", *arguments)
        assert (status, result["files"][0]["wrong_rows"]) == (1, misled)
        assert result["files"][0]["scores"][metric] == {
            "published": score,
            "low": low,
            "high": low + 0.5,
        }
