"""Gives vLLM and SGLang new seeds, so that a partly cached run gets new samples.

An engine samples in a process of its own, and starts from the same seed in every run. Left alone,
the first samples that it gave a second run would be copies of those that it gave the first.
"""

import contextlib
import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from evalcache.adapters.hooks import in_runs, replaced
from evalcache.canonical import hasher


def seed_from(salt: bytes, number: int = 0) -> int:
    """Derive the `number`-th seed from `salt`. It has 31 bits, to fit a signed integer."""
    return int.from_bytes(hasher("seed").update(salt + str(number).encode()).digest(4), "big") >> 1


@contextlib.contextmanager
def seeding_vllm(model: Any, attributes: dict[str, Any], salt: bytes) -> Iterator[None]:
    """Within this block, give each sampled request its own seed, unless the user has chosen one.

    `model` is a harness's vLLM backend, and `attributes` is its `__dict__`.
    """
    numbers = itertools.count()

    def seeded(params: Any) -> Any:
        if params.seed is None and params.temperature:
            params = copy.copy(params)
            params.seed = seed_from(salt, next(numbers))
        return params

    def generate(real: Any, _: Any, args: Any, options: Any) -> Any:
        params = options["sampling_params"]
        prompts = args[0] if args else options.get("prompts") or options.get("prompt_token_ids")
        if isinstance(params, list):
            params = [seeded(each) for each in params]
        elif isinstance(prompts, list):
            params = [seeded(params) for _ in prompts]
        else:
            params = seeded(params)
        return real(*args, **options | {"sampling_params": params})

    if (engine := attributes.get("model")) is not None:
        change = replaced(engine, "generate", in_runs(engine.generate, generate))
    else:  # With data parallelism, each call builds its engines.
        change = replaced(model, "model_args", attributes["model_args"] | {"seed": seed_from(salt)})
    with change:
        yield


@contextlib.contextmanager
def seeding_sglang(cls: type, salt: bytes | None) -> Iterator[None]:
    """Seed from `salt` any SGLang engine that the backend `cls` builds within this block.

    SGLang takes no seed for a single request. With no salt, this does nothing.
    """

    def build(real: Any, _: Any, args: Any, options: Any) -> Any:
        return real(*args, **options | {"random_seed": seed_from(salt or b"")})

    modules = [sys.modules[base.__module__] for base in cls.__mro__ if "sglang" in base.__module__]
    with contextlib.ExitStack() as stack:
        for module in modules:
            if salt and hasattr(module, "Engine"):
                stack.enter_context(replaced(module, "Engine", in_runs(module.Engine, build)))
        yield
