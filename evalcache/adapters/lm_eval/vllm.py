"""Builds lm-eval's vLLM backend without starting its engine, which only a miss needs."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.hooks import replaced


def build_without_engine(lm: Any, construct: Callable[[], None]) -> bool:
    """Run VLLM's constructor with a stand-in for the engine. Return whether that worked."""
    if type(lm).__name__ != "VLLM":
        return False

    def engine(**arguments: Any) -> Any:
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=_LazyModelConfig(arguments)))

    try:
        with replaced(sys.modules[type(lm).__module__], "LLM", engine):
            construct()
    except Exception:  # The real constructor will raise it too, if it matters.
        return False
    return True


class _LazyModelConfig:
    """A stand-in for vLLM's model config, which builds the real one when it is first read."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    @functools.cached_property
    def _real(self) -> Any:
        return sys.modules["vllm"].EngineArgs(**self._arguments).create_model_config()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)
