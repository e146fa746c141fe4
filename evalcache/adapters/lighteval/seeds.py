"""Records the seeds that the user's script sets, since they are part of a sampled request's key.

A seed that a model sets while it works does not count: a warm run would never see it.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.hooks import patch_on_import
from evalcache.identity.values import is_setting

# An unseeded torch picks a random seed of 64 bits. The seeds that people choose are smaller.
_LARGEST_USUAL_SEED = 2**32

# The last seed of `random` and of NumPy, by module name. Unlike torch, they cannot be asked for it.
_last_seeds: dict[str, Any] = {}
# Maps each torch seed that the script did not choose to the last one that it did choose, or None.
_scripts_torch_seed: dict[int, int | None] = {}
_is_recording: ContextVar[bool] = ContextVar("evalcache_records_seeds", default=True)


def attach() -> None:
    """Start to record the seeds of `random`, NumPy and torch."""
    patch_on_import(
        {"random": _record_seeds, "numpy.random": _record_seeds, "torch": _ignore_default_seed}
    )


def in_use(*, of_torch: bool, of_others: bool) -> dict[str, Any]:
    """Return the script's seeds by library: torch's if `of_torch`, and the rest if `of_others`."""
    seeds = dict(_last_seeds) if of_others else {}
    if of_torch and (seed := _torch_seed()) is not None:
        seeds["torch"] = _scripts_torch_seed.get(seed, seed)
    return {name: seed for name, seed in sorted(seeds.items()) if seed is not None}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Ignore the seeds that are set in this block."""
    before, token = _torch_seed(), _is_recording.set(False)
    try:
        yield
    finally:
        _is_recording.reset(token)
        after = _torch_seed()
        if after is not None and after != before:
            chosen = None if before is None else _scripts_torch_seed.get(before, before)
            _scripts_torch_seed[after] = chosen


def _torch_seed() -> int | None:
    initial_seed = getattr(sys.modules.get("torch"), "initial_seed", None)
    return int(initial_seed()) if initial_seed else None


def _record_seeds(module: Any) -> None:
    real = module.seed

    @functools.wraps(real)
    def seed(*args: Any, **kwargs: Any) -> Any:
        if _is_recording.get():
            given = next(iter([*args, *kwargs.values()]), None)
            given = given.tolist() if given is not None and hasattr(given, "tolist") else given
            # lighteval gives the same seeds in every run, and so they tell no two runs apart.
            is_lightevals = sys._getframe(1).f_globals.get("__name__", "").startswith("lighteval.")
            plain = given if is_setting(given) else repr(given)
            _last_seeds[module.__name__] = None if is_lightevals else plain
        return real(*args, **kwargs)

    module.seed = seed


def _ignore_default_seed(torch: Any) -> None:
    """Ignore the seed that torch has picked for itself, which differs in every process."""
    if (seed := torch.initial_seed()) >= _LARGEST_USUAL_SEED:
        _scripts_torch_seed[seed] = None
