"""What a plan and a single request both do with the owner's replies and the model's responses."""

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from evalcache.errors import EncodingError
from evalcache.hooks import messages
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
        if not (run.off or model.doubt):  # The work is paid for, so the run goes on with it.
            run.warn(f"Some responses were not stored: {error}")
        return None, response


def count_tokens(run: Run, model: ModelIdentity, task: Any, hits: Iterable[Any]) -> None:
    if tokens := tokens_in(hits):
        run.ask(messages.Count(model, task, saved=tokens))


def tokens_in(responses: Iterable[Any]) -> dict[str, int]:
    """APIs give counts under `usage`, and lighteval's local backends the tokens themselves."""
    read = written = 0
    for response in responses:
        if type(response) is dict and type(usage := response.get("usage") or response) is dict:
            read += _count(usage.get("input_tokens") or usage.get("prompt_tokens"))
            written += _count(usage.get("output_tokens") or usage.get("completion_tokens"))
    return {"input_tokens": read, "output_tokens": written} if read or written else {}


def _count(tokens: Any) -> int:
    if type(tokens) is not list:
        return tokens if type(tokens) is int else 0
    return sum(map(_count, tokens)) if tokens and type(tokens[0]) is list else len(tokens)
