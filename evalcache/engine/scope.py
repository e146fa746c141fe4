"""Hands a run's settings to this process and its children."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from evalcache._boot import evalcache_watch
from evalcache.engine.settings import Settings


@contextlib.contextmanager
def exported(settings: Settings) -> Iterator[None]:
    boot = str(Path(evalcache_watch.__file__).parent)
    variables = {
        evalcache_watch.VARIABLE: settings.to_json(),
        "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
    }
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
