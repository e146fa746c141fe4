"""Caches the calls that an uncached model, such as a user's wrapper, makes to other models."""

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from evalcache.adapters.hooks import replaced
from evalcache.adapters.lm_eval import backends
from evalcache.adapters.lm_eval.evaluation import Evaluation
from evalcache.adapters.lm_eval.identity import identify
from evalcache.adapters.lm_eval.requests import METHODS, new_instance
from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.run import Run


@contextlib.contextmanager
def caching_inner_models(outer: Any, run: Run) -> Iterator[None]:
    """Within this block, send the requests to every model but `outer` through the cache."""
    # A wrapper that asks the same again wants another sample.
    drawn = Counter[bytes]()

    def answer(lm: Any, method: str, requests: Sequence[Any], *args: Any, **options: Any) -> Any:
        # Ranks would have to make the same calls in step, which a wrapper need not do.
        is_plain = not args and options.keys() <= {"disable_tqdm"} and lm.world_size == 1
        model = identify(lm, run) if is_plain and requests else None
        if model is None or model.why_uncached:
            return object.__getattribute__(lm, method)(requests, *args, **options)
        instances = [
            new_instance(method, each.args, getattr(each, "task_name", None), each)
            for each in requests
        ]
        return Evaluation(lm, model, run, drawn).answer_call(instances)

    def __getattribute__(lm: Any, name: str) -> Any:
        if name in METHODS and lm is not outer and caller() is Caller.PROGRAM:
            return functools.partial(answer, lm, name)
        return object.__getattribute__(lm, name)

    no_hook = sys.modules["lm_eval.api.model"].CacheHook(None)
    with (
        replaced(outer, "cache_hook", no_hook),
        replaced(backends.base_class(), "__getattribute__", __getattribute__),
    ):
        yield
