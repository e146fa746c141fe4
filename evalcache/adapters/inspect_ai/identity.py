"""Which model an Inspect model object is."""

import dataclasses
import os
import re
import sys
from typing import Any

from evalcache.adapters.objects import Observer, local_runtime, precision, unidentified
from evalcache.engine.settings import Settings
from evalcache.identity import memory, syntax
from evalcache.identity.config import EXECUTION, OPERATIONAL, Policy, build_identity, config_fields
from evalcache.identity.contents import Contents, Family, contents_of, patches_of
from evalcache.identity.runtime import version_of
from evalcache.identity.secrets import is_secret
from evalcache.identity.source import harness_sources
from evalcache.identity.values import is_scalar, is_setting
from evalcache.identity.weights import checkpoint_id, is_checkpoint
from evalcache.keys import ModelIdentity

POLICY = Policy(
    OPERATIONAL | {"client_timeout", "download_dir", "lazy_init", "retry_delay"},
    EXECUTION | {"enforce_eager"},
)

_SLOT = "_evalcache_observer"
# Inspect's own bookkeeping on a provider, and ours.
_NOT_THE_MODEL = frozenset({
    "api_key_vars", "client_requests", "evalcache_observer",  "http_hooks",
    "qualified_model_name",
})  # fmt: skip
# These providers hold their weights or their script. The others are clients.
_IN_PROCESS = ("HuggingFaceAPI", "TransformerLensAPI", "NNterpAPI", "MockLLM")
_WHEREABOUTS = ("model_path", "tokenizer_path", "tokenizer")
# What a built-in client takes from the environment, beside its URL.
_CLIENT_SETTINGS = ("api_version", "responses_api", "server_args", "service")
_AWS_ROUTING = re.compile(r"AWS_(ENDPOINT_URL.*|(DEFAULT_)?REGION|PROFILE)")

# The weights that each server of this process was first seen with.
_served: dict[str, str] = {}


def identify(model: Any, settings: Settings) -> ModelIdentity:
    api, cls = model.api, type(model.api)
    if settings.off:
        return unidentified(str(model))
    is_built_in = not is_custom(api)
    is_client = is_built_in and not _extends(cls, *_IN_PROCESS)
    found = patches_of(cls, _family()) if is_client else _observer(api).look(api, settings)
    arguments = _arguments(model, found, settings)
    facts: dict[str, Any] = {
        "harness": f"inspect {version_of('inspect_ai')}",
        "name": str(model),
        "backend": cls.__qualname__,
        "source": sorted(s[:16] for s in harness_sources(cls, "inspect_ai", ()) | found.sources),
    }
    doubt = found.doubt
    if weights := _own_server(api, settings):
        facts["weights"] = weights
        if _served.setdefault(api.model_name, weights) != weights:
            doubt = "its files have changed, and its server may still hold the old weights"
    else:
        facts["url"] = _url(api)
    if not (is_built_in or found.modules):
        named = {"model_name": api.model_name, **model.model_args}
        checkpoints = {name: str(value) for name, value in named.items() if is_checkpoint(value)}
        facts |= {
            f"weights.{k}": checkpoint_id(v, settings.digests) for k, v in checkpoints.items()
        }
    if is_client:
        found.fields |= {k: v for k in _CLIENT_SETTINGS if is_setting(v := vars(api).get(k))}
    if _extends(cls, "MockLLM") and not callable(model.model_args.get("custom_outputs") or len):
        doubt = "it gives its outputs in turn, whatever it is asked"

    is_local = bool(found.modules or weights)
    device = next((p.device for module in found.modules for p in module.parameters()), None)
    return build_identity(
        str(model),
        _flat(found.fields) | arguments,
        facts=facts | (precision() if found.modules else {}),
        runtime=local_runtime(device, "vllm", "sglang") if is_local else {},
        verified=is_built_in and is_local and not found.sources,
        strict=settings.strict,
        version=settings.model_version,
        doubt=doubt,
        policy=POLICY,
    )


def is_custom(api: Any) -> bool:
    return not type(api).__module__.startswith("inspect_ai.") or "generate" in vars(api)


def switches(api: Any) -> dict[str, Any]:
    """The plain attributes that only outside code assigns. They are checked at every call."""
    own = syntax.assigned_by_methods(*type(api).__mro__)
    return {
        k: v for k, v in vars(api).items() if is_scalar(v) and k not in own and not is_secret(k)
    }


def has_answered(api: Any) -> None:
    if _SLOT in vars(api):
        vars(api)[_SLOT].has_answered(api)


def through_sidecar(model: ModelIdentity) -> ModelIdentity:
    return dataclasses.replace(model, doubt="a sentinel sidecar must see each of its calls")


def _observer(api: Any) -> Observer:
    observer: Observer = vars(api).setdefault(_SLOT, Observer(_family()))
    return observer


def _family() -> Family:
    return Family(sys.modules["inspect_ai.model._model"].ModelAPI, {"generate"}, _NOT_THE_MODEL)


def _extends(cls: type, *names: str) -> bool:
    return any(b.__name__ in names and b.__module__.startswith("inspect_ai.") for b in cls.__mro__)


def _arguments(model: Any, found: Contents, settings: Settings) -> dict[str, Any]:
    """The model's arguments. Any code or weights among them are added to `found`."""
    is_transformers = type(model.api).__name__ == "HuggingFaceAPI"
    skipped = {"custom_outputs", *(_WHEREABOUTS if is_transformers else ())}
    given = {name: value for name, value in model.model_args.items() if name not in skipped}
    objects = {name: value for name, value in given.items() if not is_setting(value)}
    held = contents_of(
        {k: v for k, v in objects.items() if not memory.is_module(v) or v not in found.modules},
        _family(),
        with_globals=not settings.model_version,
    )
    found.sources |= held.sources
    found.modules += held.modules
    plain = {name: value for name, value in given.items() if name not in objects}
    fields = {f"argument.{name}": value for name, value in config_fields(plain).items()}
    return fields | {f"argument{name}": value for name, value in held.fields.items()}


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    """Open the dicts of arguments that providers keep, so that the policy sees their names."""
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        if name.endswith("_args") and isinstance(value, dict):
            flat |= {f"{name}.{key}": member for key, member in value.items()}
        else:
            flat[name] = value
    return flat


def _url(api: Any) -> Any:
    if _extends(type(api), "VLLMAPI"):  # It has no client until its first call.
        url = api._server.base_url or api._init_base_url or os.environ.get("VLLM_BASE_URL")
    else:
        client = getattr(vars(api).get("client"), "base_url", None)
        url = client or api._client_endpoint() or vars(api).get("endpoint_url")
    url = url and str(url).rstrip("/")
    if _extends(type(api), "BedrockAPI", "SagemakerAPI"):
        return [url, {k: v for k, v in sorted(os.environ.items()) if _AWS_ROUTING.fullmatch(k)}]
    return url


def _own_server(api: Any, settings: Settings) -> str | None:
    """The weights of a vLLM or SGLang server that Inspect starts, on a new port each time."""
    if _extends(type(api), "VLLMAPI") and (api._server.process or not _url(api)):
        parts = [(api.base_model, api.server_args.get("revision"))]
        parts += [(api.adapter.path, api.adapter.revision)] if api.adapter else []
    elif _extends(type(api), "SGLangAPI") and not api.server_found:
        parts = [(api.model_name, api.server_args.get("revision"))]
    else:
        return None
    return "+".join(checkpoint_id(name, settings.digests, revision=at) for name, at in parts)
