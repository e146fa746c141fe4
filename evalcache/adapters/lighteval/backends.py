"""What sets each of lighteval's backends apart."""

import dataclasses
from typing import Any

from evalcache.adapters.client.chunks import ENGINE_CHUNK, LOCAL_CHUNK, api_chunk, local_chunk
from evalcache.adapters.lighteval.state import State, own


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    # Config fields that name a folder or a Hub model.
    checkpoint_fields: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    chunk: int = LOCAL_CHUNK
    is_remote: bool = False
    can_wait: bool = False
    empty_is_failure: bool = False
    # Its tensors and its random stream are in this process.
    runs_on_torch: bool = False


_TORCH = ("torch", "transformers")
TRANSFORMERS = Backend(
    "transformers",
    ("model_name", "base_model", "tokenizer"),
    _TORCH,
    can_wait=True,
    runs_on_torch=True,
)
CUSTOM = Backend("custom")
LITELLM = Backend("litellm", (), ("litellm",), is_remote=True, empty_is_failure=True)
NANOTRON = Backend("nanotron", (), ("torch", "nanotron"))

_BY_CLASS = {
    "TransformersModel": TRANSFORMERS,
    "VLMTransformersModel": Backend(
        "vlm", ("model_name", "processor"), _TORCH, can_wait=True, runs_on_torch=True
    ),
    "VLLMModel": Backend(
        "vllm", ("model_name", "tokenizer"), (*_TORCH, "vllm"), ENGINE_CHUNK, can_wait=True
    ),
    "SGLangModel": Backend(
        "sglang", ("model_name",), (*_TORCH, "sglang"), ENGINE_CHUNK, can_wait=True
    ),
    "NanotronLightevalModel": NANOTRON,
    "LiteLLMClient": LITELLM,
    "InferenceProvidersClient": Backend(
        "inference-providers", is_remote=True, empty_is_failure=True
    ),
    "InferenceEndpointModel": Backend("endpoint", is_remote=True),
    "DummyModel": Backend("dummy"),
}


def backend_of(cls: type) -> Backend:
    """The built-in backend that a class is or extends."""
    for base in cls.__mro__:
        if _is_lightevals(base) and base.__name__ in _BY_CLASS:
            return _BY_CLASS[base.__name__]
    return CUSTOM


def is_built_in(cls: type) -> bool:
    return _is_lightevals(cls) and backend_of(cls) is not CUSTOM


def config_of(model: Any) -> Any:
    state = State.of(model)
    with state.working():
        config = getattr(model, "config", None)
    cache = own(model).get("_cache")
    candidates = (config, state.config, getattr(cache, "model_config", None))
    return next((candidate for candidate in candidates if candidate is not None), {})


def is_sampled(config: Any) -> bool:
    return bool(_generation_setting(config, "temperature"))


def chunk_size(backend: Backend, config: Any) -> int:
    """How many requests go into one call by default, or 0 for all."""
    if getattr(config, "data_parallel_size", 1) > 1 and not getattr(config, "is_async", False):
        return 0  # vLLM would rebuild its engines for each call.
    seeded = _generation_setting(config, "seed") is not None
    if backend in (CUSTOM, NANOTRON) and seeded and is_sampled(config):
        return 0  # It may seed each call, and every chunk would then draw the same numbers.
    if backend.is_remote:
        return api_chunk(concurrency(config))
    return local_chunk(getattr(config, "batch_size", None), backend.chunk)


def concurrency(config: Any) -> int:
    """Return how many calls an API backend makes at once."""
    names = ("concurrent_requests", "parallel_calls_count", "batch_size")
    return max(getattr(config, name, None) or 1 for name in names)


def _generation_setting(config: Any, name: str) -> Any:
    nested = getattr(getattr(config, "generation_parameters", None), name, None)
    return nested or getattr(config, name, nested)


def _is_lightevals(cls: type) -> bool:
    return cls.__module__.startswith("lighteval.models.")
