"""What a plan and a single request both do with the owner's replies and the model's responses."""

from typing import Any

from msgspec import structs

from evalcache.errors import EncodingError
from evalcache.hooks.run import Run
from evalcache.keys import Entry, ModelIdentity, payload_of, redrawn


def with_draw(model: ModelIdentity, entry: Entry, draw: int) -> Entry:
    """Return the entry under a draw that the run's counter has given it."""
    counted = structs.replace(entry, is_counted=True)
    return counted if draw == entry.draw else redrawn(model.id, counted, draw)


def encoded(run: Run, model: ModelIdentity, response: Any) -> tuple[bytes | None, Any]:
    """Return a response's payload, if it can have one, and the response as it is read back."""
    try:
        return payload_of(response)
    except EncodingError as error:
        if not (run.off or model.why_uncached):  # The work is paid for, so the run goes on with it.
            run.warn(f"Some responses were not stored: {error}")
        return None, response
