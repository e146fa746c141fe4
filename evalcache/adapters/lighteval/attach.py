"""Every place where evalcache reaches into lighteval, and the check that each is still there.

The patches stay for the life of the process. Outside a run, they leave lighteval as it was.
"""

import contextlib
import functools
import importlib.util
import pkgutil
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from evalcache.adapters.hooks import Harness, Patch, after, patch_on_import, replaced
from evalcache.adapters.lighteval import construction, evaluation, models
from evalcache.adapters.lighteval.requests import METHODS, RowId
from evalcache.adapters.lighteval.state import HOLLOW, State, inside
from evalcache.engine.exits import explained
from evalcache.engine.settings import current
from evalcache.identity.secrets import is_secret, without_secrets

_LIGHTEVAL = Harness("lighteval", "0.13.0")


def attach() -> None:
    seams: dict[str, Patch] = {
        "lighteval.models.abstract_model": after(_patch_models),
        "lighteval.utils.cache_management": after(_patch_stock_cache),
        "lighteval.tasks.lighteval_task": after(_patch_task),
        "lighteval.tasks.registry": after(_patch_registry),
        "lighteval.pipeline": after(_patch_pipeline),
        "lighteval.models.transformers.transformers_model": after(_check_transformers),
        "lighteval.models.endpoints.litellm_model": _without_litellm_cache,
    }
    with explained():
        _LIGHTEVAL.require_modules(seams)
    patch_on_import(seams | {"lighteval.main_inspect": after(_patch_eval_command)})


def _patch_models(module: Any) -> None:
    base = _LIGHTEVAL.require(module, "LightevalModel", *METHODS, "is_async", "cleanup")
    if unknown := {m for m in base.__abstractmethods__ if callable(getattr(base, m))} - {*METHODS}:
        raise _LIGHTEVAL.moved(f"its models have a request method {min(unknown)}")
    models.intercept(base)


def _patch_stock_cache(module: Any) -> None:
    cache = _LIGHTEVAL.require(module, "SampleCache", "_init_registry")
    decorate = _LIGHTEVAL.require(module, "cached", "__call__")
    try:
        steps_aside = decorate(None)(lambda self, docs: docs)(SimpleNamespace(_cache=None), [1])
    except Exception:
        steps_aside = None
    if steps_aside != [1]:
        raise _LIGHTEVAL.moved("its @cached does not step aside for a model with no cache")
    build = cache.__init__

    @functools.wraps(build)
    def __init__(self: Any, model_config: Any, *args: Any, **kwargs: Any) -> None:
        if current() or inside.get():
            # The real one makes folders and reads every stored row.
            vars(self).update({HOLLOW: True, "model_config": model_config})
        else:
            build(self, model_config, *args, **kwargs)

    cache.__init__ = __init__


def _patch_task(module: Any) -> None:
    task = _LIGHTEVAL.require(module, "LightevalTask", "_get_docs_from_split")
    read = task._get_docs_from_split

    @functools.wraps(read)
    def _get_docs_from_split(self: Any, splits: list[str], *args: Any, **kwargs: Any) -> Any:
        if not current():
            return read(self, splits, *args, **kwargs)
        docs = []
        for split in splits:
            for doc in read(self, [split], *args, **kwargs):
                doc.id = RowId.of(doc.id, str(split))
                docs.append(doc)
        return docs

    task._get_docs_from_split = _get_docs_from_split


def _patch_registry(module: Any) -> None:
    registry = _LIGHTEVAL.require(module, "Registry", "_get_full_task_list_from_input_string")
    expand = registry._get_full_task_list_from_input_string

    # Stock order is that of a set, so it differs between processes. Tasks such as gpqa shuffle
    # their choices from one random stream, and would then ask new questions in every run.
    @functools.wraps(expand)
    def in_order(*args: Any, **kwargs: Any) -> Any:
        tasks = expand(*args, **kwargs)
        return sorted(tasks) if current() else tasks

    registry._get_full_task_list_from_input_string = in_order


