"""Makes the identity of a lighteval model: all that decides its answers, apart from the docs."""

import functools
import os
import platform
import re
from typing import Any, NamedTuple

from evalcache.adapters.client.ranks import world_size
from evalcache.adapters.client.served import with_server_evidence
from evalcache.adapters.dates import date_facts
from evalcache.adapters.lighteval import api, backends, introspection
from evalcache.adapters.lighteval.backends import Backend, backend_of, config_of, is_built_in
from evalcache.adapters.lighteval.state import State, attributes_of, raw_attributes
from evalcache.adapters.models import (
    USER_CLASS,
    HarnessCode,
    autocast_facts,
    declared_key,
    has_cache_key,
    identify_code,
    plain_arguments,
    unidentified,
)
from evalcache.adapters.routes import litellm_route
from evalcache.hooks.run import Run
from evalcache.identity import memory
from evalcache.identity.checkpoints import checkpoint_id, is_checkpoint
from evalcache.identity.config import COMMON, build_identity, config_fields
from evalcache.identity.runtime import hardware, version_of
from evalcache.identity.values import changes, detached
from evalcache.keys import ModelIdentity

# Where lighteval keeps the code that shapes a model's answers.
CODE = HarnessCode(
    "lighteval",
    ("lighteval.data", "lighteval.models.model_input", "lighteval.tasks.prompt_manager"),
    unrelated="logging|metrics|tasks",
    helper_modules=re.compile(r"lighteval\.models\.utils"),
)
# The fields of nanotron's config that only choose the tasks and the logging.
_NANOTRON_RUN_OPTIONS = re.compile(
    r"lighteval_config\.(logging\..*|tasks\.(tasks|custom_tasks|max_samples|dataset_loading.*))"
)
_TGI_MODEL_INFO = ("model_id", "model_sha", "model_dtype", "max_input_tokens", "max_total_tokens")


def identify(model: Any, run: Run) -> ModelIdentity:
    """Identify a model by its weights, settings and code, and an API client by its server too.

    If the model must not be cached, the result's `why_uncached` says why.
    """
    state, cls = State.of(model), type(model)
    backend, config, built_in = backend_of(cls), config_of(model), is_built_in(cls)
    name = getattr(config, "model_name", None) or getattr(config, "endpoint_name", None)
    name = str(name or cls.__name__)
    if run.off:
        return unidentified(name)
    with state.working():
        declared = declared_key(model)
    is_named = bool(declared) or run.model_version is not None
    if not (built_in or is_named):
        return unidentified(name, USER_CLASS)
    is_local = "torch" in backend.packages
    code = identify_code(cls, CODE, attributes_of(model), is_local=is_local, is_built_in=built_in)
    if code.why_user_code and not is_named:
        return unidentified(name, code.why_user_code)

    facts: dict[str, Any] = {"harness": f"lighteval {version_of('lighteval')}"}
    facts["backend"] = cls.__qualname__
    facts |= code.facts
    if not backend.is_remote:
        facts |= autocast_facts()
    fields = _with_edits(state.built_with, copy_of_fields(config))
    fields.pop("model_definition_file_path", None)
    with state.working():
        # The cache_key() of a user's class stands for all that it holds in memory.
        in_memory = _InMemory({}) if declared and not built_in else _in_memory(model)
        if backend.checkpoint_fields or backend.name == "endpoint":
            facts |= date_facts(run, introspection.chat_template(model, config))
    _add_checkpoints(model, run, fields, facts)
    _add_backend_facts(model, backend, fields, facts)
    if not built_in:
        fields |= _arguments(model)

    identity = build_identity(
        name,
        fields | in_memory.fields | declared,
        facts=facts,
        runtime=_runtime(model, backend),
        verified=not (code.why_user_code or backend.is_remote or "loaded_unseen" in facts),
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=code.harness_sources,
        why_uncached=None if is_named else in_memory.why_uncached,
        policy=COMMON.for_class(is_built_in=built_in),
    )
    if not backend.is_remote:
        return identity
    small_call = functools.partial(api.small_call, model)
    return with_server_evidence(
        run, identity, api.server_of(model, name), small_call, is_named=is_named
    )


def find_checkpoints(cls: type, config: Any, arguments: dict[str, Any], run: Run) -> dict[str, str]:
    """Identify the files that constructing this class would load, by the field that names each."""
    backend, fields = backend_of(cls), config_fields(config)
    found = {}
    for field in backend.checkpoint_fields:
        if name := fields.get(field):
            found[field] = checkpoint_id(run, name, **_load_options(field, fields))
    if backend is backends.NANOTRON:
        found["checkpoint_path"] = checkpoint_id(run, arguments["checkpoint_path"])
        for field, value in fields.items():
            if field.endswith("tokenizer_name_or_path") and value:
                found[field] = checkpoint_id(run, value)
    elif not is_built_in(cls) and not backend.is_remote:
        for field, value in {**arguments, **fields}.items():
            if field not in found and is_checkpoint(run, value):
                # The name stays too: custom code may read more into it than its files.
                found[f"{field}.files"] = checkpoint_id(run, os.fspath(value))
    return found


