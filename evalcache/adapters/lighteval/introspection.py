"""Reads what a lighteval model holds in memory, which may differ from its config and files."""

from collections.abc import Iterator
from typing import Any

from evalcache.adapters.lighteval.backends import CUSTOM, backend_of
from evalcache.adapters.lighteval.state import State, raw_attributes
from evalcache.canonical import digest
from evalcache.identity import memory
from evalcache.identity.values import settings_among

# A built-in backend copies these settings from its config, and from then on reads only the copies.
_COPIED_SETTINGS = (
    "_add_special_tokens", "continuous_batching", "generation_config_dict", "generation_parameters",
    "multichoice_continuations_start_space", "pairwise_tokenization", "provider",
    "sampling_params", "skip_special_tokens", "use_chat_template",
)  # fmt: skip


def snapshot(model: Any) -> dict[str, Any]:
    """Return digests of a model's weights, settings and tokenizers as they are now, by name."""
    attributes, backend = raw_attributes(model), backend_of(type(model))
    state: dict[str, Any] = {
        f"{name}.weights": f"tensors:{memory.module_digest(module)}"
        for name, module in modules(model).items()
    }
    if backend is not CUSTOM:
        settings = {name: attributes.get(name) for name in _COPIED_SETTINGS}
        if prompts := attributes.get("prompt_manager"):
            settings["prompts"] = [settings_among(vars(prompts)), memory.code_digest(type(prompts))]
        if not backend.is_remote:
            settings["max_length"] = attributes.get("_max_length")
        state |= {name: digest("setting", {name: value}) for name, value in settings.items()}
    if backend.name not in ("custom", "dummy"):
        for name, value in _attributes(model):
            if memory.is_tokenizer(value):
                state[f"{name}.tokenizer"] = memory.tokenizer_digest(value)
            elif memory.is_processor(value):
                state[name] = digest("processor", value.to_json_string())
    return state


def modules(model: Any) -> dict[str, Any]:
    """Return the torch modules that a model is or holds, by attribute name."""
    if memory.is_module(model):
        return {"self": model}
    return {name: value for name, value in _attributes(model) if memory.is_module(value)}


def accelerator(model: Any) -> Any:
    """Return a model's `Accelerator`, if it has one, even before its weights are loaded."""
    weightless = State.of(model).weightless
    return raw_attributes(model if weightless is None else weightless).get("accelerator")


def was_overwritten(model: Any) -> bool:
    """Return whether the files that back a model's weights were rewritten since the last check."""
    mapped = State.of(model).mapped_files
    return bool(mapped and mapped.were_overwritten(lambda: modules(model).values()))


def chat_template(model: Any, config: Any) -> Any:
    """Return the template that the backend applies, or its tokenizer's dict of them."""
    state = State.of(model)
    if state.load and state.weightless is None:
        return _template_in_files(config)
    members = raw_attributes(state.weightless or model)
    holder = members.get("processor") or members.get("_tokenizer")
    is_applied = members.get("use_chat_template", True)
    return getattr(holder, "chat_template", None) if is_applied else None


def _template_in_files(config: Any) -> Any:
    """Load only the tokenizer of a model that is not constructed yet, and return its template."""
    from transformers import AutoProcessor, AutoTokenizer

    if getattr(config, "override_chat_template", None) is False:
        return None
    loader = AutoProcessor if hasattr(config, "processor") else AutoTokenizer
    name = getattr(config, "processor", None) or getattr(config, "tokenizer", None)
    try:
        return loader.from_pretrained(
            name or config.model_name,
            revision=getattr(config, "revision", None),
            trust_remote_code=getattr(config, "trust_remote_code", False),
        ).chat_template
    except (OSError, ValueError):  # Its engine reads a format that has no such template.
        return None


def _attributes(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield a model's attributes, and those of its processor, each with its name."""
    for name, value in list(raw_attributes(model).items()):
        yield name, value
        if name == "processor" and memory.is_processor(value):
            yield from ((f"processor.{key}", member) for key, member in vars(value).items())
