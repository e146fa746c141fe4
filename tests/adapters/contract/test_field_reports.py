"""What users of eval caches have reported, asked of every adapter.

Each test names the reports that it answers. Those that fit one harness, or no harness, are here:

| Report | Tests |
|---|---|
| lighteval#1005, #1037, #1064 | ../lighteval/, and perplexity in ../lm_eval/ |
| lighteval#1102, lm-eval#1564, #2140 | test_ranks.py of both; Inspect has no ranks |
| inspect_ai#1478, #3946 | ../inspect_ai/: only Inspect has message ids and token usage |
| instructor#2585, litellm#11145, gonka#1722, MailFathom#2061, evalite#309 | owner/http/ |
| lm-eval#3831 | runs/test_diff.py |
| lighteval#414, #962 | owner/http/test_beside_adapters.py |
| lm-eval#796, helm#736 | store/test_processes.py: all adapters share one writer |
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from PIL import Image

from evalcache import EvalcacheError, ReplayMissError, Store
from evalcache.errors import RecheckError
from tests.adapters.contract import other_process
from tests.adapters.contract.job import CLIENTS, HARNESSES, Job
from tests.adapters.contract.job import run as run_with
from tests.support.checkpoints import change_one_weight, save_tiny_model
from tests.support.commands import environment, evalcache, tree
from tests.support.openai_server import prompt_of, serving
from tests.support.stores import command, segments


@pytest.fixture(params=CLIENTS)
def harness(request):
    return request.param


@pytest.fixture
def run(harness):
    return lambda job, **options: run_with(harness, job, **options)


@pytest.fixture
def job(api_server):
    return Job(api_server.url)


def right(*questions):
    return sorted((question, question.upper()) for question in questions)


def test_each_question_of_two_splits_gets_its_own_answer(run, job, api_server):
    """lighteval#1363, lm-eval#2141"""
    both = job.but(validation=("four", "five"))
    assert run(both).answers == run(both).answers == right(*both.questions, *both.validation)
    assert len(api_server.take_prompts()) == 5
    assert run(job.but(questions=job.questions[::-1])).answers == right(*job.questions)
    assert run(both.but(questions=())).answers == right("four", "five")
    assert api_server.requests == []


@pytest.mark.parametrize("harness", HARNESSES)
def test_answers_follow_the_weights(run):
    """lighteval#1364, torchao#3073, lm-eval#2715"""
    first, second = (Job(save_tiny_model(Path(name).absolute(), len(name))) for name in ("a", "bb"))
    own = run(first).answers
    assert run(second).answers != own
    shutil.copytree(first.model, "copy")
    again = run(Job(Path("copy").absolute()))
    assert (again.answers, again.counts) == (own, (3, 0))
    assert again.report["models"][0]["verified"]
    change_one_weight(first.model)
    assert run(first).report["reasons"] == {"weights changed": 3}


def test_a_changed_setting_misses_and_is_named(run, job):
    """lighteval#1053, lm-eval#3881, inspect_ai#1529, promptfoo#2582"""
    run(job)
    for change, named in [
        ({"temperature": 0.5}, r"temperature: 0(\.0)? -> 0.5"),
        ({"stop": "."}, r"(stop|stop_sequences|stop_seqs|until) changed"),
        ({"max_tokens": 9}, r"\w+: 4 -> 9"),
    ]:
        [(reason, number)] = run(job.but(**change)).report["reasons"].items()
        assert re.fullmatch(named, reason)
        assert number == 3


def test_an_edited_template_reaches_the_model(run, job):
    """lm-eval#4084, #4105"""
    run(job.but(template="Please say {}"))
    edited = run(job.but(template="Please do say {}"))
    assert edited.answers == sorted((q, f"PLEASE DO SAY {q.upper()}") for q in job.questions)
    assert edited.report["reasons"] == {"prompt changed": 3}


def test_another_process_leaves_its_work_even_when_killed(harness, run, job, api_server):
    """lighteval#1040, #1291, #1023, #1068, #161, #417"""
    doomed, gate = [], threading.Event()

    def answer(body):
        if prompt_of(body).startswith("doomed"):
            doomed.append(body)
            if len(doomed) > 8:
                gate.wait(60)
        return prompt_of(body).upper()

    def stored():
        return len(Store().to_dataframe())

    api_server.answer = answer
    arguments = [sys.executable, other_process.__file__, harness, api_server.url]
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and (len(doomed) <= 8 or stored() < 18):
            time.sleep(0.1)
        child.kill()
    gate.set()
    assert child.returncode == -9

    assert run(job.but(questions=other_process.TWENTY, metrics=2)).counts == (10, 10)
    resumed = run(job.but(questions=other_process.DOOMED))
    assert (resumed.counts, resumed.answers) == ((8, 4), right(*other_process.DOOMED))


def test_a_new_metric_or_key_costs_nothing_and_no_key_is_kept(run, job, api_server):
    """lighteval#467, opencompass#1761, dspy#10006"""
    run(job.but(api_key="sk-first-secret"))
    assert run(job.but(metrics=2, api_key="sk-second-secret"), replay=True).counts == (3, 0)
    assert len(api_server.requests) == 3
    assert not any(b"-secret" in content for content in tree("store").values())
    assert "-secret" not in Store().to_dataframe().to_string(max_colwidth=None)


