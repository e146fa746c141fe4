"""The seams in transformers: where a harness loads a config or a tokenizer by a model's name.

A run notes those names, for a pack. A pack's replay loads them from the pack.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

from evalcache.adapters import dates
from evalcache.adapters.hooks import patch_on_import, wrap
from evalcache.errors import IdentityError
from evalcache.hooks.sessions import current
from evalcache.identity.checkpoints import note_use, stand_in

SEAMS = {
    "transformers.models.auto.configuration_auto": "AutoConfig",
    "transformers.models.auto.tokenization_auto": "AutoTokenizer",
    "transformers.models.auto.processing_auto": "AutoProcessor",
    "transformers.generation.configuration_utils": "GenerationConfig",
}


@functools.cache
def attach() -> None:
    dates.attach()
    patch_on_import({module: functools.partial(_patch, name) for module, name in SEAMS.items()})


def _patch(name: str, module: Any) -> None:
    wrap(getattr(module, name), "from_pretrained", _load)


def _load(real: Any, _: Any, args: Any, options: Any) -> Any:
    run = current()
    if not (run and args and isinstance(args[0], str | os.PathLike)) or run.off:
        return real(*args, **options)
    name = os.fspath(args[0])
    if packed := stand_in(run, name):
        # A stranger wrote these files, so they may not name code to run.
        options = options | {"trust_remote_code": False, "subfolder": "", "revision": None}
        return real(packed["folder"], *args[1:], **options)
    loaded = real(*args, **options)
    with contextlib.suppress(OSError, ValueError, IdentityError):
        if folder := _folder(name, options):
            note_use(run, name, folder, {})
    return loaded


def _folder(name: str, options: dict[str, Any]) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    subfolder = options.get("subfolder") or ""
    if Path(name).is_dir():
        return Path(name, subfolder)
    where = {key: options.get(key) for key in ("cache_dir", "revision")}
    for file in ("config.json", "tokenizer_config.json"):
        if isinstance(
            path := try_to_load_from_cache(name, Path(subfolder, file).as_posix(), **where), str
        ):
            return Path(path).parent
    return None
