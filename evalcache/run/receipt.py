"""The responses that a run used, and the digest that stands for them."""

import base64
from collections.abc import Iterable
from typing import Any

from evalcache.canonical import hasher
from evalcache.run.state import Run
from evalcache.store.layout import partition_folder
from evalcache.store.rows import checksum
from evalcache.store.runs import USE_SIZE, Used


def uses(answers: Iterable[tuple[bytes, bytes]]) -> bytes:
    """Keys with their payloads, for the journal."""
    return b"".join([key + checksum(key, payload) for key, payload in answers])


def used_in(events: Iterable[dict[str, Any]]) -> Used:
    used: Used = {}
    for event in events:
        if block := base64.b64decode(event.get("used", "")):
            folder = event.get("folder") or partition_folder(event["model"]["id"], event["task"])
            starts = range(0, len(block), USE_SIZE)
            used.setdefault(folder, set()).update([block[at : at + USE_SIZE] for at in starts])
    return used


def receipt_of(used: Used) -> str | None:
    """It does not depend on their order, nor on whether they were hits."""
    every = sorted(use for uses in used.values() for use in uses)
    return hasher("receipt").update(b"".join(every)).hexdigest() if every else None


def stamp(run: Run) -> dict[str, Any]:
    """For a harness's results: the receipt so far, by which the run can also be found."""
    is_partial = run.off or any(run.events("uncached_model"))
    receipt = None if is_partial else receipt_of(used_in(run.events("used")))
    run.note({"stamped": receipt})
    return {"receipt": receipt}
