"""How a lighteval model stands in memory, where its config and files cannot tell."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from evalcache.adapters.lighteval.backends import CUSTOM, backend_of, is_built_in
from evalcache.adapters.lighteval.state import State, own
from evalcache.canonical import digest
from evalcache.identity import memory
from evalcache.identity.values import is_scalar, settings_among

# The copies of its config that a built-in backend really reads.
_WORKING_SETTINGS = (
    "_add_special_tokens", "continuous_batching", "generation_config_dict", "generation_parameters",
    "multichoice_continuations_start_space", "pairwise_tokenization", "provider",
    "sampling_params", "skip_special_tokens", "use_chat_template",
)  # fmt: skip
_SEARCH_DEPTH = 3
_WIDEST_CONTAINER = 64


def snapshot(model: Any) -> dict[str, Any]:
    attributes, backend = own(model), backend_of(type(model))
    state: dict[str, Any] = {
        f"{name}.weights": f"tensors:{memory.module_digest(module)}"
        for name, module in modules(model).items()
    }
    if backend is not CUSTOM:
        settings = {name: attributes.get(name) for name in _WORKING_SETTINGS}
        if prompts := attributes.get("prompt_manager"):
            settings["prompts"] = [settings_among(vars(prompts)), memory.code_digest(type(prompts))]
        if not backend.is_remote:
            settings["max_length"] = attributes.get("_max_length")
        state |= {name: digest("setting", {name: value}) for name, value in settings.items()}
    if backend.name != "dummy":
        for name, value in _held(model):
            if memory.is_tokenizer(value):
                state[f"{name}.tokenizer"] = memory.tokenizer_digest(value)
            elif memory.is_processor(value):
                state[name] = digest("processor", value.to_json_string())
    return state


def modules(model: Any) -> dict[str, Any]:
    """The torch modules that a model is or holds."""
    if memory.is_module(model):
        return {"self": model}
    return {name: value for name, value in _held(model) if memory.is_module(value)}


def inner_models(model: Any) -> Iterator[tuple[str, Any]]:
    """The lighteval models that a custom one wraps."""
    return ((name, value) for name, value in _held(model) if _is_lighteval_model(value))


def accelerator(model: Any) -> Any:
    weightless = State.of(model).weightless
    return own(model if weightless is None else weightless).get("accelerator")


def was_overwritten(model: Any) -> bool:
    mapped = State.of(model).mapped_files
    return bool(mapped and mapped.were_overwritten(lambda: modules(model).values()))


def _is_lighteval_model(value: object) -> bool:
    return issubclass(type(value), sys.modules["lighteval.models.abstract_model"].LightevalModel)


def _held(model: Any) -> Iterator[tuple[str, Any]]:
    """The objects within a few steps of a model, such as the network in a `pipeline`."""
    # An accelerator also holds every other model of a training loop.
    level = [(k, v) for k, v in own(model).items() if k not in ("accelerator", "_cache")]
    seen = {id(model), id(State.of(model))}
    if "processor" in own(model):
        level += [(f"processor.{k}", v) for k, v in _members(own(model)["processor"])]
    for _ in range(1 if is_built_in(type(model)) else _SEARCH_DEPTH):
        below: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) in seen or is_scalar(value) or isinstance(value, type | ModuleType):
                continue
            seen.add(id(value))
            yield name, value
            if not (memory.is_module(value) or _is_lighteval_model(value)):
                below += [(f"{name}.{key}", member) for key, member in _members(value)]
        level = below


def _members(value: Any) -> list[tuple[Any, Any]]:
    members = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
    if not isinstance(members, dict | list | tuple) or len(members) > _WIDEST_CONTAINER:
        return []
    return list(members.items() if isinstance(members, dict) else enumerate(members))
