"""Keeps the garbage collector from walking over thousands of responses that it cannot free."""

import contextlib
import gc
from collections.abc import Iterator

_MANY_OBJECTS = 10_000


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For code that makes many objects and no cycles. Collecting them would add a third."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This files them under the oldest generation unvisited. It would also undo a freeze
        # that the program wanted.
        if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        gc.enable()
