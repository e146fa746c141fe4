"""Makes the identity of an lm-eval model: all that decides its answers, apart from the request."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from evalcache.adapters.client.served import with_server_evidence
from evalcache.adapters.lm_eval import api, backends
from evalcache.adapters.lm_eval.state import CODE, POLICY, State, attributes_of
from evalcache.adapters.models import (
    USER_CLASS,
    autocast_facts,
    declared_key,
    has_cache_key,
    identify_code,
    local_runtime,
    plain_arguments,
    unidentified,
)
from evalcache.adapters.routes import litellm_route, litellm_server, lora_adapters_in
from evalcache.hooks.fetch import Connection
from evalcache.hooks.run import Run
from evalcache.identity.attributes import Attributes
from evalcache.identity.config import build_identity
from evalcache.identity.hosted import provider_url
from evalcache.identity.runtime import version_of
from evalcache.identity.servers import Server
from evalcache.identity.values import changes
from evalcache.keys import ModelIdentity

# These only say where to find weights, which are keyed by their content.
_WEIGHT_LOCATIONS = ("pretrained", "peft", "delta", "revision", "tokenizer_revision")
_WEIGHTS_NOT_FOUND = "its weights cannot be found, or were loaded before the session began"
# The provider of each client that shows no `base_url`.
_PROVIDERS = {"AnthropicLM": "anthropic", "TextSynthLM": "textsynth", "WatsonxLLM": "watsonx"}


def identify(lm: Any, run: Run) -> ModelIdentity:
    """Identify a model by its weights, settings and code. An API client also needs `with_server`.

    If the model must not be cached, the result's `why_uncached` says why.
    """
    cls, state, name = type(lm), State.of(lm), _name(lm)
    if run.off:
        return unidentified(name)
    built_in, is_local = backends.is_built_in(cls), not backends.is_remote(cls)
    declared = declared_key(lm)
    is_named = bool(declared) or run.model_version is not None
    if not (built_in or is_named):
        return unidentified(name, USER_CLASS)
    # No other code can reach a model that lm-eval has built from its name.
    is_out_of_reach = state.is_built_from_files and state.as_built is None
    attributes = Attributes() if is_out_of_reach else attributes_of(lm)
    code = identify_code(
        cls, CODE, attributes, is_local=backends.loads_files(cls), is_built_in=built_in
    )
    if code.why_user_code and not is_named:
        return unidentified(name, code.why_user_code)

    facts: dict[str, Any] = {"harness": f"lm-eval {version_of('lm_eval')}"}
    facts["backend"] = cls.__qualname__
    facts |= code.facts | _engine_facts(cls, state.arguments or {})
    for field, checkpoint in state.checkpoints.items():
        facts["weights" if field == "pretrained" else f"weights.{field}"] = checkpoint
    if backends.extends(cls, "LiteLLMChatCompletion"):
        facts["route"] = litellm_route(lm.model, None)  # It never passes its base_url on.
    runtime = {}
    if is_local:
        facts |= autocast_facts()
        runtime = local_runtime(vars(lm).get("_device"), *backends.engine_packages(cls))
    if built_in:
        keyed = _keyed_for_built_in(lm, attributes)
    else:
        keyed = _keyed_for_user_class(lm, attributes)
    arguments = _without(keyed.arguments, state.checkpoints)
    sees_weights = is_out_of_reach or bool(attributes.modules)
    if is_named:
        why_uncached = None
    elif backends.loads_files(cls) and not (attributes.modules or state.checkpoints):
        why_uncached = _WEIGHTS_NOT_FOUND
    else:
        why_uncached = attributes.why_unhashable
    return build_identity(
        name,
        {f"argument.{k}": v for k, v in arguments.items()} | keyed.attributes | declared,
        facts=facts,
        runtime=runtime,
        verified=is_local and sees_weights and not code.why_user_code,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=code.harness_sources,
        why_uncached=why_uncached,
        policy=POLICY.for_class(is_built_in=built_in),
    )


def with_server(
    lm: Any, model: ModelIdentity, settings: Iterable[Mapping[str, Any]], run: Run
) -> ModelIdentity:
    """Add the evidence about an API client's server to its identity.

    `settings` are the generation settings of its requests, which may pick a LoRA adapter.
    """
    if run.off or not backends.is_remote(type(lm)):
        return model
    if route := model.keyed.get("route"):
        server = litellm_server(route, None)
    else:
        name = getattr(lm, "model", None)
        name = name if isinstance(name, str) else ""
        details = {
            "adapters": lora_adapters_in(settings),
            "applies_template": backends.sends_messages(type(lm)),
        }
        server = Server.at(_url(lm), name, _connection(lm), **details)
    small_call = functools.partial(api.small_call, lm)
    shows_replies = backends.extends(type(lm), "TemplateAPI")
    is_named = "config.declared" in model.keyed
    return with_server_evidence(
        run, model, server, small_call if shows_replies else None, is_named=is_named
    )


class _Keyed(NamedTuple):
    """The constructor's arguments and the object's attributes that go into a model's key."""

    arguments: dict[str, Any]
    attributes: dict[str, Any]


