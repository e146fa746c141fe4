"""The evidence of which model answers at a name and URL, as it is keyed and as a store notes it."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from evalcache.canonical import digest
from evalcache.identity import probe
from evalcache.identity.secrets import fit_to_store
from evalcache.identity.servers import LookFailed, Server
from evalcache.run.state import Run
from evalcache.store import notes

T = TypeVar("T")

# A model's key holds each fact under this prefix.
SERVER = "server."
# Stored in place of the rounds of a probe that may have stood for two models.
_RETIRED: list[probe.Round] = [[]]


class ServerFingerprint(msgspec.Struct, frozen=True, array_like=True):
    """What a server was found to be. Stores and packs hold these, so fields may only be added."""

    facts: dict[str, Any]
    # Whether its weights and settings are both known. Then it is the same model at any address.
    verified: bool
    how: str
    # False if nothing shows that a later run would meet the same model.
    has_evidence: bool = True
    # The model that its replies name: "" if they name none, and None before the first reply.
    snapshot: str | None = None
    # Whether a run must ask what the name stands for.
    is_alias: bool = False
    # A verified model's key holds no address. These digests say which ones have served here.
    verified_here: list[str] = []
    # Whether the run that noted this had met another model here before.
    has_changed: bool = False

    @property
    def keyed(self) -> dict[str, Any]:
        return {SERVER + name: value for name, value in self.facts.items()}


def evidence_digest(stored_fields: Mapping[str, Any]) -> str:
    """Return a digest of the server's facts among a stored model's fields."""
    facts = [[name, value] for name, value in stored_fields.items() if name.startswith(SERVER)]
    return digest("evidence", sorted(facts))[:16]


def with_history(new: ServerFingerprint, last: ServerFingerprint | None) -> ServerFingerprint:
    verified = [each for each in (last, new) if each and each.verified]
    digests = [evidence_digest(fit_to_store(each.keyed)) for each in verified]
    earlier = last.verified_here if last else []
    return msgspec.structs.replace(new, verified_here=sorted({*earlier, *digests}))


def note_name(purpose: str, subject: Any) -> str:
    return f"seen/{digest(purpose, subject)[:32]}"


def last_seen(run: Run, name: str, kind: type[T]) -> T | None:
    """Return what an earlier run noted. In a replay, a pack's note counts before the store's."""
    stores = sorted(run.stores(), key=lambda files: files.location not in run.replayed_packs)
    found = (notes.read_server_note(files, name, kind) for files in stores)
    return next((note for note in found if note is not None), None)


def remember(run: Run, name: str, value: Any) -> None:
    """Note what this run has seen, for later runs and for its pack."""
    run.note({"server_note": [name, msgspec.to_builtins(value)]})
    if run.writes:
        notes.write_server_note(run.stores()[0], name, value)


def probe_id(run: Run, server: Server, kind: str | None, facts: dict[str, Any]) -> str | None:
    """Probe a server, and return the id of the first stored probe that agrees, or else a new id.

    `facts` is all else that is known of it. Returns None if it gives no log-probabilities.
    """
    tried = ((each, each.take_round()) for each in probe.probes_for(server, kind))
    try:
        chosen, first = next(((each, found) for each, found in tried if found), (None, []))
    except LookFailed as failure:
        if kind or failure.status:
            raise
        return None  # A home-made server may hang up on a route that it does not have.
    if not chosen:
        return None
    folder = _probes_folder(server, facts)
    stored = [
        note
        for files in run.stores()
        for note in notes.server_notes(files, folder, list[probe.Round])
    ]
    retired = {name for name, rounds in stored if rounds == _RETIRED}
    known = [note for note in stored if note[0] not in retired]
    rounds = [first]
    # A quiet server repeats a stored round exactly, and then its noise need not be measured.
    match = next((note for note in known if first in note[1]), None)
    if not match:
        rounds += filter(None, (chosen.take_round() for _ in range(probe.ROUNDS - 1)))
        match = next((note for note in known if probe.agree(note[1], rounds)), None)
    name, rounds = match or (digest("probe", [rounds, *sorted(retired)])[:16], rounds)
    if run.writes:
        notes.write_server_note(run.stores()[0], f"{folder}/{name}", rounds)
    return name


def retire_probe(run: Run, server: Server, facts: dict[str, Any], name: str) -> None:
    """Make sure that no server gets this probe's id again, so that its answers stop hitting."""
    notes.write_server_note(run.stores()[0], f"{_probes_folder(server, facts)}/{name}", _RETIRED)


def _probes_folder(server: Server, facts: dict[str, Any]) -> str:
    subject = [facts, server.model, list(server.adapters), server.applies_template]
    return f"probes/{digest('served', subject)[:32]}"
