"""The vLLM backend without its engine."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.hooks import replaced


def build_hollow(lm: Any, construct: Callable[[], None]) -> bool:
    """Run the constructor with an engine that has only its config, if that can be done."""
    if type(lm).__name__ != "VLLM":
        return False

    def engine(**arguments: Any) -> Any:
        return SimpleNamespace(llm_engine=SimpleNamespace(model_config=_ModelConfig(arguments)))

    try:
        with replaced(sys.modules[type(lm).__module__], "LLM", engine):
            construct()
    except Exception:  # The real constructor will raise it too, if it matters.
        return False
    return True


class _ModelConfig:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    @functools.cached_property
    def _real(self) -> Any:
        return sys.modules["vllm"].EngineArgs(**self._arguments).create_model_config()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)
