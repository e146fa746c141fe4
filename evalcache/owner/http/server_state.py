"""Gets a conversation through whose earlier turns are hits that the server has forgotten.

A turn may name the reply before it by its id, and a server keeps those only for a while. If it
rejects an id that came from a hit, the conversation can only go on from a new first turn. So the
store notes a new *generation* for first turns like that one, and later runs key them by it.

All first turns with the same model and options are affected. They are as old as this one, and a
script that stops at its first error would else need one more run for each conversation.
"""

import re
from typing import TYPE_CHECKING

from evalcache.canonical import digest
from evalcache.keys import ModelIdentity, Request
from evalcache.owner import fingerprints
from evalcache.owner.http import replies, routes
from evalcache.owner.http.formats import Content
from evalcache.store import notes

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

_STATUSES = (400, 404, 410)
_SPEAKS_OF_EARLIER_TURN = re.compile(r"previous.(response|message)|thread", re.IGNORECASE)
_PER_CONVERSATION = ("input", "messages", "instructions", "system")


def earlier_reply(body: routes.Body) -> str | None:
    """Return the id of the reply that this request goes on from, if it names one."""
    thread = body.get("thread")
    in_thread = thread.get("previous_message_id") if isinstance(thread, dict) else None
    named = body.get("previous_response_id") or in_thread
    return named if isinstance(named, str) else None


class Conversations:
    """The conversations that a server keeps for one model, as one run sees them."""

    def __init__(self, state: "RunState", model: ModelIdentity) -> None:
        self._state, self._note = state, fingerprints.note_name("conversations", model.id)
        # By the kind of a first turn, how often the server has forgotten such turns.
        self._generations: dict[str, int] | None = None
        # For the id of each hit, the kind of its conversation's first turn.
        self._kinds: dict[str, str] = {}

    def kind_of(self, route: routes.Route, body: routes.Body, request: Request) -> str | None:
        """Name the first turn of this request's conversation, if the server keeps that."""
        if earlier := earlier_reply(body):
            return self._kinds.get(earlier)
        is_kept = body.get("store") is not False if route is routes.RESPONSES else "thread" in body
        if not is_kept:
            return None
        options = {k: v for k, v in sorted(request.params.items()) if k not in _PER_CONVERSATION}
        return digest("first turn", options)[:16]

    def generation(self, kind: str) -> int:
        """Return how often such first turns had been forgotten when this run began."""
        if self._generations is None:
            self._generations = self._noted()
            if self._generations:
                fingerprints.remember(self._state, self._note, self._generations, in_store=False)
        return self._generations.get(kind, 0)

    def note_hit(self, kind: str, reply: Content) -> None:
        if name := replies.response_id(reply):
            self._kinds[name] = kind

    def note_error(self, kind: str, body: routes.Body, status: int, reply: Content) -> None:
        """Begin a new generation if this error says that the server lacks the earlier reply."""
        earlier, text = earlier_reply(body), str(reply)
        if not (earlier and status in _STATUSES and self._state.run.writes):
            return
        if status == 400 and earlier not in text and not _SPEAKS_OF_EARLIER_TURN.search(text):
            return
        generations = self._noted() | {kind: self.generation(kind) + 1}
        notes.write_server_note(self._state.stores()[0], self._note, generations)
        self._state.warn(
            "The server has forgotten a stored reply that a later turn goes on from. Run the "
            "command again: it will begin such conversations anew."
        )

    def _noted(self) -> dict[str, int]:
        """Read the note. A pack without one is of generation 0, whatever the store says."""
        packs = self._state.run.replayed_packs
        stores = [files for files in self._state.stores() if not packs or files.location in packs]
        found = (notes.read_server_note(files, self._note, dict[str, int]) for files in stores)
        return next(filter(None, found), {})
