"""Keeps the garbage collector from walking over thousands of responses that it cannot free."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_pausing = threading.Lock()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For code that makes many objects and no cycles."""
    if not (gc.isenabled() and _pausing.acquire(blocking=False)):
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pausing.locked():
        gc.enable()
        _pausing.release()


if hasattr(os, "register_at_fork"):  # The thread that paused it does not live on in a fork.
    os.register_at_fork(after_in_child=_resume)
