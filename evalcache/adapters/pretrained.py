"""Patches transformers where a harness loads a config or a tokenizer by a model's name.

A pack is an export of a run, which can be replayed without the model's weights. A run notes which
of these small files it loaded, so that a pack can include them. A replay loads them from the pack.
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

# The classes whose `from_pretrained` is patched, by module.
_LOADERS = {
    "transformers.models.auto.configuration_auto": "AutoConfig",
    "transformers.models.auto.tokenization_auto": "AutoTokenizer",
    "transformers.models.auto.processing_auto": "AutoProcessor",
    "transformers.generation.configuration_utils": "GenerationConfig",
}


@functools.cache
def attach() -> None:
    """Patch transformers' loaders, and the date in its chat templates."""
    dates.attach()
    patch_on_import({module: functools.partial(_patch, name) for module, name in _LOADERS.items()})


def _patch(name: str, module: Any) -> None:
    wrap(getattr(module, name), "from_pretrained", _load)


def _load(real: Any, _: Any, args: Any, options: Any) -> Any:
    """Load from a pack if one stands in for this name. Else load as usual, and note the files."""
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
        if folder := _local_folder(name, options):
            note_use(run, name, folder, {})
    return loaded


def _local_folder(name: str, options: dict[str, Any]) -> Path | None:
    """Return the folder that a model was loaded from: its own, or one in the Hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    subfolder = options.get("subfolder") or ""
    if Path(name).is_dir():
        return Path(name, subfolder)
    where = {key: options.get(key) for key in ("cache_dir", "revision")}
    for file in ("config.json", "tokenizer_config.json"):
        path = try_to_load_from_cache(name, Path(subfolder, file).as_posix(), **where)
        if isinstance(path, str):
            return Path(path).parent
    return None
