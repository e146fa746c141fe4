"""Which model an Inspect model object is."""

import dataclasses
import os
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from evalcache.adapters.objects import (
    Observer,
    before_answering,
    local_runtime,
    precision,
    unidentified,
)
from evalcache.engine.served import as_served
from evalcache.identity import memory
from evalcache.identity.config import EXECUTION, OPERATIONAL, Policy, build_identity, config_fields
from evalcache.identity.contents import Contents, Family, contents_of, declares_key, patches_of
from evalcache.identity.runtime import version_of
from evalcache.identity.secrets import is_secret
from evalcache.identity.source import harness_sources
from evalcache.identity.values import is_scalar, is_setting
from evalcache.keys import ModelIdentity
from evalcache.run.checkpoints import checkpoint_id, is_checkpoint
from evalcache.run.state import Run

POLICY = Policy(
    OPERATIONAL | {"client_timeout", "download_dir", "lazy_init", "retry_delay"},
    EXECUTION | {"enforce_eager"},
)

SLOT, STARTED_WITH = "_evalcache_observer", "_evalcache_started_with"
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


def identify(model: Any, run: Run) -> ModelIdentity:
    api, cls = model.api, type(model.api)
    if run.off:
        return unidentified(str(model))
    is_built_in = not is_custom(api)
    found = patches_of(cls, family()) if is_client(api) else observer(api).look(api, run)
    arguments = {} if declares_key(cls) else _arguments(model, found, run)
    facts: dict[str, Any] = {
        "harness": f"inspect {version_of('inspect_ai')}",
        "name": str(model),
        "backend": cls.__qualname__,
        "source": sorted(s[:16] for s in harness_sources(cls, "inspect_ai", ()) | found.sources),
    }
    doubt = found.doubt
    if weights := _own_server(api, run):
        facts["weights"] = weights
        for name, value in api.server_args.items():  # Such as a chat template or a tokenizer.
            is_file = isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113
            if is_file or (name == "tokenizer" and value):
                facts[f"weights.{name}"] = checkpoint_id(run, value)
        if _served.setdefault(api.model_name, weights) != weights:
            doubt = "its files have changed, and its server may still hold the old weights"
    else:
        facts["url"] = _url(api)
    if not (is_built_in or found.modules):
        named = {"model_name": api.model_name, **model.model_args}
        checkpoints = {
            name: str(value) for name, value in named.items() if is_checkpoint(run, value)
        }
        facts |= {f"weights.{k}": checkpoint_id(run, v) for k, v in checkpoints.items()}
    if is_client(api):
        found.fields |= {k: v for k in _CLIENT_SETTINGS if is_setting(v := vars(api).get(k))}
    if _extends(cls, "MockLLM") and not callable(model.model_args.get("custom_outputs") or len):
        doubt = "it gives its outputs in turn, whatever it is asked"

    is_local = bool(found.modules or weights)
    device = next((p.device for module in found.modules for p in module.parameters()), None)
    identity = build_identity(
        str(model),
        _flat(found.fields) | arguments,
        facts=facts | (precision() if found.modules else {}),
        runtime=local_runtime(device, "vllm", "sglang") if is_local else {},
        verified=is_built_in and is_local and not found.sources,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=harness_sources(cls, "inspect_ai", ()),
        doubt=doubt,
        policy=POLICY.for_class(is_built_in=is_built_in),
    )
    if not isinstance(facts.get("url"), str) or not is_client(api):
        return identity
    name = api.service_model_name() if hasattr(api, "service_model_name") else api.model_name
    key = vars(api).get("api_key")
    return as_served(run, identity, facts["url"], name, key and f"Bearer {key}")


def is_vllm(api: Any, model: ModelIdentity) -> bool:
    return _extends(type(api), "VLLMAPI") or model.keyed.get("server.backend") == "vLLM"


def has_its_own_arguments(api: Any) -> bool:
    """Two vLLM models of one name share the server that was started first, as it was started."""
    server = vars(api).get("_server")
    started = getattr(server, "process", None) and vars(server).get(STARTED_WITH)
    return not started or started == [api.server_args]


def is_custom(api: Any) -> bool:
    return not type(api).__module__.startswith("inspect_ai.") or "generate" in vars(api)


def outline(api: Any, run: Run) -> dict[str, Any]:
    """All but the weights. It is checked at every call, as a solver may change a provider."""
    if run.off or is_client(api):
        return {k: v for k, v in vars(api).items() if is_scalar(v) and not is_secret(k, v)}
    return observer(api).look(api, run, with_digests=False).fields


def answering(api: Any, run: Run) -> AbstractContextManager[None]:
    return nullcontext() if run.off or is_client(api) else observer(api).answering(api)


def is_client(api: Any) -> bool:
    return not (is_custom(api) or _extends(type(api), *_IN_PROCESS))


def through_sidecar(model: ModelIdentity) -> ModelIdentity:
    return dataclasses.replace(model, doubt="a sentinel sidecar must see each of its calls")


def observer(api: Any) -> Observer:
    found: Observer = vars(api).setdefault(SLOT, Observer(family()))
    return found


def family() -> Family:
    return Family(sys.modules["inspect_ai.model._model"].ModelAPI, _NOT_THE_MODEL)


def _extends(cls: type, *names: str) -> bool:
    return any(b.__name__ in names and b.__module__.startswith("inspect_ai.") for b in cls.__mro__)


def _arguments(model: Any, found: Contents, run: Run) -> dict[str, Any]:
    """The model's arguments. Any code or weights among them are added to `found`."""
    is_transformers = type(model.api).__name__ == "HuggingFaceAPI"
    skipped = {"custom_outputs", *(_WHEREABOUTS if is_transformers else ())}
    given = {name: value for name, value in model.model_args.items() if name not in skipped}
    objects = {name: value for name, value in given.items() if not is_setting(value)}
    held = contents_of(
        {k: v for k, v in objects.items() if not memory.is_module(v) or v not in found.modules},
        family(),
        with_globals=not run.model_version,
    )
    found.sources |= held.sources
    found.parts |= {f"argument{name}": part for name, part in held.parts.items()}
    plain = {name: value for name, value in given.items() if name not in objects}
    # An empty list may be a log, which the provider fills.
    plain = {
        k: type(v)() for k, v in plain.items() if type(v) in (list, dict, set, tuple)
    } | before_answering(type(model.api), plain)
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
        resolved = getattr(api, "_client_endpoint", lambda: api.base_url)
        url = client or resolved() or vars(api).get("endpoint_url")
    url = url and str(url).rstrip("/")
    if _extends(type(api), "BedrockAPI", "SagemakerAPI"):
        return [url, {k: v for k, v in sorted(os.environ.items()) if _AWS_ROUTING.fullmatch(k)}]
    return url


def _own_server(api: Any, run: Run) -> str | None:
    """The weights of a vLLM or SGLang server that Inspect starts, on a new port each time."""
    if _extends(type(api), "VLLMAPI") and (api._server.process or not _url(api)):
        parts = [(api.base_model, api.server_args.get("revision"))]
        parts += [(api.adapter.path, api.adapter.revision)] if api.adapter else []
    elif _extends(type(api), "SGLangAPI") and not api.server_found:
        parts = [(api.model_name, api.server_args.get("revision"))]
    else:
        return None
    return "+".join(checkpoint_id(run, name, revision=at) for name, at in parts)
