"""How a lighteval model stands in memory, where its config and files cannot tell."""

import contextlib
from collections.abc import Iterator
from typing import Any

from evalcache.adapters.lighteval.backends import CUSTOM, backend_of, is_built_in
from evalcache.adapters.lighteval.state import State, family, own
from evalcache.canonical import digest
from evalcache.identity import memory
from evalcache.identity.contents import contents_of
from evalcache.identity.values import settings_among

# The copies of its config that a built-in backend really reads.
_WORKING_SETTINGS = (
    "_add_special_tokens", "continuous_batching", "generation_config_dict", "generation_parameters",
    "multichoice_continuations_start_space", "pairwise_tokenization", "provider",
    "sampling_params", "skip_special_tokens", "use_chat_template",
)  # fmt: skip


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
    return ((name, value) for name, value in _held(model) if issubclass(type(value), family().base))


def accelerator(model: Any) -> Any:
    weightless = State.of(model).weightless
    return own(model if weightless is None else weightless).get("accelerator")


def was_overwritten(model: Any) -> bool:
    mapped = State.of(model).mapped_files
    return bool(mapped and mapped.were_overwritten(lambda: modules(model).values()))


@contextlib.contextmanager
def answering(model: Any) -> Iterator[None]:
    """What changes in a custom model during this block, and in those it wraps, is its own doing."""
    with contextlib.ExitStack() as stack:
        if not (is_built_in(type(model)) or State.of(model).load):
            stack.enter_context(State.of(model).occupied())
            stack.enter_context(State.of(model).observer.answering(model))
            for _, inner in inner_models(model):
                if not State.of(inner).busy:
                    stack.enter_context(answering(inner))
        yield


def _held(model: Any) -> Iterator[tuple[str, Any]]:
    """What a model holds, such as the network in a `pipeline`. A built-in one holds it directly."""
    with State.of(model).working():
        parts = contents_of(model, family(), with_globals=False, with_digests=False).parts
    for name, part in parts.items():
        if name and not ("." in name and is_built_in(type(model))):
            yield name, part
            if name == "processor":
                yield from ((f"processor.{key}", member) for key, member in vars(part).items())
