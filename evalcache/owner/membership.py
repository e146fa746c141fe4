"""Says which run a child process belongs to, as its ancestors open and close sessions."""

from collections.abc import Sequence

import psutil

from evalcache.hooks.messages import WhichRun, WithoutCache
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import latest_of


def which_run(open_runs: Sequence[Run], started_in: Run, asked: WhichRun) -> Run | None:
    """Return None if no run that concerns the process is open."""
    if of_pool := [run for run in open_runs if run.opened_by == asked.worker_of]:
        # A pool's worker follows its parent's sessions, as a thread does.
        return latest_of(of_pool)
    is_open = started_in in open_runs
    # While its own run is open, only a session inside that one can claim it.
    others = [run for run in open_runs if not is_open or started_in.id in run.enclosing]
    ancestors = {started_in.opened_by, *_ancestors(asked.process)} if others else set()
    claims = [run for run in others if run.opened_by in ancestors or run.id in started_in.enclosing]
    if not claims:
        return started_in if is_open else None
    latest = latest_of(claims)
    if latest.model_version == started_in.model_version:
        return latest
    # It may still work with the model that it began with, or may have been given the new one.
    latest.warn(
        "A process began under another model version than the session that is open now, so its "
        "calls are not cached. Start it inside the session that it works for."
    )
    return latest.ask(WithoutCache())


def _ancestors(process: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(process).parents()]
    except psutil.Error:  # In a container, its id may mean nothing here.
        return []
