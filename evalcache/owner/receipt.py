"""The digest that stands for all the responses that a run used."""

from collections.abc import Iterable

from evalcache.canonical import hasher
from evalcache.store.failures import FailedCall, in_receipt
from evalcache.store.runs import Used


def receipt_of(used: Used, failures: Iterable[FailedCall]) -> str | None:
    """Return it, or None if there were none. Their order does not count, nor which were hits."""
    every = [use for uses in used.values() for use in uses]
    if not every:
        return None
    return hasher("receipt").update(b"".join(sorted([*every, *in_receipt(failures)]))).hexdigest()
