"""Gives a resumed run new random numbers.

A seeded script starts its random streams from the beginning when it resumes. Left alone, its new
samples would be copies of the stored ones.
"""

import contextlib
import random
import sys
from collections.abc import Iterator


def reseed(key: bytes) -> None:
    """Reseed `random`, NumPy and torch from `key` and from each stream's present state."""
    salt = int.from_bytes(key[:7], "big")
    random.seed(random.getrandbits(62) ^ salt)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed((int(numpy.random.randint(2**31 - 1)) ^ salt) % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int(torch.randint(2**62, ())) ^ salt)


@contextlib.contextmanager
def fresh_stream(key: bytes) -> Iterator[None]:
    """Reseed the global random streams from `key` within this block, and then restore them."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        if torch := sys.modules.get("torch"):
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            stack.enter_context(torch.random.fork_rng(devices))
        reseed(key)
        yield
