"""A pytest plugin for `make check`: a test is skipped as soon as it needs a harness or a model."""

import importlib.machinery
import sys

import pytest

HEAVY = {"lighteval", "lm_eval", "inspect_ai", "litellm", "torch", "datasets", "ray"}


class SkipOnImport:
    def find_spec(self, name, path=None, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name in HEAVY else None

    def create_module(self, spec):
        pytest.skip(f"needs {spec.name}", allow_module_level=True)

    exec_module = create_module


sys.meta_path.insert(0, SkipOnImport())
