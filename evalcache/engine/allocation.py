"""Keeps the garbage collector from walking over thousands of responses that it cannot free."""

import contextlib
import gc
import os
import threading

_pausing = threading.Lock()


class gc_paused(contextlib.ContextDecorator):
    """For code that makes many objects and no cycles."""

    def __enter__(self) -> None:
        self._is_first = gc.isenabled() and _pausing.acquire(blocking=False)
        if self._is_first:
            gc.disable()

    def __exit__(self, *error: object) -> None:
        if self._is_first:
            _resume()


def _resume() -> None:
    if _pausing.locked():
        gc.enable()
        _pausing.release()


if hasattr(os, "register_at_fork"):  # The thread that paused it does not live on in a fork.
    os.register_at_fork(after_in_child=_resume)