def _patch_pipeline(module: Any) -> None:
    pipeline = _LIGHTEVAL.require(
        module, "Pipeline", "_init_model", "_run_model", "_init_tasks_and_requests"
    )
    build, build_model, run = pipeline.__init__, pipeline._init_model, pipeline._run_model
    load_tasks = pipeline._init_tasks_and_requests

    @functools.wraps(build)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        try:
            with explained():
                build(self, *args, **kwargs)
        finally:
            if state := State.find(vars(self).get("model")):
                state.joining_pipeline = False
        if settings := current():
            with explained():
                if job := settings.instead:
                    pkgutil.resolve_name(job["function"])(
                        self, self._evalcache_limit, settings, job
                    )
                    raise SystemExit(0)
                evaluation.load_if_needed(self, settings)
            _hide_secrets(self.evaluation_tracker.general_config_logger)

    @functools.wraps(load_tasks)
    def _init_tasks_and_requests(self: Any, *args: Any, **kwargs: Any) -> None:
        settings, parameters = current(), self.pipeline_parameters
        if settings and settings.instead:
            # A stored row may answer a doc that --max-samples leaves out today.
            self._evalcache_limit, parameters.max_samples = parameters.max_samples, None
        load_tasks(self, *args, **kwargs)

    @functools.wraps(build_model)
    def _init_model(self: Any, model_config: Any, *args: Any, **kwargs: Any) -> Any:
        with construction.deferring(model_config):
            model = build_model(self, model_config, *args, **kwargs)
        if isinstance(model, module.LightevalModel):
            State.of(model).joining_pipeline = True
        return model

    @functools.wraps(run)
    def _run_model(self: Any) -> Any:
        if not (settings := current()):
            return run(self)
        with explained():
            if not isinstance(self.model, module.LightevalModel):
                raise _LIGHTEVAL.moved(
                    f"its model is a {type(self.model).__name__}, not a LightevalModel"
                )
            with evaluation.preflight(self, settings):
                return run(self)

    pipeline.__init__, pipeline._init_model, pipeline._run_model = __init__, _init_model, _run_model
    pipeline._init_tasks_and_requests = _init_tasks_and_requests


def _patch_eval_command(module: Any) -> None:
    """`lighteval eval` passes three options that Inspect does not know, and Inspect refuses."""
    if not (eval_set := getattr(module, "inspect_ai_eval_set", None)):
        return
    names = {"frequence_penalty": "frequency_penalty", "log_probs": "logprobs"}

    @functools.wraps(eval_set)
    def mended(*args: Any, **options: Any) -> Any:
        if current():
            options = {names.get(name, name): value for name, value in options.items()}
            if options.get("response_format") is None:
                options.pop("response_format", None)
        return eval_set(*args, **options)

    module.inspect_ai_eval_set = mended


def _hide_secrets(logger: Any) -> None:
    """lighteval writes the model's config, API key included, into its results file."""
    config = logger.model_config
    if hasattr(config, "model_copy"):
        changes = {
            name: None if is_secret(name) else without_secrets(value)
            for name, value in config
            if isinstance(value, str | dict)
            and (is_secret(name) or without_secrets(value) != value)
        }
        if changes:
            logger.model_config = config.model_copy(update=changes)


def _check_transformers(module: Any) -> None:
    members = ("_create_auto_model", "_get_batch_size", "_padded_greedy_until")
    _LIGHTEVAL.require(module, "TransformersModel", *members, "init_model_parallel")


@contextlib.contextmanager
def _without_litellm_cache(module: Any) -> Iterator[None]:
    """Importing this backend would create ./.litellm_cache."""
    if not (current() and importlib.util.find_spec("litellm")):
        yield
        return
    caching = importlib.import_module("litellm.caching.caching")
    with replaced(caching, "Cache", lambda **options: None):
        yield
    vars(module)["Cache"] = caching.Cache
