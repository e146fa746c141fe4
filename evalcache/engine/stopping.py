"""What ends a run before it pays: --dry-run and --max-misses."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

from evalcache.errors import EvalcacheError
from evalcache.run.state import Run
from evalcache.run.terminal import plural

# Time for calls that are already on their way to be counted.
_GRACE_SECONDS = 1


class DryRunEnded(SystemExit):
    """No script catches it by accident, so none goes on to a score."""


def end_of_dry_run(run: Run) -> BaseException:
    """To raise where a dry run can count no further."""
    run.note({"stopped": True})
    if multiprocessing.parent_process():  # A pool would wait for ever for a worker that exits.
        return EvalcacheError("This is a dry run, so no model is called.")
    return DryRunEnded(0)


def end_dry_run_from(run: Run, asker: threading.Thread) -> None:
    """Returns only where the caller must be given an error instead."""
    if not isinstance(ending := end_of_dry_run(run), DryRunEnded):
        return
    if asker is threading.main_thread():
        raise ending
    if run.command_line:  # An exception would end this thread alone, and leave a pool waiting.
        time.sleep(_GRACE_SECONDS)
        run.flush()
        os.kill(os.getpid(), signal.SIGTERM)  # From the proxy, it is forwarded to the command.
        time.sleep(_GRACE_SECONDS)


def spend(run: Run, misses: int) -> None:
    """Count misses across the run's processes, as the length of a file."""
    for folder, limit in run.miss_limits.items():
        total = misses
        with contextlib.suppress(FileNotFoundError), Path(folder, "misses").open("ab", 0) as file:
            file.write(bytes(misses))
            total = file.tell()
        if total > limit:
            raise EvalcacheError(
                f"The run has {plural(total, 'miss')} so far, and --max-misses allows {limit:,}. "
                "It stopped before paying for more. To see why they missed, run: evalcache explain"
            )
