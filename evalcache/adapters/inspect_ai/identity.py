"""Which model an Inspect model object is."""

import dataclasses
import os
import re
from typing import Any

from evalcache.adapters.dates import date_facts
from evalcache.adapters.models import (
    USER_CLASS,
    HarnessCode,
    autocast_facts,
    declared_key,
    has_cache_key,
    identify_code,
    local_runtime,
    plain_arguments,
    unidentified,
)
from evalcache.adapters.routes import lora_adapters_in
from evalcache.hooks.fetch import Connection
from evalcache.hooks.run import Run
from evalcache.identity import memory
from evalcache.identity.attributes import Attributes
from evalcache.identity.checkpoints import checkpoint_id, is_checkpoint
from evalcache.identity.config import EXECUTION, OPERATIONAL, Policy, build_identity, config_fields
from evalcache.identity.hosted import provider_url
from evalcache.identity.runtime import version_of
from evalcache.identity.secrets import is_secret
from evalcache.identity.servers import Server
from evalcache.identity.values import is_scalar, is_setting
from evalcache.keys import ModelIdentity

CODE = HarnessCode(
    "inspect_ai",
    (),
    unrelated="_cli|_display|_view|agent|analysis|dataset|log|scorer|solver",
    helper_modules=re.compile(r"inspect_ai\.model\.(_openai.*|_providers\.(_.*|util.*))"),
)
POLICY = Policy(
    OPERATIONAL | {"client_timeout", "download_dir", "lazy_init", "retry_delay"},
    EXECUTION | {"enforce_eager"},
)

_ARGUMENTS, STARTED_WITH = "_evalcache_arguments", "_evalcache_started_with"
# Inspect's own bookkeeping on a provider.
_NOT_THE_MODEL = ("api_key_vars", "client_requests", "http_hooks", "qualified_model_name")
# These providers hold their weights or their script. The others are clients.
_IN_PROCESS = ("HuggingFaceAPI", "TransformerLensAPI", "NNterpAPI", "MockLLM")
_WHEREABOUTS = ("model_path", "tokenizer_path", "tokenizer")
# What a built-in client takes from the environment, beside its URL.
_CLIENT_SETTINGS = ("api_version", "responses_api", "server_args", "service")
_AWS_ROUTING = re.compile(r"AWS_(ENDPOINT_URL.*|(DEFAULT_)?REGION|PROFILE)")

# The weights that each server of this process was first seen with.
_served: dict[str, str] = {}


def identify(model: Any, run: Run) -> ModelIdentity:
    """Identify a model by its provider's object. An API's client also has a `server_of`."""
    api, cls, name = model.api, type(model.api), str(model)
    if run.off:
        return unidentified(name)
    built_in, declared = not is_custom(api), declared_key(api)
    is_named = bool(declared) or run.model_version is not None
    if not (built_in or is_named):
        return unidentified(name, USER_CLASS)
    attributes = Attributes.of(api, _NOT_THE_MODEL)
    code = identify_code(
        cls, CODE, attributes, is_local=bool(attributes.modules), is_built_in=built_in
    )
    if code.why_user_code and not is_named:
        return unidentified(name, code.why_user_code)

    facts = {"harness": f"inspect {version_of('inspect_ai')}", "name": name}
    facts |= {"backend": cls.__qualname__} | code.facts
    why_uncached = attributes.why_unhashable
    if weights := _own_server(api, run):
        facts |= {"weights": weights} | _files_of_own_server(api, run)
        if _served.setdefault(api.model_name, weights) != weights:
            why_uncached = "its files have changed, and its server may still hold the old weights"
    else:
        facts["url"] = _url(api)
    if _extends(cls, "MockLLM") and not callable(model.model_args.get("custom_outputs") or len):
        why_uncached = "it gives its outputs in turn, whatever it is asked"
    if _extends(cls, "HuggingFaceAPI") and vars(api).get("use_chat_template") is not False:
        facts |= date_facts(run, vars(api).get("chat_template") or api.tokenizer.chat_template)
    if built_in:
        fields = _of_built_in(model, attributes)
    else:
        arguments = vars(api).setdefault(_ARGUMENTS, plain_arguments(model.model_args))
        fields = {f"argument.{key}": value for key, value in arguments.items()} | declared
        fields |= {} if has_cache_key(cls) else attributes.weights()
        for key, value in {"model_name": api.model_name, **arguments}.items():
            if is_checkpoint(run, value):
                facts[f"weights.{key}"] = checkpoint_id(run, str(value))

    modules = attributes.modules.values()
    is_local = bool(modules or weights)
    device = next((tensor.device for module in modules for tensor in module.parameters()), None)
    return build_identity(
        name,
        fields,
        facts=facts | (autocast_facts() if modules else {}),
        runtime=local_runtime(device, "vllm", "sglang") if is_local else {},
        verified=is_local and not code.why_user_code,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=code.harness_sources,
        why_uncached=None if is_named else why_uncached,
        policy=POLICY.for_class(is_built_in=built_in),
    )


