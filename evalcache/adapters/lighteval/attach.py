"""Patches lighteval, and checks that each thing it patches is still there.

The patches stay for the life of the process. Outside a run, lighteval behaves as it did without
them, which the comments call "stock".

| Seam                                 | What the patch does                                       |
|--------------------------------------|-----------------------------------------------------------|
| `LightevalModel`                     | Sends request methods through the cache                   |
| The constructor of each model        | Notes the config, and may put off loading weights         |
| `SampleCache.__init__`               | Turns lighteval's own cache off                           |
| `LightevalTask._get_docs_from_split` | Notes each doc's split                                    |
| `Registry`'s list of tasks           | Sorts the tasks                                           |
| `Pipeline.__init__`                  | Loads local weights if there is a miss, and keeps secrets |
|                                      | out of the results; or runs a job of `evalcache.legacy`   |
| `Pipeline._init_tasks_and_requests`  | Ignores --max-samples for such a job                      |
| `Pipeline._init_model`               | Checks the version, and lets the model load later         |
| `Pipeline._run_model`                | Looks up every request before inference                   |
| `EvaluationTracker.save_results`     | Adds the run's stamp                                      |
| `EvaluationTracker.save_details`     | Notes the files that it writes                            |
| `main_inspect.inspect_ai_eval_set`   | Corrects options that Inspect would refuse                |
| LiteLLM's `Cache.__init__`           | Turns off the disk cache that lighteval asks for          |

`seeds.py` patches `random` and NumPy, and `adapters/pretrained.py` patches transformers. Other
files of this package replace a model's methods for the length of a call. `_LIGHTEVAL` lists the
private names that they need.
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
from evalcache.adapters.lighteval import construction, evaluation, interception, seeds
from evalcache.adapters.lighteval.requests import METHODS, RowId
from evalcache.adapters.lighteval.state import DISABLED_CACHE, State, is_model_working
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import Stamp
from evalcache.hooks.sessions import current
from evalcache.identity.secrets import cleaned_setting, is_secret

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
    """Patch each of lighteval's modules as it loads. Raises AttachError if one is missing."""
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
    abstract_methods = {name for name in base.__abstractmethods__ if callable(getattr(base, name))}
    if unknown := abstract_methods - {*METHODS}:
        raise _LIGHTEVAL.moved(f"its models have a request method {min(unknown)}")
    interception.intercept(base)


def _patch_stock_cache(module: Any) -> None:
    """Turn SampleCache off, after checking that `@cached` does nothing for a model without one."""
    cache = _LIGHTEVAL.require(module, "SampleCache", "_init_registry")
    decorate = _LIGHTEVAL.require(module, "cached", "__call__")
    try:
        steps_aside = decorate(None)(lambda self, docs: docs)(SimpleNamespace(_cache=None), [1])
    except Exception:
        steps_aside = None
    if steps_aside != [1]:
        raise _LIGHTEVAL.moved("its @cached does not step aside for a model with no cache")

    def build(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        if current() or is_model_working.get():
            # The real one makes folders and reads every stored row.
            config = args[0] if args else kwargs["model_config"]
            vars(self).update({DISABLED_CACHE: True, "model_config": config})
        else:
            real(*args, **kwargs)

    wrapt.wrap_function_wrapper(cache, "__init__", build)


def _patch_task(module: Any) -> None:
    """Load a task one split at a time, since nothing else knows which split a doc is from."""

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
            if job := run.replacement_job:  # `audit`, `repair` or `migrate`: evaluate nothing.
                pkgutil.resolve_name(job["function"])(self, self._evalcache_max_samples, run, job)
                raise SystemExit(0)
            evaluation.load_if_needed(self, run)
        _hide_secrets(self.evaluation_tracker.general_config_logger)

    def load_tasks(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        if (run := current()) and run.replacement_job:
            # A stored row may answer a doc that --max-samples leaves out today.
            parameters = self.pipeline_parameters
            self._evalcache_max_samples, parameters.max_samples = parameters.max_samples, None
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
    """Correct three options that `lighteval eval` passes on, and that Inspect would refuse."""
    names = {"frequence_penalty": "frequency_penalty", "log_probs": "logprobs"}

    def correct_options(real: Any, _: None, args: Any, options: Any) -> Any:
        options = {names.get(name, name): value for name, value in options.items()}
        if options.get("response_format") is None:
            options.pop("response_format", None)
        return real(*args, **options)

    if hasattr(module, "inspect_ai_eval_set"):
        wrap(module, "inspect_ai_eval_set", correct_options)


def _hide_secrets(logger: Any) -> None:
    """Take secrets, such as the API key, out of the config that lighteval puts in its results."""
    config = logger.model_config
    if not hasattr(config, "model_copy"):
        return
    changes: dict[str, Any] = {}
    for name, value in config:
        if not isinstance(value, str | dict):
            continue
        if is_secret(name, value, is_setting=True):
            changes[name] = None
        elif (cleaned := cleaned_setting(value, name)) != value:
            changes[name] = cleaned
    if changes:
        logger.model_config = config.model_copy(update=changes)


def _patch_litellm_cache(module: Any) -> None:
    """Stop lighteval from creating ./.litellm_cache, which would answer misses with old data.

    The judge loses that cache only if the run caches HTTP calls. A cache that the user's code
    creates is left alone.
    """

    def build(real: Any, self: Any, args: Any, kwargs: Any) -> None:
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), 4)
        callers = {frame.f_globals.get("__name__") for frame, _ in frames}
        if _LITELLM_BACKEND in callers or (_JUDGE in callers and getattr(current(), "http", False)):
            real(type="local", supported_call_types=[])
        else:
            real(*args, **kwargs)

    wrap(module.Cache, "__init__", build)
