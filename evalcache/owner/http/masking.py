"""Keeps a request's secrets out of its stored reply, in ways that a hit can undo."""

import bisect
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator

from evalcache.canonical import digest
from evalcache.hooks import credentials
from evalcache.identity.readable import hidden_texts
from evalcache.owner.http.formats import Content
from evalcache.owner.http.routes import Body

# A shorter option may occur in a reply by chance.
_SHORTEST_ECHO = 12
_LONG_WORD = re.compile(rf"[A-Za-z0-9]{{{_SHORTEST_ECHO},}}")
_STAND_IN = "evalcache-option-"
_JSON_FIELD = re.compile(r'"(\w+)" ?: ?("[^"\\]*(?:\\.[^"\\]*)*")')


def without_echoes(text: str, request: Body, spared: str = "") -> str:
    """Hide the options that a text repeats, such as the URL of an MCP server.

    Those that occur in `spared` stay, so that what the model says is never changed.
    """
    for stand_in, option in _options_of(request):
        if option in text and option not in spared:
            text = text.replace(option, stand_in)
    return text


def with_echoes(text: str, request: Body) -> str:
    """Put back what this request has in the place of each hidden option."""
    if _STAND_IN in text:
        for stand_in, option in _options_of(request):
            text = text.replace(stand_in, option)
    return text


def with_credentials_in_one_piece(reply: Content) -> Content:
    """Move each credential that a stream gives in pieces into the event of its first piece.

    Only there can a placeholder stand for it. The pieces still add up to the same text.
    """
    if not isinstance(reply, str):
        return reply
    by_field = defaultdict(list)
    for found in _JSON_FIELD.finditer(reply):
        by_field[found[1]].append(found)
    edits = []
    for fields in by_field.values():
        try:
            pieces = [json.loads(found[2]) for found in fields]
        except ValueError:
            continue
        for found, old, new in zip(fields, pieces, _recut(pieces), strict=True):
            if new != old:
                edits.append((*found.span(2), json.dumps(new)))
    for start, end, text in sorted(edits, reverse=True):
        reply = reply[:start] + text + reply[end:]
    return reply


def cannot_be_masked(said: str, reply: Content) -> bool:
    """Return whether a credential in what the model `said` would stay readable in the reply."""
    if not credentials.occur_in(said.encode(errors="replace")):
        return False
    masked = credentials.mask(reply) if isinstance(reply, str) else ""
    needed, present = (
        credentials.PLACEHOLDER.findall(each) for each in (credentials.mask(said), masked)
    )
    return not set(needed) <= set(present)


def _recut(pieces: list[str]) -> list[str]:
    """Return as many pieces of the same text, with no cut inside a credential."""
    text = "".join(pieces)
    cuts = list(itertools.accumulate(map(len, pieces)))
    for start, end in credentials.spans_in(text):
        for at in range(bisect.bisect_right(cuts, start), bisect.bisect_left(cuts, end)):
            cuts[at] = end
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts])]


def _options_of(request: Body) -> list[tuple[str, str]]:
    """Return a stand-in for each text that a store may not show. The longest texts come first."""
    found = [
        (_STAND_IN + digest("option", [list(path), number])[:16], form)
        for path, text in hidden_texts(request)
        if len(text) >= _SHORTEST_ECHO
        for number, form in enumerate(_forms_of(text))
    ]
    return sorted(found, key=lambda pair: -len(pair[1]))


def _forms_of(text: str) -> Iterator[str]:
    """Yield a text as JSON may spell it, and the tokens in it, which any spelling keeps."""
    escaped = json.dumps(text)[1:-1]
    yield from (escaped, json.dumps(text, ensure_ascii=False)[1:-1], escaped.replace("/", "\\/"))
    yield from (
        word for word in _LONG_WORD.findall(text) if not word.isalpha() or not word.islower()
    )
