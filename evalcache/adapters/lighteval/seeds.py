"""The seeds that a script has given to the random streams. A sampled request is keyed by them.

A seed that a model gives while it works does not count: a warm run would never see it.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from evalcache.adapters.hooks import patch_on_import
from evalcache.identity.values import is_setting

# An unseeded torch draws itself a seed of 64 bits, and people's seeds are shorter.
_LARGEST_USUAL_SEED = 2**32

# By module, the seed that it was given last. Only torch can say that later by itself.
_given: dict[str, Any] = {}
# For a seed of torch's that the script did not choose, the script's own last seed, if any.
_scripts_torch_seed: dict[int, int | None] = {}
_is_recording: ContextVar[bool] = ContextVar("evalcache_records_seeds", default=True)


def attach() -> None:
    patch_on_import({"random": _record_seeds, "numpy.random": _record_seeds, "torch": _note_start})


def in_use(*, of_torch: bool, of_others: bool) -> dict[str, Any]:
    """Return the seeds of the streams that a model may sample from, by the name of each."""
    seeds = dict(_given) if of_others else {}
    if of_torch and (seed := _torch_seed()) is not None:
        seeds["torch"] = _scripts_torch_seed.get(seed, seed)
    return {name: seed for name, seed in sorted(seeds.items()) if seed is not None}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Leave out the seeds that are given in this block."""
    before, token = _torch_seed(), _is_recording.set(False)
    try:
        yield
    finally:
        _is_recording.reset(token)
        if (after := _torch_seed()) is not None and after != before:
            scripts = None if before is None else _scripts_torch_seed.get(before, before)
            _scripts_torch_seed[after] = scripts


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
            _given[module.__name__] = None if is_lightevals else plain
        return real(*args, **kwargs)

    module.seed = seed


def _note_start(torch: Any) -> None:
    if (seed := torch.initial_seed()) >= _LARGEST_USUAL_SEED:
        _scripts_torch_seed[seed] = None
