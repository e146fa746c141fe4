"""What sets lm-eval's backends apart."""

import sys
from typing import Any

from evalcache.adapters.client.chunks import ENGINE_CHUNK, api_chunk, local_chunk

_REMOTE = ("TemplateAPI", "AnthropicLM", "GGUFLM", "TextSynthLM", "WatsonxLLM")
_ENGINES = {"VLLM": "vllm", "SGLangLM": "sglang", "TRTLLM": "tensorrt_llm"}


def base_class() -> Any:
    return sys.modules["lm_eval.api.model"].LM


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("lm_eval.models.")


def extends(cls: type, *names: str) -> bool:
    return any(is_built_in(base) and base.__name__ in names for base in cls.__mro__)


def is_remote(cls: type) -> bool:
    return extends(cls, *_REMOTE)


def chats(cls: type) -> bool:
    """Whether an API's client sends messages, and not bare text."""
    return extends(cls, "LocalChatCompletion", "AnthropicChat")


def loads_files(cls: type) -> bool:
    """Whether it is or extends a built-in backend whose arguments name its weights."""
    built_in = any(map(is_built_in, cls.__mro__))
    return built_in and not is_remote(cls) and not extends(cls, "DummyLM")


def engines(cls: type) -> list[str]:
    return [package for name, package in _ENGINES.items() if extends(cls, name)]


def chunk_size(lm: Any) -> int:
    """How many requests go into one call on each rank by default, or 0 for all."""
    attributes = vars(lm)
    if engines(type(lm)):
        rebuilds_for_each_call = attributes.get("data_parallel_size", 1) > 1
        return 0 if rebuilds_for_each_call else ENGINE_CHUNK
    if is_remote(type(lm)) and is_built_in(type(lm)) and not extends(type(lm), "TemplateAPI"):
        return 1  # The older clients call one at a time, and each reply is stored as it arrives.
    if is_remote(type(lm)):
        return api_chunk(attributes.get("_concurrent", 1) * attributes.get("_batch_size", 1))
    return local_chunk(attributes.get("batch_size_per_gpu"))
