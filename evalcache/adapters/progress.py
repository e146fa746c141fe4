"""Draws one progress bar for a run's misses, in place of the backend's own.

evalcache calls a backend once for each chunk of requests. Left alone, the backend would draw new
bars and repeat its warnings each time.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.adapters.client.plan import Plan
from evalcache.adapters.hooks import replaced
from evalcache.terminal import progress

# Moves the bar on by a number of requests.
Advance = Callable[[int], None]


@contextlib.contextmanager
def one_bar(
    plans: Sequence[Plan], calls: int, cls: type, package: str, *other_modules: str
) -> Iterator[Advance]:
    """Show one bar for the requests of all `plans`, and yield the function that advances it.

    This quietens `other_modules`, and the modules of the harness `package` that define the backend
    `cls`. If the work takes no more than one of the backend's `calls`, its own output is left on.
    """
    total = sum(len(plan.entries) for plan in plans)
    pending = sum(len(plan.pending) for plan in plans)
    with contextlib.ExitStack() as stack:
        if calls > 1:
            stack.enter_context(_quiet(cls, package, *other_modules))
        if calls > 1 and plans[0].ranks.is_leader:
            yield stack.enter_context(progress(total - pending, total))
        else:
            yield lambda count: None


@contextlib.contextmanager
def _quiet(cls: type, package: str, *other_modules: str) -> Iterator[None]:
    """Hide the tqdm bars of a backend's modules, and let them log each warning only once."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        fresh = record.levelno > logging.WARNING or message not in said
        said.add(message)
        return fresh

    with contextlib.ExitStack() as stack:
        for name in {*other_modules, *(base.__module__ for base in cls.__mro__)}:
            module = sys.modules.get(name)
            if module and name.startswith(f"{package}."):
                logging.getLogger(name).addFilter(is_new)
                stack.callback(logging.getLogger(name).removeFilter, is_new)
                for bar in vars(module).keys() & {"tqdm", "tqdm_asyncio"}:
                    stack.enter_context(replaced(module, bar, _hidden(getattr(module, bar))))
        yield


def _hidden(bar: Any) -> Any:
    """Return a subclass of a tqdm class that draws nothing."""

    class Hidden(bar):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return Hidden
