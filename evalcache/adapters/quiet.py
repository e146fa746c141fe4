"""A backend would draw its bars and repeat its warnings for every chunk."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalcache.adapters.client.plan import Plan
from evalcache.adapters.hooks import replaced
from evalcache.terminal import progress

Advance = Callable[[int], None]


@contextlib.contextmanager
def one_bar(
    plans: Sequence[Plan], chunks: int, cls: type, package: str, *other_modules: str
) -> Iterator[Advance]:
    """Our bar takes the place of the backend's, unless one call does all the work."""
    total = sum(len(plan.entries) for plan in plans)
    with contextlib.ExitStack() as stack:
        if chunks > 1:
            stack.enter_context(_quiet(cls, package, *other_modules))
        if chunks > 1 and plans[0].ranks.is_leader:
            yield stack.enter_context(progress(total - sum(len(p.pending) for p in plans), total))
        else:
            yield lambda count: None


@contextlib.contextmanager
def _quiet(cls: type, package: str, *other_modules: str) -> Iterator[None]:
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
    class Hidden(bar):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return Hidden
