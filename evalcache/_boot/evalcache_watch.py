"""Waits for a harness or an HTTP client to be imported, then loads its adapter.

It stands alone and runs on Python 3.6 and later, to stop even a child that lacks evalcache.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "EVALCACHE_RUN"
COMPUTING = "EVALCACHE_COMPUTING"
_HTTP = "evalcache.adapters.http.attach"
ADAPTERS = {
    **dict.fromkeys(("aiohttp", "httpx", "httpx2", "requests"), _HTTP),
    "inspect_ai": "evalcache.adapters.inspect_ai.attach",
    "lighteval": "evalcache.adapters.lighteval.attach",
    "lm_eval": "evalcache.adapters.lm_eval.attach",
}

_at_start = os.environ.get(VARIABLE)
started_by_a_model = COMPUTING in os.environ


def run_settings() -> "str | None":
    # A script that rebuilds its environment must not fall back to the stock cache.
    return os.environ.get(VARIABLE) or _at_start


class EvalcacheWatch:
    """An import finder that finds nothing itself. It only sees what is asked for."""

    def __init__(self) -> None:
        self._waiting = dict(ADAPTERS)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        # Asking whether a harness is installed is no use of it, so wait for a submodule.
        package, dot, _ = name.partition(".")
        if dot and package in self._waiting and run_settings():
            self.attach(package)
            # The search under way is past the adapter's finder, and this may be one of its seams.
            for finder in sys.meta_path:
                spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
                if spec:
                    return spec
        return None

    def attach(self, package: str) -> None:
        adapter = self._waiting.get(package)
        if adapter is None:
            return
        from importlib import import_module

        try:
            module = import_module(adapter)
        except (ImportError, SyntaxError) as error:
            _complain(package, error)
        else:
            module.attach()
        self._waiting.pop(package, None)


def _complain(package: str, error: Exception) -> None:
    """Any tool may use an HTTP client, so that is worth stopping only if it must not pay."""
    import json

    run = json.loads(run_settings() or "{}")
    is_client = ADAPTERS[package] == _HTTP
    if is_client and (run.get("off") or not run.get("http")):
        return
    may_pay = not (run.get("replay") or run.get("dry_run") or run.get("miss_limits"))
    kind = "warning" if is_client and may_pay else "error"
    message = (
        f"{sys.executable} uses {'HTTP' if is_client else package} but cannot import evalcache "
        f"({error}), so its model calls cannot be cached. Install it there too, from your "
        f"evalcache checkout: {sys.executable} -m pip install ."
    )
    for folder in run.get("journals", []):
        if os.path.isdir(folder):
            with open(os.path.join(folder, str(os.getpid()) + ".jsonl"), "a") as journal:
                journal.write("\n" + json.dumps({kind: message}))
    if kind == "error":
        sys.stderr.write("evalcache: ERROR: " + message + "\n")
        raise SystemExit(2)


def install() -> None:
    """Start watching, once, though this file can be loaded under two names."""
    watches = [finder for finder in sys.meta_path if type(finder).__name__ == "EvalcacheWatch"]
    watch: Any = watches[0] if watches else EvalcacheWatch()
    if not watches:
        sys.meta_path.insert(0, watch)
    for package in ADAPTERS:
        if package in sys.modules:
            watch.attach(package)


if _at_start:
    install()
