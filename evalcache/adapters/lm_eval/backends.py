"""Tells lm-eval's model classes apart, by name, so that none has to be imported."""

import sys
from typing import Any

from evalcache.adapters.client.chunks import ENGINE_CHUNK, api_chunk, local_chunk

_REMOTE = ("TemplateAPI", "AnthropicLM", "GGUFLM", "TextSynthLM", "WatsonxLLM")
# The classes that run an inference engine, and the package of each engine.
_ENGINES = {"VLLM": "vllm", "SGLangLM": "sglang", "TRTLLM": "tensorrt_llm"}


def base_class() -> Any:
    """Return lm-eval's `LM`, which every model extends."""
    return sys.modules["lm_eval.api.model"].LM


def is_built_in(cls: type) -> bool:
    """Return whether lm-eval itself defines this class. A user's subclass is not built in."""
    return cls.__module__.startswith("lm_eval.models.")


def extends(cls: type, *names: str) -> bool:
    """Return whether a class is or extends a built-in backend with one of these names."""
    return any(is_built_in(base) and base.__name__ in names for base in cls.__mro__)


def is_remote(cls: type) -> bool:
    """Return whether a class is the client of an API."""
    return extends(cls, *_REMOTE)


def sends_messages(cls: type) -> bool:
    """Return whether an API client sends chat messages, and not bare text."""
    return extends(cls, "LocalChatCompletion", "AnthropicChat")


def loads_files(cls: type) -> bool:
    """Return whether a class is or extends a built-in backend that loads local weights."""
    built_in = any(map(is_built_in, cls.__mro__))
    return built_in and not is_remote(cls) and not extends(cls, "DummyLM")


def engine_packages(cls: type) -> list[str]:
    """Return the packages of the inference engines that a class runs, such as "vllm"."""
    return [package for name, package in _ENGINES.items() if extends(cls, name)]


def chunk_size(lm: Any) -> int:
    """Return how many requests go into one call on each rank by default, or 0 for all."""
    attributes = vars(lm)
    if engine_packages(type(lm)):
        rebuilds_for_each_call = attributes.get("data_parallel_size", 1) > 1
        return 0 if rebuilds_for_each_call else ENGINE_CHUNK
    if is_remote(type(lm)) and is_built_in(type(lm)) and not extends(type(lm), "TemplateAPI"):
        return 1  # The older clients call one at a time, and each reply is stored as it arrives.
    if is_remote(type(lm)):
        return api_chunk(attributes.get("_concurrent", 1) * attributes.get("_batch_size", 1))
    return local_chunk(attributes.get("batch_size_per_gpu"))
