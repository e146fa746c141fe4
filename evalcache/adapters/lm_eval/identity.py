"""Which model an lm-eval model object is."""

import contextlib
from typing import Any

from evalcache.adapters.lm_eval import backends
from evalcache.adapters.lm_eval.state import POLICY, State
from evalcache.adapters.objects import (
    before_answering,
    changes,
    local_runtime,
    precision,
    unidentified,
)
from evalcache.adapters.routes import litellm_route, served_through_litellm
from evalcache.engine.served import as_served
from evalcache.identity.config import build_identity
from evalcache.identity.contents import declares_key, patches_of
from evalcache.identity.runtime import version_of
from evalcache.identity.source import harness_sources
from evalcache.keys import ModelIdentity
from evalcache.run.state import Run

_SHARED_SOURCES = ("models/utils.py", "models/utils_hf.py")
# These only say where to find weights, which are keyed by their content.
_WHEREABOUTS = ("pretrained", "peft", "delta", "revision", "tokenizer_revision")
_UNSEEN = "its weights cannot be found, or were loaded before the session began"


def identify(lm: Any, run: Run) -> ModelIdentity:
    cls, state = type(lm), State.of(lm)
    if run.off:
        return unidentified(_name(lm))
    is_only_its_files = state.is_its_files and state.as_built is None
    patches = patches_of(cls, state.observer.family)
    found = patches if is_only_its_files else state.observer.look(lm, run)
    facts: dict[str, Any] = {
        "harness": f"lm-eval {version_of('lm_eval')}",
        "backend": cls.__qualname__,
        "source": sorted(
            source[:16]
            for source in harness_sources(cls, "lm_eval", _SHARED_SOURCES) | found.sources
        ),
    }
    fields = {} if declares_key(cls) else before_answering(cls, state.arguments or {})
    for name, checkpoint in state.checkpoints.items():
        facts["weights" if name == "pretrained" else f"weights.{name}"] = checkpoint
        fields.pop(name, None)
    seen = found.fields
    if state.as_built is not None:
        seen = changes(state.as_built, seen) | patches.fields
    elif backends.is_remote(cls) and backends.is_built_in(cls):
        # What it was given is in its attributes, and then needs no second place in the key.
        fields = {k: v for k, v in fields.items() if k not in seen and k != "pretrained"}
    if backends.is_built_in(cls) and (state.is_its_files or found.modules):
        fields, seen = (_without(each, _WHEREABOUTS) for each in (fields, seen))
    if backends.extends(cls, "LiteLLMChatCompletion"):
        facts["route"] = litellm_route(lm.model, None)  # It never passes its base_url on.
    facts |= _engine_facts(cls, state.arguments or {})
    is_local = not backends.is_remote(cls)

    sees_weights = is_only_its_files or bool(found.modules)
    is_blind = backends.loads_files(cls) and not (
        found.modules or state.checkpoints or declares_key(cls)
    )
    identity = build_identity(
        _name(lm),
        {f"argument.{k}": v for k, v in fields.items()} | seen,
        facts=facts | (precision() if is_local else {}),
        runtime=local_runtime(vars(lm).get("_device"), *backends.engines(cls)) if is_local else {},
        verified=backends.is_built_in(cls) and is_local and sees_weights and not found.sources,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=harness_sources(cls, "lm_eval", _SHARED_SOURCES),
        doubt=_UNSEEN if is_blind else found.doubt,
        policy=POLICY.for_class(is_built_in=backends.is_built_in(cls)),
    )
    return _with_server(lm, identity, facts.get("route"), run)


def _with_server(lm: Any, identity: ModelIdentity, route: Any, run: Run) -> ModelIdentity:
    if route:
        return served_through_litellm(run, identity, route, None)
    if not backends.extends(type(lm), "TemplateAPI", "GGUFLM"):
        return identity
    authorization = None
    with contextlib.suppress(ValueError):  # It has no key, and will say so itself.
        authorization = (getattr(lm, "header", None) or {}).get("Authorization")
    return as_served(run, identity, lm.base_url, getattr(lm, "model", None) or "", authorization)


def _engine_facts(cls: type, arguments: dict[str, Any]) -> dict[str, Any]:
    """What an engine's backend makes of arguments that are otherwise not keyed."""
    facts = {}
    has_length = arguments.get("max_length") or arguments.get("max_model_len")
    if backends.engines(cls) and int(arguments.get("data_parallel_size", 1)) > 1 and not has_length:
        facts["length_from_config"] = True  # With no engine at hand, it cuts prompts elsewhere.
    if backends.extends(cls, "SGLangLM") and "gemma" in str(arguments.get("pretrained")).lower():
        facts["bos_for_its_name"] = True
    return facts


def _without(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def _name(lm: Any) -> str:
    known = vars(lm) | (State.of(lm).arguments or {})
    names = [known.get("pretrained"), known.get("model")]
    names.append(getattr(known.get("_model"), "name_or_path", None))
    return next((name for name in names if name and isinstance(name, str)), type(lm).__name__)
