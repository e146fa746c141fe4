"""Keeps a child process in the run, though the program gives it an environment of its own."""

from __future__ import annotations

import os
import sys
from typing import Any

from evalcache.hooks.environment import for_child
from evalcache.hooks.sessions import current


def popen(real: Any, *args: Any, **options: Any) -> Any:
    """Stand in for `Popen.__init__`, and add the run's variables to its `env`."""
    # A pool's worker may be in a later session than the one that its own environment names.
    multiprocessing = sys.modules.get("multiprocessing.process")
    is_worker = multiprocessing and multiprocessing.parent_process()
    if ((given := options.get("env")) is not None or is_worker) and (run := current()):
        options["env"] = for_child(run, os.environ if given is None else given)
    return real(*args, **options)


def execute(real: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
    """Do as `popen` for `os.execve` and `os.posix_spawn`."""
    run = current() if env is not None else None
    return real(path, argv, for_child(run, env) if run else env, **options)