def server_of(model: Any, identity: ModelIdentity, config: Any) -> Server | None:
    """Return where a call with this config goes, or None if the provider answers it itself."""
    api, cls = model.api, type(model.api)
    is_client = any(map(_is_provider, cls.__mro__)) and not _extends(cls, *_IN_PROCESS)
    if not is_client or "url" not in identity.keyed:
        return None
    url = _url(api)
    url = url[0] if isinstance(url, list) else url
    name = api.service_model_name() if hasattr(api, "service_model_name") else api.model_name
    connection = Connection.with_key(vars(api).get("api_key"))
    if sent := getattr(vars(api).get("client"), "default_headers", None):
        own = {key: value for key, value in sent.items() if isinstance(value, str)}
        connection = Connection({**connection.headers, **own})
    connection = Connection({**connection.headers, **(config.extra_headers or {})})
    url = url or provider_url(str(model).partition("/")[0])
    return Server.at(url, name, connection, adapters=lora_adapters_in([config.extra_body or {}]))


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
    """Return what is cheap to check at every call, since a solver may change a provider."""
    if run.off:
        return {}
    if is_custom(api):
        return declared_key(api)
    if is_client(api):
        return {k: v for k, v in vars(api).items() if is_scalar(v) and not is_secret(k, v)}
    return Attributes.of(api, _NOT_THE_MODEL).settings()


def is_client(api: Any) -> bool:
    return not (is_custom(api) or _extends(type(api), *_IN_PROCESS))


def through_sidecar(model: ModelIdentity) -> ModelIdentity:
    return dataclasses.replace(model, why_uncached="a sentinel sidecar must see each of its calls")


def _is_provider(cls: type) -> bool:
    return cls.__module__.startswith("inspect_ai.model._providers.")


def _extends(cls: type, *names: str) -> bool:
    return any(b.__name__ in names and b.__module__.startswith("inspect_ai.") for b in cls.__mro__)


def _of_built_in(model: Any, attributes: Attributes) -> dict[str, Any]:
    """Return a built-in provider's arguments, and the attributes that count beside them."""
    if is_client(model.api):
        fields = {k: v for k in _CLIENT_SETTINGS if is_setting(v := vars(model.api).get(k))}
    else:
        fields = attributes.settings() | attributes.digests()
    is_transformers = type(model.api).__name__ == "HuggingFaceAPI"
    skipped = {"custom_outputs", *(_WHEREABOUTS if is_transformers else ())}
    given = {name: value for name, value in model.model_args.items() if name not in skipped}
    plain = config_fields({name: value for name, value in given.items() if is_setting(value)})
    objects = Attributes(
        {k: v for k, v in given.items() if not (is_setting(v) or memory.is_module(v))}
    )
    arguments = plain | objects.settings() | objects.digests()
    return _flat(fields) | {f"argument.{name}": value for name, value in arguments.items()}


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


def _files_of_own_server(api: Any, run: Run) -> dict[str, str]:
    """Return ids of the other files that its arguments name, such as a chat template."""
    files = {}
    for name, value in api.server_args.items():
        is_file = isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113
        if is_file or (name == "tokenizer" and value):
            files[f"weights.{name}"] = checkpoint_id(run, value)
    return files


def _own_server(api: Any, run: Run) -> str | None:
    """Return the weights of a vLLM or SGLang server that Inspect starts on a port of its own."""
    if _extends(type(api), "VLLMAPI") and (api._server.process or not _url(api)):
        parts = [(api.base_model, api.server_args.get("revision"))]
        parts += [(api.adapter.path, api.adapter.revision)] if api.adapter else []
    elif _extends(type(api), "SGLangAPI") and not api.server_found:
        parts = [(api.model_name, api.server_args.get("revision"))]
    else:
        return None
    return "+".join(checkpoint_id(run, name, revision=at) for name, at in parts)
