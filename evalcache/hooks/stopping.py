"""Ends a process that must not go on to a score: in a dry run, or when its owner was killed."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from evalcache.errors import EvalcacheError

if TYPE_CHECKING:
    from evalcache.hooks.run import Run

DRY_RUN = "This is a dry run, so no model is called."
# Time for the calls that other threads have under way to be counted.
_GRACE_SECONDS = 1


class DryRunEnded(SystemExit):
    """Ends a dry run. No script catches it by accident, so none goes on to a score."""


def end_of_dry_run(run: Run) -> BaseException:
    """Return the exception to raise where a dry run can count no further."""
    run.note({"stopped": True})
    return EvalcacheError(DRY_RUN) if _is_worker() else DryRunEnded(0)


def end_process(ending: SystemExit, *, sends_sigterm: bool) -> None:
    """End this process from any thread. If this returns, give the caller an error instead."""
    if _is_worker():
        return
    if threading.current_thread() is threading.main_thread():
        raise ending
    if sends_sigterm:  # An exception would end this thread alone, and leave its pool waiting.
        time.sleep(_GRACE_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)  # From the proxy, it is forwarded to the command.
        time.sleep(_GRACE_SECONDS)


def _is_worker() -> bool:
    """Return whether this is a pool's worker, for which the pool would wait if it exited."""
    multiprocessing = sys.modules.get("multiprocessing.process")
    return bool(multiprocessing and multiprocessing.parent_process())
