"""The options of a run. They travel in the environment, so child processes share them."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir

from evalcache._boot import evalcache_watch
from evalcache.identity.files import FileDigests
from evalcache.store.layout import DIGESTS


@dataclasses.dataclass(frozen=True)
class Settings:
    store: str
    replay: bool = False
    off: bool = False
    strict: bool = False
    model_version: str | None = None
    checkpoint_every: int | None = None
    recheck: int = 0
    # One folder for each enclosing run, where every process notes what it did.
    journals: Sequence[str] = ()
    # False inside a notebook or training loop, where an error is the caller's to handle.
    command_line: bool = False
    # A job to do in place of the evaluation. Its "function" is given the harness's Pipeline.
    instead: dict[str, Any] | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @property
    def digests(self) -> FileDigests:
        return _digests(self.store, writable=not (self.replay or self.off))


def current() -> Settings | None:
    """The settings of the run that this process is part of, if any."""
    text = evalcache_watch.run_settings()
    return _parse(text) if text else None


def store_location(given: str | os.PathLike[str] | None = None) -> str:
    """The store that was named, else that of the enclosing run, else the user's own."""
    if given is None and (settings := current()):
        return settings.store
    location = os.fspath(given or os.environ.get("EVALCACHE_STORE") or user_cache_dir("evalcache"))
    if "://" in location:
        return location.rstrip("/")
    return str(Path(location).expanduser().absolute())


@functools.lru_cache(maxsize=16)
def _parse(text: str) -> Settings:
    return Settings(**json.loads(text))


@functools.lru_cache(maxsize=16)
def _digests(store: str, *, writable: bool) -> FileDigests:
    home = user_cache_dir("evalcache") if "://" in store else store
    return FileDigests(Path(home) / DIGESTS, writable=writable)
