"""Gets a conversation through whose earlier turns are hits that the server has forgotten.

A turn may name the reply before it by its id, and a server keeps those only for a while. If it
rejects an id that came from a hit, the conversation can only go on from a new first turn. So the
store counts a *restart* for the model, and later runs key all its first turns by that count.

The other stored conversations are as old as this one. If only this one were begun anew, a script
that stops at its first error would need one more run for each of them.
"""

import functools
import re
from typing import TYPE_CHECKING

from evalcache.keys import ModelIdentity
from evalcache.owner import fingerprints
from evalcache.owner.http import replies, routes
from evalcache.owner.http.formats import Content
from evalcache.store import notes

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

_STATUSES = (400, 404, 410)
_SPEAKS_OF_EARLIER_TURN = re.compile(r"previous.(response|message)|thread", re.IGNORECASE)


class Conversations:
    """The conversations that a server keeps for one model, as one run sees them."""

    def __init__(self, state: "RunState", model: ModelIdentity) -> None:
        self._state, self._note = state, fingerprints.note_name("conversations", model.id)
        self._ids_of_hits: set[str] = set()

    def restarts_for(self, route: routes.Route, body: routes.Body) -> int:
        """Return the count of restarts to key a first turn by, or 0 for any other request."""
        return self._restarts if _is_kept(route, body) and not _earlier_reply(body) else 0

    def note_hit(self, route: routes.Route, body: routes.Body, reply: Content) -> None:
        if _is_kept(route, body) and (name := replies.response_id(reply)):
            self._ids_of_hits.add(name)

    def note_error(self, body: routes.Body, status: int, reply: Content) -> None:
        """Count a restart if this error says that the server has forgotten a hit."""
        earlier, text = _earlier_reply(body), str(reply)
        if not (earlier in self._ids_of_hits and status in _STATUSES and self._state.run.writes):
            return
        if status == 400 and earlier not in text and not _SPEAKS_OF_EARLIER_TURN.search(text):
            return
        notes.write_server_note(self._state.stores()[0], self._note, self._restarts + 1)
        self._state.warn(
            "The server has forgotten a stored reply that a later turn goes on from. Run the "
            "command again: it will begin this model's conversations anew."
        )

    @functools.cached_property
    def _restarts(self) -> int:
        """The count when the run began. A pack without a note has 0, whatever the store says."""
        packs = self._state.run.replayed_packs
        stores = [files for files in self._state.stores() if not packs or files.location in packs]
        noted = (notes.read_server_note(files, self._note, int) or 0 for files in stores)
        if restarts := max(noted, default=0):
            fingerprints.remember(self._state, self._note, restarts, in_store=False)
        return restarts


def _is_kept(route: routes.Route, body: routes.Body) -> bool:
    """Return whether the server keeps the reply to this request."""
    return body.get("store") is not False if route is routes.RESPONSES else "thread" in body


def _earlier_reply(body: routes.Body) -> str:
    """Return the id of the reply that this request goes on from, or "" if it names none."""
    thread = body.get("thread")
    in_thread = thread.get("previous_message_id") if isinstance(thread, dict) else None
    return str(body.get("previous_response_id") or in_thread or "")