def _keyed_for_built_in(lm: Any, attributes: Attributes) -> _Keyed:
    state = State.of(lm)
    arguments, values = state.arguments or {}, attributes.settings() | attributes.digests()
    if state.as_built is not None:
        values = changes(state.as_built, values)
    elif backends.is_remote(type(lm)):
        # A client keeps its arguments as attributes, so they need no second place in the key.
        arguments = _without(arguments, [*values, "pretrained"])
    if state.is_built_from_files or attributes.modules:
        return _Keyed(_without(arguments, _WEIGHT_LOCATIONS), _without(values, _WEIGHT_LOCATIONS))
    return _Keyed(arguments, values)


def _keyed_for_user_class(lm: Any, attributes: Attributes) -> _Keyed:
    state = State.of(lm)
    if has_cache_key(type(lm)):
        return _Keyed(state.arguments or {}, {})
    if state.arguments is None:
        # The constructor ran before the run began, so the attributes stand for its arguments.
        state.arguments = plain_arguments(attributes.values)
    return _Keyed(state.arguments, attributes.weights())


def _url(lm: Any) -> str:
    url = getattr(lm, "base_url", None) or getattr(vars(lm).get("client"), "base_url", None)
    providers = (name for cls, name in _PROVIDERS.items() if backends.extends(type(lm), cls))
    return str(url or provider_url(next(providers, "")))


def _connection(lm: Any) -> Connection:
    headers: dict[str, str] = {}
    with contextlib.suppress(ValueError):  # It has no API key. Its first call will say so.
        headers = getattr(lm, "header", None) or {}
    verify = vars(lm).get("ca_cert_path") or vars(lm).get("verify_certificate", True)
    return Connection(headers, verify=verify)


def _engine_facts(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return facts about an engine's behaviour that depend on arguments which are not keyed."""
    facts = {}
    has_length = arguments.get("max_length") or arguments.get("max_model_len")
    is_parallel = backends.engine_packages(cls) and int(arguments.get("data_parallel_size", 1)) > 1
    if is_parallel and not has_length:
        facts["length_from_config"] = True  # With no engine at hand, it cuts prompts elsewhere.
    if backends.extends(cls, "SGLangLM") and "gemma" in str(arguments.get("pretrained")).lower():
        facts["bos_for_its_name"] = True
    return facts


def _without(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _name(lm: Any) -> str:
    known = vars(lm) | (State.of(lm).arguments or {})
    names = [known.get("pretrained"), known.get("model")]
    names.append(getattr(known.get("_model"), "name_or_path", None))
    return next((name for name in names if name and isinstance(name, str)), type(lm).__name__)
