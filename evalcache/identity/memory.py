"""Hashes torch modules and tokenizers as they are in memory, for a model that is already loaded.

The `is_` functions recognise an object without importing torch or transformers.
"""

import json
import sys
from typing import Any

from blake3 import blake3

from evalcache.canonical import digest
from evalcache.identity.runtime import version_of
from evalcache.identity.source import FRAMEWORKS, class_sources
from evalcache.identity.values import settings_among

# These fields say where a model came from, and do not affect what it computes.
_PROVENANCE = {"name_or_path", "_name_or_path", "_commit_hash", "transformers_version"}
# These attributes of peft's layers are private, but they choose which weights are used.
_ADAPTER_SWITCHES = {"_active_adapter", "_disable_adapters"}


def is_module(value: object) -> bool:
    """Return whether a value is a torch.nn.Module."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def is_tokenizer(value: object) -> bool:
    """Return whether a value is a transformers tokenizer."""
    return hasattr(type(value), "get_vocab") and hasattr(type(value), "special_tokens_map")


def is_processor(value: object) -> bool:
    """Return whether a value is a transformers processor, such as one for images."""
    return hasattr(type(value), "to_json_string") and "rocessor" in type(value).__name__


def is_transformers_config(value: object) -> bool:
    """Return whether a value is a transformers model config or generation config."""
    bases = {base.__name__.lower() for base in type(value).__mro__}
    is_config = "pretrainedconfig" in bases or "generationconfig" in bases
    return is_config and hasattr(value, "to_json_string")


def module_digest(module: Any) -> str:
    """Return a digest of a module's tensors, layer settings, code and configs, on any device."""
    state = {**dict(module.named_buffers()), **module.state_dict()}
    configs = [getattr(module, name, None) for name in ("config", "generation_config")]
    return digest(
        "module",
        [
            {name: _tensor_content(value) for name, value in sorted(state.items())},
            [
                [name, type(layer).__name__, _layer_settings(layer)]
                for name, layer in module.named_modules()
            ],
            sorted(map(code_digest, {type(layer) for layer in module.modules()})),
            [config_text(config) for config in configs if hasattr(config, "to_json_string")],
        ],
    )


def array_digest(array: Any) -> str:
    """Return a digest of a torch tensor or a numpy array."""
    return digest("array", _tensor_content(array) if hasattr(array, "detach") else array)


def why_unhashable(module: Any) -> str | None:
    """Return why `module_digest` could miss a change of this module's answers, or else None."""
    if any(tensor.is_meta for tensor in module.state_dict().values() if hasattr(tensor, "is_meta")):
        return "some of its weights are offloaded"
    for layer in module.modules():
        hooks = [*layer._forward_hooks.values(), *layer._forward_pre_hooks.values()]
        if "forward" in vars(layer):
            hooks.append(layer.forward)
        for hook in hooks:
            defined_in = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if defined_in.partition(".")[0] not in FRAMEWORKS:
                return "it has a forward hook or a replaced forward, whose effect cannot be hashed"
    return None


def tokenizer_digest(tokenizer: Any) -> str:
    """Return a digest of a tokenizer's rules, special tokens, chat template and padding."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        # Each call leaves its own padding and truncation behind in these two.
        rules = json.dumps({**rules, "padding": None, "truncation": None}, sort_keys=True)
    else:
        rules = json.dumps(tokenizer.get_vocab(), sort_keys=True)
    names = ("chat_template", "padding_side", "truncation_side", "clean_up_tokenization_spaces")
    special = json.dumps(tokenizer.special_tokens_map, sort_keys=True, default=str)
    return digest("tokenizer", [rules, special, [getattr(tokenizer, n, None) for n in names]])


def autocast() -> dict[str, str]:
    """Return the dtype of each kind of device for which the caller has turned torch.autocast on."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "get_autocast_dtype"):
        return {}
    devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    return {device: str(torch.get_autocast_dtype(device)) for device in devices}


def transformers_major_version() -> int:
    """Return the major version of transformers, which decides the dtype that it loads by default.

    Version 4 loads in float32, and version 5 in the checkpoint's own dtype.
    """
    return int((version_of("transformers") or "0").partition(".")[0])


def code_digest(cls: type) -> str:
    """Return a digest of a class's name and, unless it is a framework's, of its source."""
    sources = sorted(class_sources(cls, FRAMEWORKS | {"lighteval"}))
    return digest("code", [cls.__name__, sources, {}])  # Stored keys hold the empty dict.


def _layer_settings(layer: Any) -> dict[str, Any]:
    """Return a layer's public settings, and the tensors that it holds as plain attributes."""
    members = vars(layer)
    tensor = sys.modules["torch"].Tensor
    named = {
        name: value
        for name, value in sorted(members.items())
        if (name in _ADAPTER_SWITCHES or not name.startswith("_")) and name not in _PROVENANCE
    }
    loose = {
        name: _tensor_content(v) for name, v in sorted(members.items()) if isinstance(v, tensor)
    }
    return settings_among(named) | loose


def config_text(config: Any) -> str:
    """Return all of a transformers config as JSON, but for the fields that say where it is from."""
    fields = json.loads(config.to_json_string(use_diff=False))
    return json.dumps({k: v for k, v in fields.items() if k not in _PROVENANCE}, sort_keys=True)


def _tensor_content(value: Any) -> Any:
    """Return a tensor's dtype, shape and hash. Any other value is returned as it is."""
    import torch

    if isinstance(value, list | tuple):
        return [_tensor_content(member) for member in value]
    if not isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "__tensor_flatten__"):  # Sharded and quantised tensors wrap plain ones.
        return [_tensor_content(getattr(value, name)) for name in value.__tensor_flatten__()[0]]
    if value.is_meta:
        return None
    if value.is_quantized:
        value = value.dequantize()
    raw = value.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return [str(value.dtype), list(value.shape), blake3(raw, max_threads=blake3.AUTO).hexdigest()]
