"""What ends a run before it pays: --dry-run and --max-misses."""

import contextlib
import multiprocessing
from pathlib import Path

from evalcache.errors import EvalcacheError
from evalcache.run.state import Run
from evalcache.run.terminal import plural


class DryRunEnded(SystemExit):
    """No script catches it by accident, so none goes on to a score."""


def end_of_dry_run(run: Run) -> BaseException:
    """To raise where a dry run can count no further."""
    run.note({"stopped": True})
    if multiprocessing.parent_process():  # A pool would wait for ever for a worker that exits.
        return EvalcacheError("This is a dry run, so no model is called.")
    return DryRunEnded(0)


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
