"""The variables through which a run reaches other processes and, under a guard, native code.

A guard points the proxy variables at the owner. The hooked clients must not follow them, as the
owner cannot see inside HTTPS. So they are set in the C library's environment, where native code and
child processes find them, and `os.environ` keeps the user's own values.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from evalcache.hooks import start
from evalcache.hooks.run import Run, from_json

_BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
PROXY_VARIABLES = (*_PROXIES, "no_proxy", "NO_PROXY", "NODE_USE_ENV_PROXY", start.GUARDED)
_putenv, _unsetenv = os.putenv, os.unsetenv


def for_python(run: Run, python_path: str | None) -> dict[str, str]:
    """Return the variables that load the hooks, given the PYTHONPATH that there would be."""
    others = [path for path in (python_path or "").split(os.pathsep) if path != _BOOT_FOLDER]
    paths = [_BOOT_FOLDER, *(others if python_path else [])]
    return {start.VARIABLE: run.as_json, "PYTHONPATH": os.pathsep.join(paths)}


def for_native_code(run: Run | None) -> dict[str, str]:
    """Return the proxy variables of a run's guard, or none if it has no guard."""
    if not (run and run.guard_proxy):
        return {}
    switches = {"no_proxy": "", "NO_PROXY": "", "NODE_USE_ENV_PROXY": "1", start.GUARDED: "1"}
    return dict.fromkeys(_PROXIES, run.guard_proxy) | switches


def for_child(run: Run, given: Mapping[Any, Any]) -> dict[str, str]:
    """Return an environment that a program has made for a child, with the run's variables added."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
    return variables | for_python(run, variables.get("PYTHONPATH")) | for_native_code(run)


def show_native_code(run: Run | None) -> None:
    """Give native code this run's proxy variables, or with no guard the user's own."""
    ours = for_native_code(run)
    for name in PROXY_VARIABLES:
        if (value := ours.get(name, os.environ.get(name))) is None:
            _unsetenv(name)
        else:
            _putenv(name, value)
    # `os.environ` writes through these two, so a script that set no_proxy would open the guard.
    for write in (_putenv, _unsetenv):
        setattr(os, write.__name__, functools.partial(_unless_proxy, write) if ours else write)


def _unless_proxy(write: Callable[..., None], name: str | bytes, *value: str | bytes) -> None:
    if os.fsdecode(name) not in PROXY_VARIABLES:
        write(name, *value)


def hide_from_python(settings: str) -> None:
    """Put the user's values back into `os.environ`, which has begun with those of the guard."""
    run = from_json(settings)
    for name, value in for_native_code(run).items():
        if os.environ.get(name) == value:
            del os.environ[name]
            os.environ.update({k: v for k, v in run.user_proxies.items() if k == name})
    show_native_code(run)
