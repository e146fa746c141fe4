"""Whether an HTTP call is made by a cached model, to compute a miss.

Such a call must reach the server. From the cache, a new sample would be a copy of an old one.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from evalcache._boot import evalcache_watch

_inside: ContextVar[bool] = ContextVar("evalcache_computing", default=False)
_blocks: list[None] = []
_thread = threading.local()


@contextlib.contextmanager
def computing(*, threads: bool = True, processes: bool = True) -> Iterator[None]:
    """Mark the block in which a model works, and the threads and processes that may help it."""
    token = _inside.set(True)
    _thread.asks_models = True
    _blocks.extend([None] * threads)
    if processes:
        os.environ[evalcache_watch.COMPUTING] = "1"
    try:
        yield
    finally:
        _inside.reset(token)
        if threads:
            _blocks.pop()
        if not _blocks:
            with contextlib.suppress(KeyError):
                del os.environ[evalcache_watch.COMPUTING]


def is_computing() -> bool:
    """A model may hand its calls to any thread but the main one and those that ask models."""
    if _inside.get() or evalcache_watch.started_by_a_model:
        return True
    may_help = bool(_blocks) and not hasattr(_thread, "asks_models")
    return may_help and threading.current_thread() is not threading.main_thread()
