"""The PoC suite against stock lighteval, a patched copy, and evalcache."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from poc.suite import CASES
from tests.maintainers.series import PATCHES, apply, copy_lighteval
from tests.support.commands import EVALCACHE, ROOT, execute

LIGHTEVAL_CASES = [case.name for case in CASES if case.module.startswith("lighteval")]
OTHER_CASES = [case.name for case in CASES if case.name not in LIGHTEVAL_CASES]


def table(page):
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", (ROOT / page).read_text(), re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in rows}


def published(column, lighteval=True):
    """The suite's own table is what these runs must show."""
    rows = table("poc/README.md").items()
    return {name: cells[column] for name, cells in rows if (name in LIGHTEVAL_CASES) == lighteval}


def poc(*arguments, source=None, prefix=(), **variables):
    # Without the offline folder on the path: the suite must see to that by itself.
    path = ":".join(map(str, filter(None, [source, ROOT])))
    command = [*prefix, sys.executable, "-m", "poc", *arguments]
    return execute(*command, env={"PYTHONPATH": path, **variables})


def verdicts(done):
    cases = json.loads(done.stdout)["cases"]
    assert not [case for case in cases if case["verdict"] == "ERROR"]
    return {case["name"]: case["verdict"] for case in cases}


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patched")
    copy_lighteval(folder)
    for patch in PATCHES:
        apply(patch, folder)
    return folder / "src"


def test_stock_is_vulnerable_says_so_alike_twice_and_leaves_no_files():
    for name in ("home", "temp"):
        Path(name).mkdir()
    folders = {"HOME": str(Path("home").absolute()), "TMPDIR": str(Path("temp").absolute())}
    first, second = (poc(*LIGHTEVAL_CASES, PYTHONHASHSEED=seed, **folders) for seed in "12")
    found = {name: verdict for verdict, name in re.findall(r"^(\w+) +(\w+):", first.stdout, re.M)}
    assert found == published(1) == dict.fromkeys(LIGHTEVAL_CASES, "VULNERABLE")
    assert (first.returncode, first.stdout) == (1, second.stdout)
    assert "validation  10 + 0    served 20    WRONG, should be 10" in first.stdout
    assert [path for path in Path().rglob("*") if path.is_file()] == []


def test_the_patches_close_the_cases_that_their_readme_says(patched):
    found = verdicts(poc("--json", *LIGHTEVAL_CASES, source=patched))
    assert found == published(2)
    closed = {name for name, cells in table("patches/README.md").items() if cells[0].isdigit()}
    assert closed == {name for name, verdict in found.items() if verdict == "SAFE"}


@pytest.mark.parametrize("on_patches", [False, True])
def test_evalcache_closes_every_case(patched, on_patches):
    source = patched if on_patches else None
    done = poc("--json", *LIGHTEVAL_CASES, source=source, prefix=[EVALCACHE, "run", "--"])
    assert verdicts(done) == published(3) == dict.fromkeys(LIGHTEVAL_CASES, "SAFE")
    assert done.returncode == 0


def test_the_other_harnesses_are_vulnerable_as_they_come_and_safe_under_evalcache():
    stock = verdicts(poc("--json", *OTHER_CASES))
    assert stock == published(2, lighteval=False) == dict.fromkeys(OTHER_CASES, "VULNERABLE")
    cached = verdicts(poc("--json", *OTHER_CASES, prefix=[EVALCACHE, "run", "--"]))
    assert cached == published(3, lighteval=False) == dict.fromkeys(OTHER_CASES, "SAFE")


def test_the_cases_of_a_harness_that_is_not_installed_are_skipped():
    done = execute(sys.executable, "-S", "-m", "poc", "--json", env={"PYTHONPATH": str(ROOT)})
    assert verdicts(done) == dict.fromkeys(LIGHTEVAL_CASES + OTHER_CASES, "SKIPPED")
    assert done.returncode == 0


def test_pytest_runs_the_cases_from_a_copy_of_the_folder_alone(patched):
    shutil.copytree(ROOT / "poc", "poc")
    assert not [
        f
        for f in Path("poc").rglob("*.py")
        if re.search(r"import.*evalcache|from evalcache", f.read_text())
    ]
    selection = ["-k", "crash or odd_task_name"]
    done = execute(
        sys.executable, "-m", "pytest", "poc", *selection, env={"PYTHONPATH": str(patched)}
    )
    assert "1 failed, 1 passed" in done.stdout


def test_a_case_that_breaks_is_an_error_not_a_verdict():
    Path("broken/lighteval").mkdir(parents=True)
    Path("broken/lighteval/__init__.py").write_text("raise TypeError('unrelated')")
    done = poc("crash", source=Path("broken").absolute())
    assert (done.returncode, done.stdout.split()[0]) == (2, "ERROR")
    assert poc("no_such_case").returncode == 2
