"""Which model a lighteval model object is."""

import os
import platform
import re
from typing import Any

from evalcache.adapters.lighteval import backends, live
from evalcache.adapters.lighteval.backends import Backend, backend_of, config_of, is_built_in
from evalcache.adapters.lighteval.state import State, family, own
from evalcache.adapters.objects import (
    before_answering,
    changes,
    precision,
    same,
    unidentified,
    warn_of_environment,
)
from evalcache.adapters.routes import litellm_route, served_through_litellm
from evalcache.engine.ranks import world_size
from evalcache.engine.served import as_served
from evalcache.identity import memory
from evalcache.identity.config import COMMON, build_identity, config_fields
from evalcache.identity.contents import declares_key, patches_of
from evalcache.identity.runtime import hardware, version_of
from evalcache.identity.source import Survey, harness_sources, survey_class
from evalcache.identity.values import detached, is_setting
from evalcache.keys import ModelIdentity
from evalcache.run.checkpoints import checkpoint_id, is_checkpoint
from evalcache.run.state import Run

_NOT_USER_CODE = frozenset({"lighteval", "evalcache", "torch"})
# They turn a doc into a prompt, for every backend.
_SHARED_SOURCES = ("data.py", "models/model_input.py", "tasks/prompt_manager.py")
_NANOTRON_RUN_OPTIONS = re.compile(
    r"lighteval_config\.(logging\..*|tasks\.(tasks|custom_tasks|max_samples|dataset_loading.*))"
)
_TGI_MODEL_INFO = ("model_id", "model_sha", "model_dtype", "max_input_tokens", "max_total_tokens")


def identify(model: Any, run: Run) -> ModelIdentity:
    state, cls = State.of(model), type(model)
    backend, config = backend_of(cls), config_of(model)
    name = getattr(config, "model_name", None) or getattr(config, "endpoint_name", None)
    name = str(name or cls.__name__)
    if run.off:
        return unidentified(name)

    survey = survey_of(cls)
    fields = _with_edits(state.built_with, inputs(cls, config, survey, run))
    facts: dict[str, Any] = {
        "harness": f"lighteval {version_of('lighteval')}",
        "backend": cls.__qualname__,
        "source": sorted(source[:16] for source in state.sources | survey.sources),
    }
    if not backend.is_remote:
        facts |= precision()
    fields.pop("model_definition_file_path", None)
    with state.working():
        in_memory, doubt = _in_memory(model, run)
    checkpoints = state.checkpoints
    if checkpoints is None and backend.checkpoint_fields and not live.modules(model):
        # Built before we were watching: the files may have changed since they were loaded.
        checkpoints = find_checkpoints(cls, config, {}, run)
        facts["loaded_unseen"] = True
    for field, checkpoint in (checkpoints or {}).items():
        facts["weights" if field == "model_name" else f"weights.{field}"] = checkpoint
        fields.pop(field, None)
    if backend.checkpoint_fields:
        for field in (*backend.checkpoint_fields, "revision"):
            fields.pop(field, None)
    if not is_built_in(cls):
        fields |= _custom_fields(model, survey, run)
    _add_backend_facts(model, backend, fields, facts)
    if not run.model_version and patches_of(cls, family()).sources:
        run.warn(
            f"Methods of {cls.__name__} have been replaced at run time, which is not keyed. "
            "If that changes its answers, name each state with: --model-version NAME",
        )

    identity = build_identity(
        name,
        fields | in_memory,
        facts=facts,
        runtime=_runtime(model, backend),
        verified=is_built_in(cls) and not backend.is_remote and "loaded_unseen" not in facts,
        strict=run.strict,
        version=run.model_version,
        readdress=run.behind_proxies,
        harness_code=harness_sources(cls, "lighteval", _SHARED_SOURCES),
        doubt=doubt,
        policy=COMMON.for_class(is_built_in=is_built_in(cls)),
    )
    if backend is backends.LITELLM:
        return served_through_litellm(run, identity, facts, own(model).get("api_key"))
    return as_served(run, identity, getattr(config, "inference_server_address", None), name, None)


def find_checkpoints(cls: type, config: Any, arguments: dict[str, Any], run: Run) -> dict[str, str]:
    """Identify the files that constructing this class would load, by the field that names each."""
    backend, fields = backend_of(cls), config_fields(config)
    found = {}
    for field in backend.checkpoint_fields:
        if name := fields.get(field):
            found[field] = checkpoint_id(run, name, **_load_options(field, fields))
    if backend is backends.NANOTRON:
        found["checkpoint_path"] = checkpoint_id(run, arguments["checkpoint_path"])
        for field in (f for f in fields if f.endswith("tokenizer_name_or_path") and fields[f]):
            found[field] = checkpoint_id(run, fields[field])
    elif not is_built_in(cls) and not backend.is_remote:
        for field, value in {**arguments, **fields}.items():
            if field not in found and is_checkpoint(run, value):
                # The name stays too: custom code may read more into it than its files.
                found[f"{field}.files"] = checkpoint_id(run, os.fspath(value))
    return found


