"""New random numbers for a resumed run.

A seeded script starts its streams again when it resumes, so its new draws would be copies of the
stored ones.
"""

import contextlib
import random
import sys
from collections.abc import Iterator


def reseed(key: bytes) -> None:
    """Move the global streams to a place that depends on `key` and on where they stand."""
    salt = int.from_bytes(key[:7], "big")
    random.seed(random.getrandbits(62) ^ salt)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed((int(numpy.random.randint(2**31 - 1)) ^ salt) % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(torch.randint(2**62, ())) ^ salt)


@contextlib.contextmanager
def fresh_stream(key: bytes) -> Iterator[None]:
    """Sample from streams of this block's own."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(devices))
        reseed(key)
        yield
