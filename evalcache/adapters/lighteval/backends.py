"""What sets each of lighteval's backends apart, and how to read a model's config."""

import dataclasses
from typing import Any

from evalcache.adapters.client.chunks import ENGINE_CHUNK, LOCAL_CHUNK, api_chunk, local_chunk
from evalcache.adapters.lighteval.state import State, raw_attributes


@dataclasses.dataclass(frozen=True)
class Backend:
    """The traits of one kind of lighteval model."""

    name: str
    # The config fields that name a folder or a Hub model.
    checkpoint_fields: tuple[str, ...] = ()
    # The packages that compute its answers.
    packages: tuple[str, ...] = ()
    # How many requests go into one call to a local model by default.
    chunk: int = LOCAL_CHUNK
    is_remote: bool = False
    # Whether its constructor can be put off until the first miss.
    can_load_later: bool = False
    # Whether it returns "" for a call that ran out of retries.
    empty_is_failure: bool = False
    # Whether its tensors and its random stream are in this process, unlike an engine's.
    runs_on_torch: bool = False


_TORCH = ("torch", "transformers")
TRANSFORMERS = Backend(
    "transformers",
    ("model_name", "base_model", "tokenizer"),
    _TORCH,
    can_load_later=True,
    runs_on_torch=True,
)
VLLM = Backend(
    "vllm", ("model_name", "tokenizer"), (*_TORCH, "vllm"), ENGINE_CHUNK, can_load_later=True
)
CUSTOM = Backend("custom")
LITELLM = Backend("litellm", (), ("litellm",), is_remote=True, empty_is_failure=True)
NANOTRON = Backend("nanotron", (), ("torch", "nanotron"))

_BY_CLASS = {
    "TransformersModel": TRANSFORMERS,
    "VLMTransformersModel": Backend(
        "vlm", ("model_name", "processor"), _TORCH, can_load_later=True, runs_on_torch=True
    ),
    "VLLMModel": VLLM,
    "SGLangModel": Backend(
        "sglang", ("model_name",), (*_TORCH, "sglang"), ENGINE_CHUNK, can_load_later=True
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
    """Return the built-in backend that a class is or extends, or else `CUSTOM`."""
    for base in cls.__mro__:
        if _is_lightevals(base) and base.__name__ in _BY_CLASS:
            return _BY_CLASS[base.__name__]
    return CUSTOM


def is_built_in(cls: type) -> bool:
    """Return whether lighteval itself defines this backend. A user's subclass is not built in."""
    return _is_lightevals(cls) and backend_of(cls) is not CUSTOM


def config_of(model: Any) -> Any:
    """Return a model's config, or {} if it has none.

    A custom model need not keep it as `config`, so this also tries the ones that its constructor
    and its SampleCache were given.
    """
    state = State.of(model)
    with state.working():
        config = getattr(model, "config", None)
    cache = raw_attributes(model).get("_cache")
    candidates = (config, state.config, getattr(cache, "model_config", None))
    return next((candidate for candidate in candidates if candidate is not None), {})


def is_sampled(config: Any) -> bool:
    """Return whether a model's config has a temperature above zero."""
    return bool(_generation_setting(config, "temperature"))


def chunk_size(backend: Backend, config: Any) -> int:
    """Return how many requests go into one call by default, or 0 for all."""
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
    """Return a setting from the config's `generation_parameters`, or from the config itself."""
    nested = getattr(getattr(config, "generation_parameters", None), name, None)
    return nested or getattr(config, name, nested)


def _is_lightevals(cls: type) -> bool:
    return cls.__module__.startswith("lighteval.models.")