def copy_of_fields(config: Any) -> dict[str, Any]:
    """Return a config's fields by their dotted names, as a copy that later edits cannot reach."""
    fields: dict[str, Any] = detached(config_fields(config or {}))
    return fields


def _with_edits(built: dict[str, Any] | None, now: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that a model was built with, and apart from them any edited since."""
    if built is None:
        return now
    return built | {f"edited.{name}": value for name, value in changes(built, now).items()}


def _add_checkpoints(model: Any, run: Run, fields: dict[str, Any], facts: dict[str, Any]) -> None:
    """Key weights by their content, in place of the fields that say where they are."""
    cls, checkpoints = type(model), State.of(model).checkpoints
    backend = backend_of(cls)
    is_loaded_from_files = backend.checkpoint_fields and not introspection.modules(model)
    if checkpoints is None and (is_loaded_from_files or backend is backends.CUSTOM):
        # It was built before the run began, so the files may have changed since they were loaded.
        checkpoints = find_checkpoints(cls, config_of(model), {}, run)
        if checkpoints:
            facts["loaded_unseen"] = True
    for field, checkpoint in (checkpoints or {}).items():
        facts["weights" if field == "model_name" else f"weights.{field}"] = checkpoint
        fields.pop(field, None)
    if backend.checkpoint_fields:
        for field in (*backend.checkpoint_fields, "revision"):
            fields.pop(field, None)


def _arguments(model: Any) -> dict[str, Any]:
    """Return what a model of the user's was built from, beside its config."""
    state = State.of(model)
    if state.arguments is None and not has_cache_key(type(model)):
        # The constructor ran before the run began, so the attributes stand for its arguments.
        state.arguments = plain_arguments(attributes_of(model).values)
    return {f"argument.{name}": value for name, value in (state.arguments or {}).items()}


def _load_options(field: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the Hub options with which the backend will load what `field` names."""
    if field == "base_model":
        return {}
    revision = "/".join(filter(None, [fields.get("revision"), fields.get("subfolder")]))
    options = {"revision": revision or None}
    if field == "model_name":
        for option in ("cache_dir", "token", "subfolder", "local_files_only"):
            if value := fields.get(f"model_loading_kwargs.{option}"):
                options[option] = value
    return options


class _InMemory(NamedTuple):
    """What a model holds in memory that its config and files do not tell."""

    fields: dict[str, Any]
    # Why even these fields may miss a change of its weights, if they may.
    why_uncached: str | None = None


def _in_memory(model: Any) -> _InMemory:
    state = State.of(model)
    if introspection.was_overwritten(model):
        state.untouched = False
    if state.load or state.untouched:
        return _InMemory({})
    if state.was_deferred and not is_built_in(type(model)):
        # The user has named its state. A warm run never loads it, and must find the same key.
        return _InMemory({})
    now = introspection.snapshot(model)
    before = state.baseline or {}
    changed = {f"memory.{k}": v for k, v in now.items() if k not in before or before[k] != v}
    blind_spots = map(memory.why_unhashable, introspection.modules(model).values())
    return _InMemory(changed, next(filter(None, blind_spots), None))


def _add_backend_facts(
    model: Any, backend: Backend, fields: dict[str, Any], facts: dict[str, Any]
) -> None:
    """Add the facts that only this backend needs, and drop the fields that it must not key."""
    members = raw_attributes(model)
    is_parallel = backend.name == "vllm" and fields.get("data_parallel_size", 1) > 1
    if is_parallel and fields.get("max_model_length") is None:
        facts["cuts_prompts"] = False  # It has no engine to ask for the length.
    if backend is backends.LITELLM:
        fields.pop("base_url", None)
        facts.update(litellm_route(members["model"], members["base_url"]))
    elif backend is backends.NANOTRON:
        for field in list(filter(_NANOTRON_RUN_OPTIONS.fullmatch, fields)):
            del fields[field]
    elif backend.name == "endpoint":
        if info := fields.pop("model_info", None):
            facts["server"] = {name: info.get(name) for name in _TGI_MODEL_INFO}
        facts["repository"] = members.get("name")
        # Its chat template is applied here, not by the server.
        facts["tokenizer"] = memory.tokenizer_digest(members["_tokenizer"])
    elif "transformers" in backend.packages and fields.get("dtype") is None:
        facts["default_dtype_of"] = memory.transformers_major_version()


def _runtime(model: Any, backend: Backend) -> dict[str, Any]:
    runtime: dict[str, Any] = {package: version_of(package) for package in backend.packages}
    if not backend.is_remote:
        runtime |= {"ranks": world_size(), "machine": platform.machine()}
    # The config says "cuda" wherever it runs.
    if accelerator := introspection.accelerator(model):
        runtime["hardware"] = hardware(accelerator.device)
    return runtime