def test_a_second_server_with_the_same_model_name_misses(run, job):
    """promptfoo#9509"""
    run(job)
    with serving() as other:
        other.answer = lambda body: "other"
        assert {answer for _, answer in run(job.but(model=other.url)).answers} == {"other"}


@pytest.mark.parametrize("failure", [500, None])
def test_only_a_failed_request_is_sent_again(run, job, api_server, failure):
    """lighteval#485, helm#89, inspect_ai#4846"""
    api_server.failures["two"] = failure
    run(job)
    answered = set(api_server.take_prompts()) - {"two"}
    api_server.failures.clear()
    assert run(job).answers == right(*job.questions)
    assert answered
    assert api_server.take_prompts() == sorted(set(job.questions) - answered)


@pytest.mark.parametrize("ending", ["abort", "error", "insufficient_system_resource"])
def test_a_reply_that_ended_badly_is_passed_on_and_not_stored(run, job, api_server, ending):
    api_server.endings = {"two": ending, "three": "length"}
    cold = run(job)
    assert ("two", "TWO") in cold.answers
    assert (cold.report["stored"], cold.report["failed"]) == (2, 1)
    api_server.endings.clear()
    assert run(job).counts == (2, 1)


@pytest.mark.parametrize("ending", ["content_filter", "unheard_of", None])
def test_whatever_the_provider_decided_stays(run, job, api_server, ending):
    """lighteval#485, helm#89, inspect_ai#4846"""
    api_server.endings, api_server.failures = {"two": ending}, {"three": "filter"}
    cold = run(job)
    api_server.endings, api_server.failures = {}, {}
    warm = run(job)
    assert (warm.answers, warm.counts, cold.report["failed"]) == (cold.answers, (3, 0), 0)
    assert ("three", "") in warm.answers


@pytest.mark.parametrize("failure", ["abort", None])
def test_a_run_that_scored_a_failure_replays_with_it(run, job, api_server, failure):
    (api_server.endings if failure else api_server.failures)["two"] = failure
    cold = run(job)
    api_server.take_prompts()
    replay = run(job, replay=True)
    assert (replay.answers, replay.report["receipt"]) == (cold.answers, cold.report["receipt"])
    assert (replay.report["failed"], api_server.take_prompts()) == (1, [])


def test_no_cache_file_appears_outside_the_store(run, job, monkeypatch, scratch):
    """lighteval#806"""
    monkeypatch.setenv("INSPECT_CACHE_DIR", str(scratch / "inspect-cache"))
    run(job)
    made = {path.parts[0] for path in tree(".") if path.suffix != ".jsonl"}
    assert made - {"logs"} == {"store"}
    assert not tree("inspect-cache")


def test_any_name_gives_short_portable_file_names(run, job):
    """lighteval#1062, lm-eval#3325"""
    odd = job.but(task="aux." + "long" * 20, model_name="org/m[1]?<v>" + "x" * 80)
    assert (run(odd).counts, run(odd).counts) == ((0, 3), (3, 0))
    for path in tree("store"):
        assert re.fullmatch(r"[a-z0-9./-]{1,130}", path.as_posix())


def test_answers_are_read_without_a_model_and_a_replay_never_calls(run, job, api_server):
    """lighteval#396, evalscope#322"""
    run(job)
    assert command("export", "answers.jsonl")[0] == 0
    assert all(question.upper() in Path("answers.jsonl").read_text() for question in job.questions)
    with pytest.raises(ReplayMissError, match="'new'"):
        run(job.but(questions=(*job.questions, "new")), replay=True)
    assert len(api_server.requests) == 3


def test_sampled_repeats_are_kept_apart(run, job, api_server):
    """lm-eval#3046, inspect_ai#2580, promptfoo#1431"""
    api_server.number_answers()
    five = job.but(questions=("one", "two"), temperature=1.0, repeats=5)
    answers = run(five).answers
    assert len(set(answers)) == 10
    assert run(five).answers == answers
    api_server.take_prompts()
    assert set(run(five.but(repeats=8)).answers) > set(answers)
    assert api_server.take_prompts() == ["one"] * 3 + ["two"] * 3


def test_two_settings_in_one_run_keep_their_own_answers(run, job, api_server):
    """lm-eval#3582"""
    api_server.answer = lambda body: str(body.get("max_tokens") or body["max_completion_tokens"])
    both = run(job.but(other_max_tokens=9))
    assert both.answers == sorted((q, size) for q in job.questions for size in "49")
    alone = run(job, replay=True)
    assert {answer for _, answer in alone.answers} == {"4"}


def test_an_equal_image_hits_and_one_pixel_misses(run, job):
    """lm-eval#4005"""
    run(job.but(image=Image.new("RGB", (4, 4))))
    image = Image.new("RGB", (4, 4))
    assert run(job.but(image=image)).counts == (3, 0)
    image.putpixel((1, 1), (0, 0, 1))
    assert run(job.but(image=image)).counts == (0, 3)


