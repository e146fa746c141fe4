"""The notes in which a store remembers what servers were found to be, and their probes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from evalcache.canonical import digest
from evalcache.identity import probe
from evalcache.identity.readable import fit_to_store
from evalcache.identity.served import SERVER, ServerFingerprint
from evalcache.identity.servers import Server, ServerQueryFailed
from evalcache.store import notes

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

T = TypeVar("T")

# Stored in place of the rounds of a probe that may have stood for two models.
_RETIRED: list[probe.Round] = [[]]


def evidence_digest(stored_fields: Mapping[str, Any]) -> str:
    """Return a digest of the server's facts among a stored model's fields."""
    facts = [[name, value] for name, value in stored_fields.items() if name.startswith(SERVER)]
    return digest("evidence", sorted(facts))[:16]


def with_history(new: ServerFingerprint, last: ServerFingerprint | None) -> ServerFingerprint:
    """Return the new fingerprint, with all the verified models that its address has served."""
    verified = [each for each in (last, new) if each and each.verified]
    digests = [evidence_digest(fit_to_store(each.keyed)) for each in verified]
    earlier = last.verified_here if last else []
    return msgspec.structs.replace(new, verified_here=sorted({*earlier, *digests}))


def note_name(purpose: str, subject: Any) -> str:
    return f"seen/{digest(purpose, subject)[:32]}"


def last_seen(state: "RunState", name: str, kind: type[T]) -> T | None:
    """Return what an earlier run noted. In a replay, a pack's note counts before the store's."""
    stores = sorted(
        state.stores(), key=lambda files: files.location not in state.run.replayed_packs
    )
    found = (notes.read_server_note(files, name, kind) for files in stores)
    return next((note for note in found if note is not None), None)


def remember(state: "RunState", name: str, value: Any, *, in_store: bool = True) -> None:
    """Note what this run has seen, for its pack, and `in_store` for later runs."""
    state.note({"server_note": [name, msgspec.to_builtins(value)]})
    if in_store and state.run.writes:
        notes.write_server_note(state.stores()[0], name, value)


def template_date(state: "RunState", template: str, command: Sequence[str], now: str) -> str:
    """Return a chat template's time: one for the whole run, or the stored run's in a replay."""
    # Many models share a template, so a note for this very command counts before a general one.
    names = [note_name("date", [template, list(command)]), note_name("date", [template])]
    stored = [last_seen(state, name, str) for name in names] if state.run.replay else []
    state.template_date = state.template_date or now
    chosen = next(filter(None, stored), state.template_date)
    for name in names:
        remember(state, name, chosen)
    return chosen


def probe_id(
    state: "RunState", server: Server, kind: str | None, facts: dict[str, Any]
) -> str | None:
    """Probe a server, and return the id of the first stored probe that agrees, or else a new id.

    `facts` is all else that is known of it. Returns None if it gives no log-probabilities.
    """
    tried = ((each, each.take_round()) for each in probe.probes_for(server, kind))
    try:
        chosen, first = next(((each, found) for each, found in tried if found), (None, []))
    except ServerQueryFailed as failure:
        if kind or failure.status:
            raise
        return None  # A home-made server may hang up on a route that it does not have.
    if not chosen:
        return None
    folder = _probes_folder(server, facts)
    stored = [
        note
        for files in state.stores()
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
    if state.run.writes:
        notes.write_server_note(state.stores()[0], f"{folder}/{name}", rounds)
    return name


def retire_probe(state: "RunState", server: Server, facts: dict[str, Any], name: str) -> None:
    """Make sure that no server gets this probe's id again, so that its answers stop hitting."""
    notes.write_server_note(state.stores()[0], f"{_probes_folder(server, facts)}/{name}", _RETIRED)


def _probes_folder(server: Server, facts: dict[str, Any]) -> str:
    subject = [facts, server.model, list(server.adapters), server.applies_template]
    return f"probes/{digest('served', subject)[:32]}"
