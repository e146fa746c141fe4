"""Lays out a lighteval checkout from the installed package, and applies the patches to it."""

import importlib.util
import shutil
from pathlib import Path

from tests.support.commands import ROOT, execute

PATCHES = sorted(ROOT.glob("patches/lighteval/*.patch"))
UPSTREAM_TESTS = "tests/unit/utils/test_caching.py"
REGRESSION_TESTS = "tests/unit/utils/test_cache_integrity.py"


def copy_lighteval(checkout):
    installed = Path(importlib.util.find_spec("lighteval").origin).parent
    shutil.copytree(installed, checkout / "src/lighteval")


def apply(patch, checkout, only="*"):
    """lighteval's wheel has no tests, so a change to them is left out unless they were added."""
    absent = [] if (checkout / UPSTREAM_TESTS).exists() else [f"--exclude={UPSTREAM_TESTS}"]
    # Inside another repository, git would skip every file and report success.
    alone = {"GIT_CEILING_DIRECTORIES": str(checkout.resolve().parent)}
    options = ["--whitespace=error", *absent, f"--include={only}"]
    done = execute("git", "apply", *options, patch, cwd=checkout, env=alone)
    assert done.returncode == 0, done.stderr
