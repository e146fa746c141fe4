"""The form in which a reply or a failure is stored, and the reply that is made of it again.

Each function takes the `request` as all that the server may repeat: body, query and headers.
"""

import json

from evalcache.canonical import map_text
from evalcache.hooks import credentials
from evalcache.hooks.messages import EndCall, Reply
from evalcache.hooks.raised import Raised
from evalcache.owner.http import formats, masking
from evalcache.owner.http.formats import Content
from evalcache.owner.http.routes import Body


def of_answer(answer: Body, given: EndCall, reply: Content, request: Body) -> Body | None:
    """Return what to store of a whole answer, or None if a credential in it cannot be masked.

    `answer` is what `replies` has read from it.
    """
    said = json.dumps([answer["text"], answer["data"]], ensure_ascii=False)
    if credentials.occur_in(said.encode(errors="replace")):
        reply = masking.with_credentials_in_one_piece(reply)
    if masking.cannot_be_masked(said, reply):
        return None
    if isinstance(reply, str):
        reply = masking.without_echoes(reply, request, spared=said)
    stored = answer | {"headers": given.headers, "body": reply}
    return stored if given.status == 200 else stored | {"status": given.status}


def of_failure(given: EndCall, reply: Content, request: Body, seconds: float) -> Body | None:
    """Return what a replay needs to fail alike, or None if that is not known or may be secret."""
    # A redirect to a signed URL holds a credential that is not the request's.
    new_query = given.headers.get("location", "").partition("?")[2]
    if given.body is None or new_query not in ("", request["url query"]):
        return None
    if not (given.status or given.error):
        return None
    failure: Body = {
        "status": given.status,
        "headers": given.headers,
        "body": masking.with_credentials_in_one_piece(reply),
        "error": given.error and list(given.error),
        "seconds": seconds if given.error and given.error.is_cancellation else 0,
    }
    return dict(map_text(failure, lambda text: masking.without_echoes(text, request)))


def as_reply(stored: Body, request: Body, added_headers: dict[str, str]) -> Reply:
    """Return a stored answer or failure as the client must get it."""
    stored = map_text(stored, lambda text: masking.with_echoes(text, request))
    pieces = formats.pieces(stored["body"], stored["headers"].get("content-type", ""))
    error = Raised(*stored["error"]) if stored.get("error") else None
    headers = stored["headers"] | added_headers
    return Reply(stored.get("status", 200), headers, pieces, error, stored.get("seconds", 0))
