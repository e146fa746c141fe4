"""Real commands are packed, and replayed with no checkpoint, key or server."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from inspect_ai.log import list_eval_logs, read_eval_log

from tests.support import model_server, openai_server
from tests.support.commands import ROOT, counts, evalcache, run_ok, tree
from tests.upgrade.test_released_keys import LM_EVAL_TASK

GRADED = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import model_graded_qa

@task
def graded():
    return Task([Sample(f"q{n}", target="a") for n in range(4)], scorer=model_graded_qa())
"""
INSPECT = ["inspect", "eval", "graded.py", "--model", "openai-api/local/m"]


def write_tasks():
    shutil.copytree(ROOT / "docs/demo/data", "data")
    shutil.copy(ROOT / "docs/demo/task.py", "names.py")
    shutil.copy(ROOT / "tests/owner/http/script.py", "script.py")
    Path("words.yaml").write_text(LM_EVAL_TASK)
    Path("words.jsonl").write_text(
        '{"first": "one", "second": "two"}\n{"first": "a", "second": "b"}'
    )
    Path("graded.py").write_text(GRADED)


def run(*words, **options):
    done = evalcache("run", "--report", "report.json", *words, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(Path("report.json").read_text()), done


@pytest.fixture
def review(monkeypatch):
    """Packs the run tagged `paper`, and replays it in an empty folder."""

    def review(*command, deleting=None, **options):
        packed = json.loads(evalcache("pack", "paper", "paper.zip", "--json").stdout)
        if deleting:
            shutil.rmtree(deleting)
        Path("reviewer").mkdir()
        monkeypatch.chdir("reviewer")
        monkeypatch.setenv("EVALCACHE_STORE", "own")
        write_tasks()
        report, done = run("--from", "../paper.zip", "--replay", "--", *command, **options)
        assert (report["receipt"], report["misses"]) == (packed["receipt"], 0)
        assert ("the receipt matches" in done.stderr, Path("own").exists()) == (True, False)
        return done

    write_tasks()
    return review


@pytest.mark.parametrize("harness", ["lighteval", "lm_eval"])
def test_a_local_checkpoint(harness, review, tiny_checkpoint, scratch):
    def results():
        [file] = Path("out").rglob("results_*.json")
        return [json.loads(file.read_text())[name] for name in ("results", "evalcache")]

    folder = shutil.copytree(tiny_checkpoint, scratch / "checkpoint")
    command = {
        "lighteval": f"accelerate model_name={folder} names --custom-tasks names.py --output-dir",
        "lm_eval": f"--model_args pretrained={folder} --tasks words.yaml --device cpu -o",
    }[harness].split()
    command.append("out")
    report, _ = run("--tag", "paper", "--", harness, *command)
    published = results()
    assert published[1] == {"receipt": report["receipt"]}
    review(harness, *command, deleting=folder)
    assert results() == published


def test_inspect_with_a_grader(review):
    def results():
        log = read_eval_log(*list_eval_logs("logs"))
        return log.results.scores, log.eval.metadata["evalcache"], len(log.samples)

    with openai_server.serving() as server:
        server.answer = lambda body: f"GRADE: {'CI'['q1' in str(body)]}"
        address = {"LOCAL_BASE_URL": server.url}
        report, _ = run("--tag", "paper", "--", *INSPECT, env=address | {"LOCAL_API_KEY": "dummy"})
        published = results()
        assert (counts(report), published[1]) == ((0, 8), {"receipt": report["receipt"]})
        server.take_prompts()
        review(*INSPECT, env=address)
        assert (results(), server.requests) == (published, [])


def test_an_sdk_script(review):
    command = [sys.executable, "script.py", "threads"]
    with model_server.serving() as server:
        address = {"OPENAI_BASE_URL": server.url}
        _, cold = run("--tag", "paper", "--", *command, env=address | {"OPENAI_API_KEY": "dummy"})
    assert review(*command, env=address).stdout == cold.stdout


def test_a_dry_run_of_inspect_counts_the_new_epochs_in_a_few_lines(api_server):
    Path("graded.py").write_text(GRADED.replace(", scorer=model_graded_qa()", ""))
    variables = {"LOCAL_BASE_URL": api_server.url, "LOCAL_API_KEY": "dummy"}
    run("--", *INSPECT, env=variables)
    before = tree("logs"), tree("store")
    report, done = run("--dry-run", "--", *INSPECT, "--epochs", "3", env=variables)
    assert (counts(report), report["reasons"]) == ((4, 8), {"new epoch": 8})
    assert len((done.stdout + done.stderr).splitlines()) <= 10
    assert (len(api_server.requests), (tree("logs"), tree("store"))) == (4, before)


def test_a_pack_holds_the_tokenizer_of_a_model_that_the_run_downloaded(scratch):
    script = (
        "import evalcache, lm_eval.evaluator, transformers\n"
        "for part in (transformers.AutoConfig, transformers.AutoTokenizer):\n"
        "    part.from_pretrained('distilbert/distilgpt2', cache_dir='first-download')\n"
        "evalcache.Store().get_or_compute(evalcache.Model('m'), [evalcache.Request('q')], "
        "lambda asked: ['a'])"
    )
    run_ok("python", "-c", script, flags=["--tag", "paper"])
    assert evalcache("pack", "paper", "paper.zip").returncode == 0
    with zipfile.ZipFile("paper.zip") as pack:
        assert "tokenizer.json" in {Path(name).name for name in pack.namelist()}