def test_only_removed_entries_are_computed_again(run, job, api_server):
    """dspy#1544"""
    run(job)
    rows = Store().to_dataframe()
    [key] = rows[rows["query"].str.contains("two")]["key"]
    assert command("rm", "--key", key)[0] == 0
    api_server.take_prompts()
    assert run(job).answers == right(*job.questions)
    assert api_server.take_prompts() == ["two"]


def test_damage_is_a_warning_and_the_run_finishes(run, job):
    """dspy#10301, helm#944"""
    run(job)
    for segment in segments("store"):
        segment.write_bytes(segment.read_bytes()[:-30])
        segment.with_name("junk.parquet").write_text("junk")
    outcome = run(job)
    assert outcome.answers == right(*job.questions)
    assert any("Damage" in warning for warning in outcome.report["warnings"])
    assert run(job).counts == (3, 0)


def test_a_copied_store_serves_all_and_stays_as_it_is(run, job):
    """NeMo Evaluator#777"""
    run(job)
    shutil.copytree("store", "copy")
    before = tree("copy")
    more = job.but(questions=(*job.questions, "four"))
    assert run(more, store="own", sources=["copy"]).counts == (3, 1)
    assert (tree("copy"), len(Store("own").to_dataframe())) == (before, 1)
    assert run(job, store="copy").counts == (3, 0)


def test_a_receipt_is_the_same_cold_and_warm_and_follows_every_answer(run, job, api_server):
    cold, warm = (run(job).report["receipt"] for _ in range(2))
    api_server.answer = lambda body: prompt_of(body).upper().replace("TWO", "2")
    assert cold == warm != run(job, store="other").report["receipt"]


def test_a_dry_run_calls_nothing_and_stores_nothing(run, job, api_server):
    run(job)
    before, _ = tree("store"), api_server.take_prompts()
    outcome = run(job.but(questions=(*job.questions, "four")), dry_run=True)
    assert (outcome.answers, outcome.counts, outcome.report["failed"]) == (None, (3, 1), 0)
    assert (outcome.report["reasons"], outcome.report["lower_bound"]) == ({"new question": 1}, True)
    assert (tree("store"), api_server.requests) == (before, [])


def test_max_misses_stops_before_paying_for_more(run, job, api_server):
    with pytest.raises(EvalcacheError, match="--max-misses allows 2"):
        run(job, max_misses=2)
    assert len(api_server.requests) <= 2
    assert run(job, max_misses=3).answers == right(*job.questions)


def test_a_recheck_catches_a_swapped_model(run, job, api_server):
    run(job)
    assert run(job, recheck=2).report["rechecked"] == 2
    api_server.answer = lambda body: "swapped"
    with pytest.raises(RecheckError, match="swapped"):
        run(job, recheck=2)


def test_off_reads_and_stores_nothing(run, job, api_server):
    assert run(job, off=True).counts == run(job, off=True).counts == (0, 3)
    assert len(api_server.requests) == 6
    assert not Path("store").exists()


MOVED = {
    "lighteval": ("lighteval/pipeline.py", "class Pipeline: pass", "import lighteval.pipeline"),
    "lm_eval": ("lm_eval/evaluator.py", "def evaluate(): pass", "import lm_eval.evaluator"),
    "inspect_ai": (
        "inspect_ai/model/_model.py",
        "class Model:\n async def generate(self): pass",
        "import asyncio, inspect_ai.model._model as m; print('imported');"
        "asyncio.run(m.Model().generate())",
    ),
}


@pytest.mark.parametrize(
    "seam", ["lighteval.pipeline", "lm_eval.evaluator", "inspect_ai.model._model"]
)
def test_a_seam_is_patched_though_it_is_the_first_import(seam):
    """The harness is a shell of empty modules, so the patch shows by what it misses there."""
    package = seam.partition(".")[0]
    installed = Path(importlib.util.find_spec(package).origin).parent
    for file in (
        *installed.glob("*.py"),
        *installed.glob("[!t]*/**/*.py"),
        *installed.glob("tasks/*.py"),
    ):
        (empty := Path(package, file.relative_to(installed))).parent.mkdir(
            parents=True, exist_ok=True
        )
        empty.touch()
    report = "from evalcache.adapters.inspect_ai.attach import _moved; print(*_moved)"
    done = evalcache("run", "--", sys.executable, "-c", f"import {seam}; {report}")
    assert f"{seam} has no" in done.stdout + done.stderr


@pytest.mark.parametrize("harness", HARNESSES)
def test_a_harness_that_has_changed_stops_the_run(harness):
    """lmms-eval#542"""
    file, source, script = MOVED[harness]
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text(source)
    Path(harness, "__init__.py").touch()
    done = evalcache("run", "--", sys.executable, "-c", script)
    assert done.returncode == 2
    assert "Cannot attach" in done.stderr
    assert "Traceback" not in done.stderr
    # lighteval imports Inspect, and must not fail for that alone.
    assert ("imported" in done.stdout) == (harness == "inspect_ai")


def test_the_report_calls_a_model_by_its_name(run, job):
    assert "alpha" in run(job.but(model_name="alpha")).report["models"][0]["name"]
