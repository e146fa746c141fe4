"""Holds a hit's recorded time against a sample's time limits.

Else an agent that ran out of time would get further in each rerun, and its score would climb.
"""

import math
from collections.abc import Iterator
from typing import Any

# The attribute in which a limit counts the seconds that hits have taken off it.
_CHARGED = "_evalcache_charged"
# Inspect checks a working limit once a second, so it takes this long to be sure to meet it.
_BEYOND_SECONDS = 2


class Clock:
    """The timer of one call, which charges it to the time limits that it began under."""

    def __init__(self) -> None:
        import anyio
        from inspect_ai.util._limit import time_limit_tree, working_limit_tree

        self._began = anyio.current_time()
        limits = _with_a_limit(time_limit_tree.get())
        self._working_limits = list(_with_a_limit(working_limit_tree.get()))
        self._charged_before = [(limit, getattr(limit, _CHARGED, 0.0)) for limit in limits]

    @property
    def elapsed(self) -> float:
        """The seconds since the call began."""
        import anyio

        return float(anyio.current_time() - self._began)

    @property
    def remaining(self) -> float:
        """The seconds until the nearest limit, which are infinite if there is none."""
        deadlines = (limit._cancel_scope.deadline for limit, _ in self._charged_before)
        by_clock = min(deadlines, default=math.inf) - self._began - self.elapsed
        return float(min([by_clock, *(each.limit - each.usage for each in self._working_limits)]))

    async def take(self, seconds: float) -> None:
        """Make the call count as one that took so long. It is cancelled if that is too long."""
        import anyio

        rest = max(0.0, seconds - self.elapsed)
        if self._working_limits:
            # Inspect checks a working limit by a timer, so only real time can count against it.
            await anyio.sleep(rest)
            return
        for limit, before in self._charged_before:
            # Calls that run side by side overlap, so only the longest of them counts.
            more = max(0.0, before + rest - getattr(limit, _CHARGED, 0.0))
            setattr(limit, _CHARGED, getattr(limit, _CHARGED, 0.0) + more)
            limit._start_time -= more
            limit._cancel_scope.deadline -= more
        await anyio.sleep(0)

    async def run_out(self) -> None:
        """Reach the nearest limit now, if there is one."""
        if self.remaining < math.inf:
            beyond = _BEYOND_SECONDS if self._working_limits else 0.001
            await self.take(self.elapsed + self.remaining + beyond)


def _with_a_limit(innermost: Any) -> Iterator[Any]:
    while innermost is not None:
        if innermost.limit is not None:
            yield innermost
        innermost = innermost.parent
