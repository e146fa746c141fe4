"""What lighteval's maintainers would check: the tests, before and after each patch in turn."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.maintainers.series import (
    PATCHES,
    REGRESSION_TESTS,
    UPSTREAM_TESTS,
    apply,
    copy_lighteval,
)
from tests.support.commands import ROOT, execute

UPSTREAM_COPY = ROOT.parent / "shared/upstream/lighteval_0_13_0_test_caching.py"
NUMBERS = range(1, len(PATCHES) + 1)
# These need vLLM or TGI's client, at least for some of their subtests.
NEED_A_BACKEND = {"test_cache_vllm", "test_cache_tgi", "test_cache_decorator_presence"}

needs_upstream = pytest.mark.skipif(
    not UPSTREAM_COPY.exists(), reason=f"lighteval's {UPSTREAM_TESTS} is not part of this checkout"
)


def stock_checkout(folder):
    copy_lighteval(folder)
    if UPSTREAM_COPY.exists():
        (folder / UPSTREAM_TESTS).parent.mkdir(parents=True)
        shutil.copyfile(UPSTREAM_COPY, folder / UPSTREAM_TESTS)
    return folder


def stand_in_for_hub_models(folder, checkpoint):
    """transformers takes a folder of a model's name, in the working one, for that model."""
    from transformers import AutoTokenizer, CLIPImageProcessorPil, LlavaProcessor

    shutil.copytree(checkpoint, folder / "Qwen/Qwen3-0.6B")
    vision = shutil.copytree(checkpoint, folder / "HuggingFaceTB/SmolVLM-256M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    LlavaProcessor(CLIPImageProcessorPil(), tokenizer).save_pretrained(vision)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, tiny_checkpoint):
    """For each patch, the outcomes with it, and with its tests but not its fix. 0 is stock."""
    folder = tmp_path_factory.mktemp("series")
    stand_in_for_hub_models(folder, tiny_checkpoint)
    latest = stock_checkout(folder / "stock")
    checkouts = {("with", 0): latest} if UPSTREAM_COPY.exists() else {}
    for number, patch in enumerate(PATCHES, 1):
        unfixed = shutil.copytree(latest, folder / f"without-{number}")
        (unfixed / UPSTREAM_TESTS).unlink(missing_ok=True)
        apply(patch, unfixed, only=REGRESSION_TESTS)
        latest = shutil.copytree(latest, folder / f"with-{number}")
        apply(patch, latest)
        checkouts |= {("without", number): unfixed, ("with", number): latest}
    script = Path(__file__).with_name("run_checkouts.py")
    offline = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "hub"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = execute(sys.executable, script, *checkouts.values(), cwd=folder, env=offline)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return {
        key: json.loads((checkout / "outcomes.json").read_text())
        for key, checkout in checkouts.items()
    }


def in_file(file, run):
    return {test.split("::")[-1]: found for test, found in run.items() if test.startswith(file)}


def verdicts(tests):
    return {name: [verdict for verdict, _ in found] for name, found in tests.items()}


def not_passing(tests):
    """pytest calls a test passed even if its subtests failed, so every outcome counts."""
    errors = {
        name: [error for verdict, error in found if verdict != "passed"]
        for name, found in tests.items()
    }
    return {name: found for name, found in errors.items() if found}


@needs_upstream
def test_upstreams_tests_pass_on_stock_unless_they_lack_a_backend(outcomes):
    stock = in_file(UPSTREAM_TESTS, outcomes["with", 0])
    assert set(stock) == set(re.findall(r"def (test_\w+)", UPSTREAM_COPY.read_text()))
    for name, errors in not_passing(stock).items():
        assert name in NEED_A_BACKEND, errors
        assert all(re.search("vllm|missing the imports", error) for error in errors), errors


@needs_upstream
@pytest.mark.parametrize("number", NUMBERS)
def test_upstreams_tests_fare_after_each_patch_as_on_stock(outcomes, number):
    stock, patched = (in_file(UPSTREAM_TESTS, outcomes["with", n]) for n in (0, number))
    assert verdicts(patched) == verdicts(stock), not_passing(patched)


@pytest.mark.parametrize("number", NUMBERS)
def test_each_patch_adds_tests_that_pass_with_it_and_fail_without_it(outcomes, number):
    earlier = in_file(REGRESSION_TESTS, outcomes.get(("with", number - 1), {}))
    fixed = in_file(REGRESSION_TESTS, outcomes["with", number])
    unfixed = verdicts(in_file(REGRESSION_TESTS, outcomes["without", number]))
    assert not_passing(fixed) == {}
    assert set(fixed) > set(earlier)
    failing = {name for name, found in unfixed.items() if "failed" in found}
    assert failing == set(fixed) - set(earlier)


def test_the_only_upstream_assertion_that_changes_is_the_one_on_row_ids():
    series = "".join(patch.read_text() for patch in PATCHES)
    changes = re.findall(r"^--- a/tests/.*?\n(.*?)(?=^diff |^From |\Z)", series, re.M | re.S)
    removed = re.findall(r"^-(.*)", "".join(changes), re.M)
    [assertion] = [line for line in removed if " import " not in line]
    assert "_load_cached_indices" in assertion


def test_the_series_applies_with_git_am():
    mailed, applied = (stock_checkout(Path(name)) for name in ("mailed", "applied"))
    absent = [] if UPSTREAM_COPY.exists() else [f"--exclude={UPSTREAM_TESTS}"]
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    steps = ["init"], ["add", "*.py"], ["commit", "-m", "base"], ["am", *absent, *PATCHES]
    for arguments in steps:
        done = execute(*git, *arguments, cwd=mailed)
        assert done.returncode == 0, done.stderr
    for patch in PATCHES:
        apply(patch, applied)
    for changed in ("src/lighteval/utils/cache_management.py", REGRESSION_TESTS):
        assert (mailed / changed).read_text() == (applied / changed).read_text()
