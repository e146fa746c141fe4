"""The form in which a reply or a failure is stored, and the reply that is made of it again."""

import json
import re
from collections.abc import Iterator

from evalcache.canonical import digest, map_text
from evalcache.hooks import credentials
from evalcache.hooks.messages import EndCall, Reply
from evalcache.hooks.raised import Raised
from evalcache.identity.readable import hidden_texts
from evalcache.owner.http import formats
from evalcache.owner.http.formats import Content
from evalcache.owner.http.routes import Body

# A shorter option may occur in a reply by chance.
_SHORTEST_ECHO = 12
_LONG_WORD = re.compile(rf"[A-Za-z0-9]{{{_SHORTEST_ECHO},}}")
_ECHO = "evalcache-option-"


def of_answer(answer: Body, given: EndCall, reply: Content, request: Body) -> Body:
    """Return what to store of a whole answer. `answer` is what `replies` has read from it."""
    stored = answer | {"headers": given.headers, "body": _without_echoes(reply, request, answer)}
    return stored if given.status == 200 else stored | {"status": given.status}


def of_failure(given: EndCall, reply: Content, request: Body, seconds: float) -> Body | None:
    """Return what a replay needs to fail alike, or None if that is not known."""
    if given.body is None or not (given.status or given.error):
        return None
    failure: Body = {
        "status": given.status,
        "headers": given.headers,
        "body": reply,
        "error": given.error and list(given.error),
        "seconds": seconds if given.error and given.error.is_cancellation else 0,
    }
    return dict(map_text(failure, lambda text: _without_echoes(text, request, {})))


def as_reply(stored: Body, request: Body, added_headers: dict[str, str]) -> Reply:
    """Return a stored answer or failure as the client must get it."""
    stored = map_text(stored, lambda text: _with_echoes(text, request))
    pieces = formats.pieces(stored["body"], stored["headers"].get("content-type", ""))
    error = Raised(*stored["error"]) if stored.get("error") else None
    headers = stored["headers"] | added_headers
    return Reply(stored.get("status", 200), headers, pieces, error, stored.get("seconds", 0))


def spreads_a_credential(answer: Body, reply: Content) -> bool:
    """Return whether a stream holds a credential in parts, which no placeholder can stand for."""
    said = json.dumps([answer["text"], answer["data"]], ensure_ascii=False)
    if not credentials.occur_in(said.encode(errors="replace")):
        return False
    placeholders = set(credentials.PLACEHOLDER.findall(credentials.mask(said)))
    return not placeholders.issubset(credentials.PLACEHOLDER.findall(credentials.mask(str(reply))))


def _without_echoes(reply: Content, request: Body, answer: Body) -> Content:
    """Hide the options that a reply repeats, such as the URL of an MCP server.

    The request is there again at a hit, so they can be put back. What the model says stays.
    """
    if isinstance(reply, str):
        for option in _options_of(request):
            if option in reply and option not in json.dumps(answer):
                reply = reply.replace(option, _stand_in(option))
    return reply


def _with_echoes(text: str, request: Body) -> str:
    if _ECHO in text:
        for option in _options_of(request):
            text = text.replace(_stand_in(option), option)
    return text


def _options_of(request: Body) -> Iterator[str]:
    """Yield the options that a store may not show, as JSON spells them. The longest come first."""
    texts = {text for text in hidden_texts(request) if len(text) >= _SHORTEST_ECHO}
    # An error may quote an option in any spelling, but a token inside it stays as it is.
    words = {word for text in texts for word in _LONG_WORD.findall(text)}
    texts |= {word for word in words if not word.islower() or not word.isalpha()}
    for text in sorted(texts, key=lambda text: (-len(text), text)):
        escaped = json.dumps(text)[1:-1]
        plain = json.dumps(text, ensure_ascii=False)[1:-1]
        yield from dict.fromkeys([escaped, plain, escaped.replace("/", "\\/")])


def _stand_in(option: str) -> str:
    return _ECHO + digest("option", option)[:16]
