"""Notes a server's list of models for a replay, since scripts pick their model from it."""

import contextlib
import json
import secrets

from evalcache.hooks import credentials
from evalcache.hooks.messages import BeginCall, EndCall, Pass, Reply, Send
from evalcache.identity.secrets import cleaned_setting
from evalcache.owner.fingerprints import last_seen, note_name, remember
from evalcache.owner.http import formats
from evalcache.owner.state import RunState

_LARGEST_LIST = 4 << 20

# By ticket, the run that is waiting for a list, and the name of the note that it goes into.
_under_way: dict[int, tuple[RunState, str]] = {}


def begin(state: RunState, call: BeginCall) -> Reply | Send | Pass:
    """Answer a replay's request for the list, or have the client send it."""
    name = note_name("models", cleaned_setting(call.url))
    if state.run.replay and (listed := last_seen(state, name, str)):
        headers = {"content-type": "application/json", "x-evalcache": "hit"}
        return Reply(200, headers, [listed.encode()])
    if not state.run.writes:
        return Pass()
    _under_way[ticket := secrets.randbits(63)] = state, name
    return Send(ticket)


def end(given: EndCall) -> None:
    """Note the list that a server has given."""
    waiting, text = _under_way.pop(given.ticket, None), formats.reply_content(given.body or b"", "")
    with contextlib.suppress(ValueError, RecursionError):
        is_whole = given.status == 200 and isinstance(text, str) and len(text) <= _LARGEST_LIST
        if waiting and is_whole and json.loads(text):
            remember(*waiting, credentials.mask(str(text)))
