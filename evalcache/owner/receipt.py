"""The digest that stands for all the responses that a run used."""

from evalcache.canonical import hasher
from evalcache.store.runs import Used


def receipt_of(used: Used) -> str | None:
    """Return it, or None if there were none. Their order does not count, nor which were hits."""
    every = sorted(use for uses in used.values() for use in uses)
    return hasher("receipt").update(b"".join(every)).hexdigest() if every else None
