"""Patches lm-eval. Outside a run, the patches change nothing.

| Seam in `lm_eval`                      | What the patch does                                     |
|----------------------------------------|---------------------------------------------------------|
| The constructor of each `api.model.LM` | Notes the arguments, and may put off loading weights    |
| `evaluator.simple_evaluate`            | Turns `--use_cache` off, and notes the random seeds     |
| `evaluator.evaluate`                   | Turns `--cache_requests` off, puts a `CachedLM` in the  |
|                                        | model's place, and adds the run's stamp to the results  |
| `EvaluationTracker`                    | Notes the files that `save_results_samples` writes      |

`adapters/pretrained.py` patches transformers. Other files of this package replace a model's methods
for the length of a call. `_LM_EVAL` lists the private names that they need.
"""

import inspect
from collections.abc import Callable
from typing import Any

from evalcache.adapters import pretrained, score_files
from evalcache.adapters.hooks import Harness, in_runs, patch_on_import, watch_constructors, wrap
from evalcache.adapters.lm_eval import construction
from evalcache.adapters.lm_eval.evaluation import CachedLM, random_seeds
from evalcache.adapters.lm_eval.identity import identify
from evalcache.adapters.lm_eval.inner_calls import caching_inner_models
from evalcache.adapters.lm_eval.requests import METHODS
from evalcache.adapters.lm_eval.state import State
from evalcache.adapters.models import let_pass_through
from evalcache.hooks.exits import explained
from evalcache.hooks.messages import Stamp
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current
from evalcache.hooks.stderr import say

_LM_EVAL = Harness(
    "lm-eval",
    "0.4.8",
    "0.4.13",
    {
        "lm_eval.api.model:LM.gather_object": ">=0.4.12",
        "lm_eval.evaluator:_handle_back_comp": ">=0.4.12",
        "lm_eval.evaluator:get_task_list": "<0.4.12",
        "lm_eval.models.api_models:LMEVAL_MODEL_NONE_ANSWER_PLACEHOLDER": ">=0.4.12",
        "lm_eval.models.api_models:TemplateAPI._create_payload": "",
        "lm_eval.models.api_models:TemplateAPI.parse_generations": "",
        "lm_eval.models.api_models:TemplateAPI.parse_logprobs": "",
        "lm_eval.models.huggingface:HFLM._create_model": "",
        "lm_eval.models.huggingface:HFLM._detect_batch_size": "",
    },
)
_SEEDS = ("random_seed", "numpy_random_seed", "torch_random_seed")

# Takes a function's place. It gets the real function, its arguments by name, and the current run.
_Around = Callable[[Callable[..., Any], dict[str, Any], Any], Any]


def attach() -> None:
    """Patch each of lm-eval's modules as it loads. Raises AttachError if one is missing."""
    seams = {"lm_eval.api.model": _patch_models, "lm_eval.evaluator": _patch_evaluator}
    with explained():
        _LM_EVAL.require_modules(seams)
    patch_on_import(seams | {"lm_eval.loggers.evaluation_tracker": _patch_tracker})
    pretrained.attach()


def _patch_models(module: Any) -> None:
    base = _LM_EVAL.require(module, "LM", *METHODS, "rank", "world_size")
    watch_constructors(base, construction.build_model)


def _patch_tracker(module: Any) -> None:
    tracker = _LM_EVAL.require(module, "EvaluationTracker", "save_results_samples")
    wrap(tracker, "save_results_samples", score_files.around_lm_eval)


def _patch_evaluator(module: Any) -> None:
    def simple_evaluate(real: Callable[..., Any], arguments: dict[str, Any], _: Run) -> Any:
        if arguments["use_cache"] is not None:
            arguments["use_cache"] = None
            _say_use_cache_is_off()
        token = random_seeds.set([arguments[name] for name in _SEEDS])
        try:
            with construction.building_by_name(isinstance(arguments["model"], str)):
                return real(**arguments)
        finally:
            random_seeds.reset(token)

    def evaluate(real: Callable[..., Any], arguments: dict[str, Any], run: Run) -> Any:
        _LM_EVAL.check()
        if arguments["cache_requests"] or arguments["rewrite_requests_cache"]:
            arguments.update(cache_requests=False, rewrite_requests_cache=False)
            say("--cache_requests is off: it would bring back prompts from before an edit")
        lm, tasks = arguments["lm"], arguments["task_dict"]
        if isinstance(lm, module.lm_eval.api.model.CachingLM):
            lm = lm.lm
            _say_use_cache_is_off()
        model = identify(lm, run)
        if model.why_uncached:
            let_pass_through(run, model)
            if load := State.of(lm).load:
                load()
            with caching_inner_models(lm, run):
                results = real(**arguments | {"lm": lm})
        else:
            cached = CachedLM(lm, model, _flat_tasks(module, tasks), run)
            results = real(**arguments | {"lm": cached})
        if results:
            results["evalcache"] = run.ask(Stamp())
        return results

    _wrap_inside_decorator(
        module, "simple_evaluate", simple_evaluate, "model", "use_cache", *_SEEDS
    )
    _wrap_inside_decorator(module, "evaluate", evaluate, "lm", "task_dict", "cache_requests")


def _flat_tasks(evaluator: Any, task_dict: Any) -> list[Any]:
    """Return a flat list of the tasks in `evaluate`'s `task_dict`, whose form varies by version."""
    if not hasattr(evaluator, "_handle_back_comp"):
        return [output.task for output in evaluator.get_task_list(task_dict)]
    if "tasks" in task_dict:
        return list(task_dict["tasks"].values())
    return list(evaluator._handle_back_comp(task_dict)[1].values())


def _say_use_cache_is_off() -> None:
    say("--use_cache is off: it would serve one model's responses for another")


def _wrap_inside_decorator(module: Any, name: str, around: _Around, *parameters: str) -> None:
    """Put `around` in the place of a decorated function, which must take these `parameters`.

    A script may have imported the function already, so rebinding its name would not reach that
    script. This swaps the function inside its decorator's closure.
    """
    public = _LM_EVAL.require(module, name, "__wrapped__")
    real = public.__wrapped__
    signature = inspect.signature(real)
    cells = [cell for cell in public.__closure__ or () if cell.cell_contents is real]
    if not cells or not signature.parameters.keys() >= set(parameters):
        raise _LM_EVAL.moved(f"its {name} has changed")

    def patched(real: Any, _: None, args: Any, kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with explained():
            return around(real, dict(bound.arguments), current())

    cells[0].cell_contents = in_runs(real, patched)
