"""Every place where evalcache reaches into Inspect. Outside a run, they change nothing.

| Seam | Why |
|---|---|
| `Model.generate` | To stop with one sentence if another seam has moved |
| `Model._generate`, and then the provider's `generate` | To answer a call from the cache |
| `_eval_async_inner` | To flush at an evaluation's end, and put the receipt into its logs |
| `task_run`, `_run_score_task` | To know which task and sample a call belongs to |
| `model_scoring_prompt` | To leave a grader's random code out of the key |
| `VLLMAPI._start_server` | To note the arguments that a shared server was started with |
"""

import functools
import inspect
import secrets
from collections.abc import Callable
from typing import Any

from evalcache.adapters import dates
from evalcache.adapters.hooks import Harness, patch_on_import, wrap
from evalcache.adapters.inspect_ai import identity, requests, scopes
from evalcache.adapters.inspect_ai.interception import generate
from evalcache.errors import AttachError
from evalcache.hooks.exits import explained

_INSPECT = Harness(
    "inspect-ai",
    "0.3.241",
    "0.3.298",
    {
        "inspect_ai._eval.eval:_eval_async_inner": "",
        "inspect_ai._eval.run:task_run": "",
        "inspect_ai._eval.score:_run_score_task": "",
        "inspect_ai.log._samples:sample_active": "",
        "inspect_ai.model._model:Model._generate": "",
        "inspect_ai.model._model:ModelAPI._client_endpoint": ">=0.3.298",
        "inspect_ai.model._model_output:ModelOutput._rejection": ">=0.3.298",
        "inspect_ai.model._providers.vllm:VLLMAPI._start_server": "",
        "inspect_ai.model._tool_search_policy:tool_search_tools_policy_cache_key": ">=0.3.295",
        "inspect_ai.util._concurrency:_request_was_cache_hit": "",
        "inspect_ai.util._limit:time_limit_tree": "",
        "inspect_ai.util._limit:working_limit_tree": "",
        "inspect_ai.util._display:init_display_type": "",
    },
)

# lighteval imports Inspect even where it has no use for it, so only a call of a model may fail.
_moved: list[AttachError] = []


def attach() -> None:
    """Patch each seam as soon as its module is imported."""
    seams = {
        "inspect_ai.model._model": _patch_model,
        "inspect_ai._eval.eval": _patch_eval,
        "inspect_ai._eval.run": _patch_tasks,
        "inspect_ai._eval.score": _patch_score,
        "inspect_ai.scorer._model": _patch_grader,
        "inspect_ai.model._providers.vllm": _patch_vllm,
    }
    patch_on_import({name: _noting_failure(patch) for name, patch in seams.items()})
    dates.attach()


def _noting_failure(patch: Callable[[Any], None]) -> Callable[[Any], None]:
    def tried(module: Any) -> None:
        try:
            patch(module)
        except AttachError as error:
            _moved.append(error)

    return tried


@functools.cache
def _check_once() -> None:
    _noting_failure(Harness.check)(_INSPECT)


def _patch_model(module: Any) -> None:
    async def refuse_if_moved(real: Any, given: dict[str, Any]) -> Any:
        _check_once()
        if _moved:
            with explained():
                raise scopes.fatal(_moved[0])
        return await real()

    model = _INSPECT.require(module, "Model", "generate")
    _wrap(model, "generate", refuse_if_moved)
    _wrap(model, "_generate", generate, "self", "config", "cache")
    _INSPECT.require(module, "ModelAPI", "generate")


def _patch_eval(module: Any) -> None:
    _wrap(module, "_eval_async_inner", scopes.evaluate)


def _patch_tasks(module: Any) -> None:
    _wrap(module, "task_run", scopes.run_task, "options")


def _patch_score(module: Any) -> None:
    _wrap(module, "_run_score_task", scopes.rescore, "log_header", "sample")


def _patch_vllm(module: Any) -> None:
    def start_server(real: Any, api: Any, args: Any, kwargs: Any) -> Any:
        vars(api._server)[identity.STARTED_WITH] = [dict(api.server_args)]
        return real(*args, **kwargs)

    wrap(_INSPECT.require(module, "VLLMAPI", "_start_server"), "_start_server", start_server)


def _patch_grader(module: Any) -> None:
    """Note a grader's code. It stays random in the prompt, so that no answer can forge it."""
    build = getattr(module, "model_scoring_prompt", None)
    if not build or "nonce" not in inspect.signature(build).parameters:
        return

    def with_known_code(real: Any, _: None, args: Any, parts: Any) -> Any:
        requests.grader_code.set(code := parts.get("nonce") or secrets.token_hex(4))
        return real(*args, **parts | {"nonce": code})

    wrap(module, "model_scoring_prompt", with_known_code)


def _wrap(owner: Any, name: str, around: Any, *parameters: str) -> None:
    """Patch a function. `around` gets the call to make, and its arguments, which it may edit."""
    real = _INSPECT.require(owner, name, "__call__")
    signature = inspect.signature(real)
    if not signature.parameters.keys() >= set(parameters):
        raise _INSPECT.moved(f"its {name} takes other arguments")

    def patched(_: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        bound = signature.bind(*([] if instance is None else [instance]), *args, **kwargs)
        return around(lambda: real(*bound.args, **bound.kwargs), bound.arguments)

    wrap(owner, name, patched)
