"""Stores the messages of a conversation once, though each of its turns repeats them all.

A row's request may begin its list of messages with a marker in place of those that another row of
its partition holds. The marker is a digest of those messages, so any row that has them will do.
Keys and answers do not depend on this: if that row is lost, only the earlier messages are.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from evalcache.canonical import Described, decode, encode_key, hasher
from evalcache.store.rows import Row

_MARKER = "earlier messages"
_MARKER_BYTES = _MARKER.encode()
_FIELDS = ("messages", "input", "contents")
# A smaller request is stored whole, since its repeats cost little once they are compressed.
_SMALLEST_SHORTENED = 16 << 10
_MOST_REMEMBERED = 200_000


class _Link(NamedTuple):
    """One message of a request."""

    # The digests of the conversation before this message, and up to it.
    before: bytes
    after: bytes
    message: Any


class Shortener:
    """Shortens the rows that go into one partition, and remembers which messages that has."""

    def __init__(self, stored: Iterable[bytes] = ()) -> None:
        self._stored = set(stored)

    def copy(self) -> "Shortener":
        """Return a copy for a write that may fail. A very long run starts afresh now and then."""
        return Shortener(self._stored if len(self._stored) < _MOST_REMEMBERED else ())

    def shortened(self, row: Row) -> Row:
        """Return the row with a marker in place of the messages that are stored already."""
        if len(row.request) < _SMALLEST_SHORTENED:
            return row
        request = decode(row.request)
        field, links = _links(request)
        shared = next(
            (n for n in range(len(links), 0, -1) if links[n - 1].after in self._stored), 0
        )
        self._stored.update(link.after for link in links[shared:])
        if not shared:
            return row
        marker = Described(_MARKER, links[shared - 1].after)
        request["params"][field] = [marker, *(link.message for link in links[shared:])]
        return row._replace(request=encode_key(request, "request"))


class Restorer:
    """Puts the earlier messages back into the rows of one partition."""

    def __init__(self, all_rows: Callable[[], Iterable[Row]]) -> None:
        self._all_rows = all_rows

    def restored(self, row: Row) -> Row:
        """Return the row with all the messages that can still be found."""
        if not is_shortened(row.request):
            return row
        request = decode(row.request)
        field = _field_of(request)
        marker, *own = request["params"][field]
        earlier, digest = [], marker.value
        while link := self._links.get(digest):
            earlier.append(link.message)
            digest = link.before
        lost = [Described(_MARKER, digest)] if digest else []
        request["params"][field] = [*lost, *reversed(earlier), *own]
        return row._replace(request=encode_key(request, "request"))

    def load(self) -> None:
        """Read the partition now, as some of its rows are about to go."""
        _ = self._links

    @functools.cached_property
    def _links(self) -> dict[bytes, _Link]:
        """Each message that a marker stands for, by the digest of the conversation up to it."""
        shortened = (decode(row.request) for row in self._all_rows() if is_shortened(row.request))
        wanted = {request["params"][_field_of(request)][0].value for request in shortened}
        found: dict[bytes, _Link] = {}
        for row in self._all_rows():
            links = _links(decode(row.request))[1] if row.request else []
            while links and links[-1].after not in wanted:
                links.pop()
            found |= {link.after: link for link in links}
        return found


def is_shortened(request: bytes) -> bool:
    """Return whether an encoded request has a marker in place of its earlier messages."""
    if _MARKER_BYTES not in request:
        return False
    fields = decode(request)
    return bool(field := _field_of(fields)) and _is_marker(fields["params"][field][0])


def shortened_like(asked: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return a decoded request with the marker of a stored one, if it has the same messages."""
    field = _field_of(stored)
    if not (field and _is_marker(marker := stored["params"][field][0])):
        return asked
    links = _links(asked)[1]
    for count, link in enumerate(links, 1):
        if link.after == marker.value:
            messages = [marker, *(each.message for each in links[count:])]
            return asked | {"params": asked["params"] | {field: messages}}
    return asked


def _field_of(request: dict[str, Any]) -> str:
    """Return the name of the parameter that holds the conversation, or "" if none does."""
    params = request["params"]
    return next((name for name in _FIELDS if _is_conversation(params.get(name))), "")


def _is_conversation(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) in (dict, Described)


def _is_marker(message: Any) -> bool:
    return type(message) is Described and message.kind == _MARKER and type(message.value) is bytes


def _links(request: dict[str, Any]) -> tuple[str, list[_Link]]:
    """Return the conversation's field, and the messages that the request itself holds there."""
    field = _field_of(request)
    return field, list(_chained(request["params"][field])) if field else []


def _chained(messages: list[Any]) -> Iterator[_Link]:
    before = b""
    if _is_marker(messages[0]):
        before, messages = messages[0].value, messages[1:]
    for message in messages:
        after = hasher("history").update(before).update(encode_key(message, "message")).digest(16)
        yield _Link(before, after, message)
        before = after
