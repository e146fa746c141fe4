"""evalcache installs beside harnesses that pin old versions of the libraries that it shares."""

import sys

import pytest
from packaging.requirements import Requirement

from tests.support.commands import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PINS = {"aiohttp": "3.11.11", "filelock": "3.20.0", "rich": "13.9.4", "typer": "0.15.1"}


@pytest.mark.parametrize(("name", "version"), PINS.items())
def test_the_declared_ranges_admit_a_harness_s_pin(name, version):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ranges = [each.specifier for each in map(Requirement, declared) if each.name == name]
    assert [each for each in ranges if version not in each] == []
