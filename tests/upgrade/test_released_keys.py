"""What a release stored keeps hitting. If this fails, mend the code: never the keys."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.identity.test_disclosures import BODY, vllm
from tests.support.commands import EVALCACHE, OFFLINE, ROOT, counts, execute, run_ok
from tests.upgrade.released_keys import FIXED, key_of

FIRST_RELEASE, LAST_RELEASE = "d659e4d", "da07dfb"
KEYS = json.loads(Path(__file__).with_name("released_keys.json").read_text())
LM_EVAL_TASK = """
task: words
dataset_path: json
dataset_kwargs: {data_files: {test: words.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: first
doc_to_target: second
"""
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def greetings():
    return Task([Sample("hello"), Sample("hello")], epochs=2)
"""


def variables_for(release, tmp_path_factory):
    """The variables that make a process run a release."""
    command = ["git", "-C", ROOT, "archive", release, "evalcache"]
    archive = shutil.which("git") and subprocess.run(command, capture_output=True).stdout
    if not archive:
        pytest.skip("this checkout lacks the history of its releases")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    # The installed .pth file imports this module, so it stands in for the release's own .pth file.
    (folder / "evalcache/hooks").mkdir()
    (folder / "evalcache/hooks/start.py").write_text("import evalcache._boot.evalcache_watch")
    variables = {"PYTHONPATH": f"{OFFLINE}:{folder}:{ROOT}"}
    script = "import evalcache; print(evalcache.__file__)"
    assert str(folder) in execute(sys.executable, "-c", script, env=variables, cwd=OFFLINE).stdout
    return variables


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return variables_for(LAST_RELEASE, tmp_path_factory)


@pytest.fixture(scope="module")
def first_released(tmp_path_factory):
    return variables_for(FIRST_RELEASE, tmp_path_factory)


@pytest.mark.parametrize("name", FIXED)
def test_a_key_is_what_the_first_release_made_it(name):
    assert key_of(FIXED[name]) == KEYS[name]


def test_models_with_weights_have_the_last_release_s_keys(released, tiny_checkpoint):
    def keys(variables):
        module = "tests.upgrade.released_keys"
        done = execute(sys.executable, "-m", module, tiny_checkpoint, "keys.json", env=variables)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(Path("keys.json").read_text())

    assert keys({}) == keys(released)


@pytest.mark.parametrize("harness", ["lighteval", "lm_eval", "inspect"])
def test_the_first_release_s_store_hits_through_the_real_command(
    harness, first_released, tiny_checkpoint, api_server, monkeypatch
):
    shutil.copytree(ROOT / "docs/demo/data", "data")
    shutil.copy(ROOT / "docs/demo/task.py", "names.py")
    Path("words.yaml").write_text(LM_EVAL_TASK)
    Path("words.jsonl").write_text('{"first": "one", "second": "two"}')
    Path("greetings.py").write_text(INSPECT_TASK)
    monkeypatch.setenv("LOCAL_API_KEY", "dummy")
    monkeypatch.setenv("LOCAL_BASE_URL", api_server.url)
    arguments = {
        "lighteval": f"accelerate model_name={tiny_checkpoint} names --custom-tasks names.py",
        "lm_eval": f"--model_args pretrained={tiny_checkpoint} --tasks words.yaml --device cpu",
        "inspect": "eval greetings.py --model openai-api/local/m --display none",
    }[harness].split()
    stored = run_ok(harness, *arguments, env=first_released)["stored"]
    assert stored
    assert counts(run_ok(harness, *arguments, flags=["--replay"])) == (stored, 0)


@pytest.mark.parametrize("name", ["m", "m-2026-01-01"])
@pytest.mark.parametrize("pages", [{}, vllm()], ids=["silent", "vllm"])
def test_a_server_s_rows_and_packs_of_the_last_release_are_still_reached(
    released, api_server, name, pages
):
    api_server.pages, body = pages, BODY | {"model": name}
    post = f"import requests; requests.post('{api_server.url}/chat/completions', json={body!r})"
    script = [sys.executable, "-c", post]
    run_ok(*script, flags=["--tag", "old"], env=released)
    assert execute(EVALCACHE, "pack", "old", "old.zip", env=released).returncode == 0
    assert run_ok(*script, flags=["--replay"])["hits"] == 1
    assert run_ok(*script, flags=["--reuse-across", "server"])["hits"] == 1
    # Only a dated snapshot was evidence enough.
    assert run_ok(*script)["hits"] == (name != "m" and not pages)
    assert run_ok(*script, flags=["--replay", "--from", "old.zip"])["packs"][0]["matches"]