def survey_of(cls: type) -> Survey:
    survey = survey_class(cls, _NOT_USER_CODE)
    survey.sources |= harness_sources(cls, "lighteval", _SHARED_SOURCES)
    return survey


def inputs(cls: type, config: Any, survey: Survey, run: Run) -> dict[str, Any]:
    """A copy of the config's fields and of the outside values that the model's code reads."""
    fields: dict[str, Any] = detached(config_fields(config or {}))
    if not (run.model_version or declares_key(cls)):
        fields |= before_answering(cls, survey.values, "global.")
    return fields


def _with_edits(built: dict[str, Any] | None, now: dict[str, Any]) -> dict[str, Any]:
    if built is None:
        return now
    edits = {k: v for k, v in now.items() if k not in built or not same(built[k], v)}
    return built | {f"edited.{name}": value for name, value in edits.items()}


def attributes(model: Any, run: Run) -> dict[str, Any]:
    """Those of a custom model. Its config and its globals are keyed apart."""
    state = State.of(model)
    with state.working():
        found = state.observer.look(model, run, with_digests=False).fields
    return {k: v for k, v in found.items() if not k.startswith(("config.", "global."))}


def _custom_fields(model: Any, survey: Survey, run: Run) -> dict[str, Any]:
    state, cls = State.of(model), type(model)
    if declares_key(cls):
        with state.working():
            return state.observer.look(model, run).fields
    if state.arguments is None:
        # We did not see its constructor. What that left behind stands for its arguments.
        state.arguments = before_answering(cls, own(model))
        plain = {name.lstrip("_") for name in own(model) if is_setting(own(model)[name])}
        state.as_built = {k: v for k, v in attributes(model, run).items() if k in plain}
    unnamed = state.arguments.keys() - (state.checkpoints or {}).keys()
    fields = {f"argument.{name}": state.arguments[name] for name in unnamed}
    if not state.load:
        now = attributes(model, run)
        fields |= {f"assigned.{k}": v for k, v in changes(state.as_built or {}, now).items()}
    if not run.model_version:
        for name, value in survey.values.items():
            if memory.is_module(value):
                fields[f"global.{name}.weights"] = f"tensors:{memory.module_digest(value)}"
        if survey.reads_environment and state.load:
            warn_of_environment(run, model)
    return fields


def _load_options(field: str, fields: dict[str, Any]) -> dict[str, Any]:
    if field == "base_model":
        return {}
    revision = "/".join(filter(None, [fields.get("revision"), fields.get("subfolder")]))
    options = {"revision": revision or None}
    if field == "model_name":
        for option in ("cache_dir", "token", "subfolder", "local_files_only"):
            if value := fields.get(f"model_loading_kwargs.{option}"):
                options[option] = value
    return options


def _in_memory(model: Any, run: Run) -> tuple[dict[str, Any], str | None]:
    """What the model's config and files do not tell, and any reason to doubt even that."""
    state = State.of(model)
    if live.was_overwritten(model):
        state.untouched = False
    if state.load or state.untouched:
        return {}, None
    if state.was_deferred and run.model_version and not is_built_in(type(model)):
        return {}, None  # The user vouches for it, so a warm run need not load it.
    now = live.snapshot(model)
    for name, inner in live.inner_models(model):
        now[f"inner.{name}"] = identify(inner, run).id
    before = state.baseline or {}
    changed = {f"memory.{k}": v for k, v in now.items() if k not in before or before[k] != v}
    return changed, next(filter(None, map(memory.blind_spot, live.modules(model).values())), None)


def _add_backend_facts(
    model: Any, backend: Backend, fields: dict[str, Any], facts: dict[str, Any]
) -> None:
    members = own(model)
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
        facts["default_dtype_of"] = memory.default_dtype_of()


def _runtime(model: Any, backend: Backend) -> dict[str, Any]:
    runtime: dict[str, Any] = {package: version_of(package) for package in backend.packages}
    if not backend.is_remote:
        runtime |= {"ranks": world_size(), "machine": platform.machine()}
    # The config says "cuda" wherever it runs.
    if accelerator := live.accelerator(model):
        runtime["hardware"] = hardware(accelerator.device)
    return runtime
