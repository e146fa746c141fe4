"""Keeps track, during a run, of which model answers at one name and URL."""

import math
import threading
import time
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from evalcache.canonical import digest
from evalcache.errors import ReplayMissError
from evalcache.identity.disclosures import ollama_context_length
from evalcache.identity.hosted import is_dated, is_moving, is_same_name
from evalcache.identity.served import ServerFingerprint
from evalcache.identity.servers import Server, ServerQueryFailed
from evalcache.identity.values import changes
from evalcache.owner import fingerprints
from evalcache.owner.aliases import Resolver, SmallCall

if TYPE_CHECKING:
    from evalcache.identity.observation import Observation
    from evalcache.owner.state import RunState

_BY_NAME = "by its name and URL"


class ServerWatch:
    """Gathers the evidence for one model name at one address.

    A *look* asks the server what it serves, and finds its process. The evidence is then a
    snapshot that replies name, or else what the look and a probe have found.
    """

    def __init__(self, state: "RunState", server: Server) -> None:
        self._state, self._name, self._is_hosted = state, server.model, server.is_hosted
        place = [server.root, server.model, *server.adapters, *filter(None, [server.virtual_host])]
        chat_note = fingerprints.note_name("server", place)
        self._note = chat_note if server.applies_template else fingerprints.note_name("text", place)
        self._resolver = Resolver(state, server.model)
        self._posts = state.shared.posts[server.origin]
        self._models_met = state.shared.models_met[self._note]
        # The processes that have asked for this model.
        self._askers: set[int] = set()
        self._lock, self._noting = threading.RLock(), threading.Lock()
        # What an earlier run noted, what this one has noted, and what it found last.
        self._last_run = fingerprints.last_seen(state, self._note, ServerFingerprint)
        if state.run.replay and not self._last_run:  # Release 0.1 left one note for all routes.
            self._last_run = fingerprints.last_seen(state, chat_note, ServerFingerprint)
        self._noted: ServerFingerprint | None = None
        self._latest: ServerFingerprint | None = None
        self._is_named_by_user = False
        # What the latest answer was stored under, and the count of the run's POSTs at that time.
        self._last_answer: tuple[Server, ServerFingerprint, int] | None = None

        # The last look that succeeded, and the failure of a later one.
        self._seen: Observation | None = None
        self._failure: ServerQueryFailed | None = None
        self._probed: dict[str, Any] | None = None
        self._looked_at, self._posts_at_look, self._posts_at_latest = -math.inf, 0, 0

    def fingerprint(
        self,
        server: Server,
        small_call: SmallCall | None,
        *,
        process: int,
        max_age: float,
        is_named_by_user: bool,
        must_resolve: bool,
    ) -> ServerFingerprint:
        """Look at the server unless the last look is younger than `max_age` seconds.

        With `must_resolve`, a name that no reply has explained yet is taken for an alias.
        """
        with self._lock:
            self._posts_at_latest = len(self._posts)
            if self._state.run.replay:
                self._latest = self._latest or self._as_last_seen()
                return self._latest
            self._is_named_by_user |= is_named_by_user
            if process not in self._askers:
                # Between two commands of a script, a program that we do not see may load weights.
                self._askers.add(process)
                self._probed, max_age = None, 0
            if not self._is_fresh(max_age):
                self._look(server)
            needs_resolving = self._snapshot() is None and (must_resolve or self._valid_last_run())
            if needs_resolving and small_call and not self._state.run.dry_run:
                self._resolver.resolve(small_call)
            self._latest = self._combine(server, self._snapshot())
            # A server that is merely down must not hide what a replay needs.
            if self._latest.has_evidence and self._latest.snapshot is not None:
                self._leave_note(self._latest)
            return self._latest

    def is_current(self, found: ServerFingerprint, process: int, max_age: float) -> bool:
        """Return whether `fingerprint` would give this again, without waiting for the server."""
        is_latest = found is self._latest and len(self._posts) == self._posts_at_latest
        is_known = found.snapshot is not None and (
            process in self._askers or self._state.run.replay
        )
        return is_latest and is_known and self._is_fresh(max_age)

    def accepts(self, snapshot: str) -> bool:
        """Return whether a reply that names this model is from the one that the run is asking."""
        if self._is_of_known_kind:
            return True
        is_accepted = self._resolver.accepts(snapshot, self._valid_last_run())
        if self._noted and not is_accepted:
            self._leave_note(self._noted)
        return is_accepted

    def after_reply(self, server: Server, snapshot: str | None = None) -> ServerFingerprint:
        """Return what is known now that a reply has come, without another look.

        `snapshot` is the model that the reply named, if the run did not accept it as its own.
        """
        with self._lock:
            return self._combine(server, snapshot or self._snapshot())

    def note_answer(self, server: Server, found: ServerFingerprint) -> None:
        self._last_answer = server, found, self._posts_at_look
        self._leave_note(found)

    def probe_again(self) -> None:
        """Check, as the asking ends, that no other program has pushed weights into the server."""
        if not (self._last_answer and self._state.run.writes):
            return
        (server, found, posts), self._last_answer = self._last_answer, None
        if "probe" not in found.facts or posts != len(self._posts):
            return
        with self._lock:
            self._look(server)
            self._probed = None
            now = self._combine(server, found.snapshot)
        if self._seen and "probe" in now.facts and {*changes(found.facts, now.facts)} == {"probe"}:
            fingerprints.retire_probe(self._state, server, self._seen.facts, found.facts["probe"])
            self._state.warn(
                f"The server of {self._name} answers its probe differently than it did. The scores "
                "may mix two models, so its stored answers will not be reused."
            )

    def _leave_note(self, found: ServerFingerprint) -> None:
        """Leave this for later runs, and for the run's pack."""
        with self._noting:  # Replies come in several threads, and the latest note must win.
            found = replace(found, is_alias=self._resolver.is_alias(found.snapshot))
            if found == self._noted:
                return
            self._noted, facts = found, found.facts | {"has_evidence": found.has_evidence}
            if self._is_named_by_user:
                facts = {name: value for name, value in found.facts.items() if name != "process"}
            self._models_met.add(digest("facts", facts))
            has_changed = len(self._models_met) > 1
            fingerprints.remember(self._state, self._note, replace(found, has_changed=has_changed))

    def still_serves(self, server: Server, found: ServerFingerprint) -> bool:
        """Look again, to learn whether answers that came since `found` can be stored under it."""
        with self._lock:
            self._look(server)
            now = self._combine(server, found.snapshot)
            if not (failure := self._failure):
                return now.facts == found.facts
            # A server that has only stopped is no other model, and nor is one that has a new key.
            return failure.is_down or failure.status in (401, 403) or self._is_same_process

    @property
    def knows_snapshot(self) -> bool:
        return self._snapshot() is not None

    @property
    def is_known_by_live_process_alone(self) -> bool:
        """Whether the process is all the evidence that there is, and it still lives."""
        return self._is_same_process and not (self._seen and self._seen.has_disclosed)

    @property
    def _is_same_process(self) -> bool:
        listener = self._seen.listener if self._seen else None
        return bool(listener and listener.is_server and listener.is_alive())

    @property
    def _is_of_known_kind(self) -> bool:
        """Such a server is identified by its files, and the name in its replies is ignored."""
        return bool(self._seen and self._seen.kind)

    def _snapshot(self) -> str | None:
        return "" if self._is_of_known_kind else self._resolver.expected(self._valid_last_run())

    def _valid_last_run(self) -> ServerFingerprint | None:
        """Return the last run's note, if what it says of the replies could still hold."""
        last, process = self._last_run, self._seen.process if self._seen else None
        if not last or last.snapshot is None:
            return None
        is_same_process = process and last.facts.get("process") == process
        if is_same_process or self._is_named_by_user or self._snapshot_suffices(last.snapshot):
            return last
        return None

    def _snapshot_suffices(self, snapshot: str | None) -> bool:
        """Return whether this snapshot is evidence enough. Before any reply, the name stands in."""
        if self._is_hosted:
            return not is_moving(snapshot or self._name)
        # After a failed look it may be a server of the user's, under a name that looks dated.
        last = self._last_run
        was_gateway = last and last.has_evidence and last.facts.keys() <= {"snapshot"}
        if self._is_of_known_kind or (self._failure and not was_gateway):
            return False
        return is_dated(self._name if snapshot is None else snapshot)

    def _is_fresh(self, max_age: float) -> bool:
        if self._is_hosted or self._state.run.replay:
            return True
        if self._looked_at > -math.inf and self._snapshot_suffices(self._resolver.snapshot):
            return True
        listener = self._seen.listener if self._seen else None
        return (
            time.monotonic() - self._looked_at < max_age
            and self._posts_at_latest == self._posts_at_look
            and (not listener or listener.is_alive())
        )

    def _as_last_seen(self) -> ServerFingerprint:
        if not (last := self._last_run):
            return ServerFingerprint({}, False, _BY_NAME, snapshot="")
        if last.has_changed:
            raise ReplayMissError(
                f"The last run met more than one model as {self._name} at that URL, so a replay "
                "cannot tell which one is meant. Give each model its own run, name or port."
            )
        fingerprints.remember(self._state, self._note, last)
        how = f"as last seen at that name and URL ({last.how})"
        return replace(last, how=how, snapshot=last.snapshot or "")

    def _look(self, server: Server) -> None:
        # A hosted API needs no psutil.
        from evalcache.identity.observation import Observation, observe

        before, posts = self._seen, len(self._posts)
        was_of_known_kind = self._last_run and "backend" in self._last_run.facts
        if was_of_known_kind or (before and before.has_disclosed):
            server = server.after_disclosure()
        # To find a socket's process is slow, so the models of one server share that work.
        address = server.origin, server.connection.proxy, server.connection.unix_socket
        listeners = self._state.shared.listeners
        start = before or Observation(listener=listeners.get(address), has_disclosed=True)
        try:
            self._seen, self._failure = observe(server, self._state.digests, start), None
            listeners[address] = self._seen.listener
        except ServerQueryFailed as failure:
            self._failure = failure
        if self._seen and self._seen.has_disclosed:
            self._state.shared.disclosing_origins.add(server.origin)
        if self._seen != before or posts != self._posts_at_look or self._failure:
            self._probed = None
        self._looked_at, self._posts_at_look, self._latest = time.monotonic(), posts, None

    def _combine(self, server: Server, snapshot: str | None) -> ServerFingerprint:
        """Return all the evidence that there is, given the model that replies name."""
        last = self._valid_last_run()
        if snapshot is None and (self._resolver.has_failed or (last and last.is_alias)):
            found = _without_evidence("no reply has said what its name stands for")
        elif self._snapshot_suffices(snapshot):
            how = f"by the snapshot that its replies name, {snapshot}" if snapshot else _BY_NAME
            disclosed = self._seen.facts if self._seen else {}
            found = ServerFingerprint(dict(disclosed), False, how)
        elif self._is_hosted:
            found = _without_evidence("its provider does not say what this name stands for")
        else:
            found = self._by_server(server, snapshot)
        if snapshot and not is_same_name(snapshot, self._name):
            found = replace(found, facts=found.facts | {"snapshot": snapshot})
        found = replace(found, snapshot=snapshot)
        return fingerprints.with_history(found, self._noted or self._last_run)

    def _by_server(self, server: Server, snapshot: str | None) -> ServerFingerprint:
        seen, probed = self._seen, {}
        try:
            if seen and not self._failure:
                probed = self._probe(server, seen, snapshot)
        except ServerQueryFailed as failure:
            self._failure = failure
        if self._failure or not seen:
            return _without_evidence(f"its server was asked what it serves, and {self._failure}")
        facts, ending = seen.facts | probed, ", and a probe" if "probe" in probed else ""
        if seen.is_complete and (seen.kind != "ollama" or facts.get("context_length")):
            return ServerFingerprint(facts, True, f"by {seen.kind}'s weights and settings{ending}")
        if seen.process:
            facts["process"] = seen.process
            return ServerFingerprint(facts, False, f"by its server's process{ending}")
        return replace(_without_evidence("nothing shows when its server restarts"), facts=facts)

    def _probe(self, server: Server, seen: "Observation", snapshot: str | None) -> dict[str, Any]:
        """Return the facts that take a call of the model to learn."""
        last = self._last_run.facts if self._last_run else {}
        is_as_last_seen = bool(last) and seen.facts.items() <= last.items()
        if self._state.run.dry_run:  # It calls no model.
            learned = {"probe", "context_length"} & last.keys() if is_as_last_seen else set()
            return {name: last[name] for name in learned}
        if self._probed is None and not seen.kind:
            # A server of an unknown kind is probed only if it has a list of models, and its
            # replies have shown that it is no gateway to a paid API.
            may_be_gateway = snapshot is None and "probe" not in last
            is_same_process = is_as_last_seen and last.get("process") == seen.process
            gave_no_logprobs = is_same_process and "probe" not in last
            if may_be_gateway or gave_no_logprobs or not (seen.lists_models and seen.process):
                return {}
        if self._probed is None:
            name = fingerprints.probe_id(self._state, server, seen.kind, seen.facts)
            probed: dict[str, Any] = {"probe": name} if name else {}
            if seen.kind == "ollama":
                probed["context_length"] = ollama_context_length(server)
            self._probed = probed
        return self._probed


def _without_evidence(reason: str) -> ServerFingerprint:
    return ServerFingerprint({}, False, f"for this run only: {reason}", has_evidence=False)
