"""Every place where evalcache reaches into lighteval, and the check that each is still there.

The patches stay for the life of the process. Outside a run, they leave lighteval as it was.
"""

import itertools
import pkgutil
import sys
import traceback
from types import SimpleNamespace
from typing import Any

import wrapt

from evalcache.adapters import pretrained, score_files
from evalcache.adapters.hooks import Harness, patch_on_import, wrap
from evalcache.adapters.lighteval import construction, evaluation, models, seeds
from evalcache.adapters.lighteval.requests import METHODS, RowId
from evalcache.adapters.lighteval.state import HOLLOW, State, inside
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import Stamp
from evalcache.hooks.sessions import current
from evalcache.identity.secrets import is_secret, without_secrets

_TRANSFORMERS = "lighteval.models.transformers.transformers_model"
_LIGHTEVAL = Harness(
    "lighteval",
    "0.12.2",
    "0.13.0",
    {
        f"{_TRANSFORMERS}:TransformersModel._create_auto_model": "",
        f"{_TRANSFORMERS}:TransformersModel._get_batch_size": "",
        f"{_TRANSFORMERS}:TransformersModel._padded_greedy_until": "",
        f"{_TRANSFORMERS}:TransformersModel.init_model_parallel": "",
        "lighteval.pipeline:Pipeline._init_model": "",
        "lighteval.pipeline:Pipeline._init_tasks_and_requests": "",
        "lighteval.pipeline:Pipeline._run_model": "",
        "lighteval.tasks.lighteval_task:LightevalTask._get_docs_from_split": "",
        "lighteval.tasks.registry:Registry._get_full_task_list_from_input_string": "",
        "lighteval.utils.cache_management:SampleCache._init_registry": "",
    },
)
_LITELLM_BACKEND = "lighteval.models.endpoints.litellm_model"
_JUDGE = "lighteval.metrics.utils.llm_as_judge"


def attach() -> None:
    seams = {
        "lighteval.models.abstract_model": _patch_models,
        "lighteval.utils.cache_management": _patch_stock_cache,
        "lighteval.tasks.lighteval_task": _patch_task,
        "lighteval.tasks.registry": _patch_registry,
        "lighteval.pipeline": _patch_pipeline,
        "lighteval.logging.evaluation_tracker": _patch_tracker,
    }
    with explained():
        _LIGHTEVAL.require_modules([*seams, _TRANSFORMERS, _LITELLM_BACKEND])
    seams["lighteval.main_inspect"] = _patch_eval_command
    patch_on_import(seams | {"litellm.caching.caching": _patch_litellm_cache})
    pretrained.attach()
    seeds.attach()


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

    def build(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        if current() or inside.get():
            # The real one makes folders and reads every stored row.
            config = args[0] if args else kwargs["model_config"]
            vars(self).update({HOLLOW: True, "model_config": config})
        else:
            real(*args, **kwargs)

    wrapt.wrap_function_wrapper(cache, "__init__", build)


def _patch_task(module: Any) -> None:
    def read_each_split(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
        splits, *rest = args or [kwargs.pop("splits")]
        docs = []
        for split in splits:
            for doc in real([split], *rest, **kwargs):
                doc.id = RowId.of(doc.id, str(split))
                docs.append(doc)
        return docs

    name = "_get_docs_from_split"
    wrap(_LIGHTEVAL.require(module, "LightevalTask", name), name, read_each_split)


def _patch_registry(module: Any) -> None:
    # Stock order is that of a set, so it differs between processes. Tasks such as gpqa shuffle
    # their choices from one random stream, and would then ask new questions in every run.
    name = "_get_full_task_list_from_input_string"
    registry = _LIGHTEVAL.require(module, "Registry", name)
    wrap(registry, name, lambda real, _, args, kwargs: sorted(real(*args, **kwargs)))


def _patch_pipeline(module: Any) -> None:
    def build(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        run = current()
        assert run
        with explained():
            try:
                real(*args, **kwargs)
            finally:
                if state := State.find(vars(self).get("model")):
                    state.joining_pipeline = False
            if job := run.replacement_job:
                pkgutil.resolve_name(job["function"])(self, self._evalcache_limit, run, job)
                raise SystemExit(0)
            evaluation.load_if_needed(self, run)
        _hide_secrets(self.evaluation_tracker.general_config_logger)

    def load_tasks(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        if (run := current()) and run.replacement_job:
            # A stored row may answer a doc that --max-samples leaves out today.
            parameters = self.pipeline_parameters
            self._evalcache_limit, parameters.max_samples = parameters.max_samples, None
        real(*args, **kwargs)

    def build_model(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
        with explained():
            _LIGHTEVAL.check()
        with construction.deferring(args[0] if args else kwargs["model_config"]):
            model = real(*args, **kwargs)
        if isinstance(model, module.LightevalModel):
            State.of(model).joining_pipeline = True
        return model

    def run_model(real: Any, self: Any, args: Any, kwargs: Any) -> Any:
        run, kind = current(), type(self.model)
        assert run
        with explained():
            if not issubclass(kind, module.LightevalModel):
                raise _LIGHTEVAL.moved(f"its model is a {kind.__name__}, not a LightevalModel")
            with evaluation.preflight(self, run):
                return real(*args, **kwargs)

    seams = {"_init_model": build_model, "_run_model": run_model}
    seams |= {"_init_tasks_and_requests": load_tasks, "__init__": build}
    pipeline = _LIGHTEVAL.require(module, "Pipeline", *seams)
    for name, wrapper in seams.items():
        wrap(pipeline, name, wrapper)


def _patch_tracker(module: Any) -> None:
    def save_results(real: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if run := current():
            (args[1] if args[1:] else kwargs["results_dict"])["evalcache"] = run.ask(Stamp())
        return real(*args, **kwargs)

    tracker = _LIGHTEVAL.require(module, "EvaluationTracker", "save_results", "save_details")
    wrap(tracker, "save_results", save_results)
    wrap(tracker, "save_details", score_files.around_lighteval)


def _patch_eval_command(module: Any) -> None:
    """`lighteval eval` passes three options that Inspect does not know, and Inspect refuses."""
    names = {"frequence_penalty": "frequency_penalty", "log_probs": "logprobs"}

    def mend(real: Any, _: None, args: Any, options: Any) -> Any:
        options = {names.get(name, name): value for name, value in options.items()}
        if options.get("response_format") is None:
            options.pop("response_format", None)
        return real(*args, **options)

    if hasattr(module, "inspect_ai_eval_set"):
        wrap(module, "inspect_ai_eval_set", mend)


def _hide_secrets(logger: Any) -> None:
    """lighteval writes the model's config, API key included, into its results file."""
    config = logger.model_config
    if hasattr(config, "model_copy"):
        changes = {
            name: None if is_secret(name, value, is_setting=True) else without_secrets(value, name)
            for name, value in config
            if isinstance(value, str | dict)
            and (is_secret(name, value, is_setting=True) or without_secrets(value, name) != value)
        }
        if changes:
            logger.model_config = config.model_copy(update=changes)


def _patch_litellm_cache(module: Any) -> None:
    """lighteval's backend and its judge would create ./.litellm_cache, and answer from it."""

    def build(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
        callers = {frame.f_globals.get("__name__") for frame, _ in frames}
        if _LITELLM_BACKEND in callers or (_JUDGE in callers and getattr(current(), "http", False)):
            real(type="local", supported_call_types=[])
        else:
            real(*args, **kwargs)

    wrap(module.Cache, "__init__", build)
