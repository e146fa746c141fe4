"""Adds to a model's identity the evidence of who answers at its address."""

import dataclasses
from typing import TYPE_CHECKING

from evalcache.canonical import digest
from evalcache.hooks.fetch import Connection
from evalcache.identity.hosted import is_dated, searches
from evalcache.identity.served import (
    LINKS_RUN,
    SERVER,
    SERVER_RUN,
    Served,
    ServerFingerprint,
    with_links,
)
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity
from evalcache.owner.aliases import SmallCall
from evalcache.store import layout

if TYPE_CHECKING:
    from evalcache.owner.state import RunState


def with_server_evidence(
    state: "RunState",
    model: ModelIdentity,
    server: Server,
    small_call: SmallCall | None,
    *,
    process: int,
    is_named: bool = False,
    max_age: float = 0,
) -> ModelIdentity:
    """Look at the model's server. A look that is `max_age` seconds old will do."""
    if state.run.off or model.why_uncached:
        return model
    packs = state.run.replayed_packs
    if bool(packs) and _has_rows_by_name_alone(state, model.id, *packs):
        return model  # Such a pack may have no note, and the store's may be of a later model.
    server = dataclasses.replace(server, root=_behind_proxies(state, server.root))
    # Release 0.1 filed a provider's answers under the name alone, whether or not it was an alias.
    may_hide_an_alias = (
        server.is_hosted and not is_dated(server.model) and _has_rows_by_name_alone(state, model.id)
    )
    # A migration sees no replies that could name the snapshot.
    must_resolve = may_hide_an_alias or state.run.replacement_job is not None
    is_named = is_named or state.run.model_version is not None
    found = state.watch(server).fingerprint(
        server,
        small_call,
        process=process,
        max_age=max_age,
        is_named_by_user=is_named,
        must_resolve=must_resolve,
    )
    return _identity(state, Served(server, found, model, is_named))


def accepts(state: "RunState", model: ModelIdentity, snapshot: str) -> bool:
    """Return whether a reply that names `snapshot` may be stored as this model's."""
    if state.run.off or not model.served:
        return True
    return state.watch(model.served.server).accepts(snapshot)


def knows_snapshot(state: "RunState", model: ModelIdentity) -> bool:
    """Return whether it is known which model the replies name, so that an answer can be filed."""
    return state.run.off or not model.served or state.watch(model.served.server).knows_snapshot


def after_reply(state: "RunState", model: ModelIdentity) -> ModelIdentity:
    """Return the identity to store answers under. The first reply to a new name completes it."""
    served: Served | None = model.served
    if state.run.off or not served:
        return model
    watch = state.watch(served.server)
    if served.fingerprint.snapshot is not None:
        watch.note_answer(served.server, served.fingerprint)
        return model
    complete = _with_fingerprint(state, model, watch.after_reply(served.server))
    watch.note_answer(served.server, complete.served.fingerprint)
    if complete.in_brief == model.in_brief:
        return model
    state.note({"completed": {model.id: complete.in_brief}})
    return complete


def other_model(state: "RunState", model: ModelIdentity, snapshot: str) -> ModelIdentity:
    """Return the identity to store a reply under that `accepts` has turned down."""
    server = model.served.server
    return _with_fingerprint(state, model, state.watch(server).after_reply(server, snapshot))


def to_check(state: "RunState", model: ModelIdentity) -> tuple[Server, ServerFingerprint] | None:
    """Return what must still hold when the model's latest answers are stored, if anything."""
    served: Served | None = model.served
    if not served or served.fingerprint.facts.keys() <= {"snapshot"} or SERVER_RUN in model.keyed:
        return None
    if state.watch(served.server).is_known_by_live_process_alone:
        return None
    return served.server, served.fingerprint


def is_still_served(state: "RunState", server: Server, found: ServerFingerprint) -> bool:
    """Return whether the server is still what it was found to be, and warn if not."""
    if state.watch(server).still_serves(server, found):
        return True
    state.warn(
        f"The server of {server.model} changed during the run, or stopped saying what it serves. "
        "Its answers from around then were not stored, and the scores may mix two models."
    )
    return False


def _with_fingerprint(
    state: "RunState", model: ModelIdentity, found: ServerFingerprint
) -> ModelIdentity:
    identity = _identity(state, dataclasses.replace(model.served, fingerprint=found))
    return with_links(state.run, identity) if LINKS_RUN in model.keyed else identity


def _identity(state: "RunState", served: Served) -> ModelIdentity:
    found, how = served.fingerprint, served.fingerprint.how
    keyed = served.without_address if found.verified else dict(served.described.keyed)
    keyed |= found.keyed
    # With no probe, what the run itself has sent the server is the only sign of new weights.
    is_unprobed = "process" in found.facts and "probe" not in found.facts
    if is_unprobed and (posts := bytes(state.shared.posts[served.server.origin])):
        keyed[f"{SERVER}posts"] = digest("posts", posts)[:32]
    if served.is_named and (keyed.pop(f"{SERVER}process", None) or not found.has_evidence):
        how = "by its name and URL, on your word"
    elif not found.has_evidence:
        keyed[SERVER_RUN] = state.run.id
    if searches(served.server.model) and "backend" not in found.facts:
        keyed[LINKS_RUN] = state.run.id
    return dataclasses.replace(
        served.described, keyed=keyed, verified=found.verified, how=how, served=served
    )


def _behind_proxies(state: "RunState", root: str) -> str:
    """Return the server's own address, in place of that of our proxy, which is new in every run."""
    upstream = state.run.behind_proxies(root)
    return root if upstream == root else Server.at(upstream, "", Connection()).root


def _has_rows_by_name_alone(state: "RunState", model_id: str, *locations: str) -> bool:
    """Look in the stores at these locations, or else in all, as the run first found them."""
    if (subject := (model_id, *locations)) in state.rows_by_name_alone:
        return state.rows_by_name_alone[subject]
    stores = [files for files in state.stores() if not locations or files.location in locations]
    found = any(layout.partitions_of(files, model_id) for files in stores)
    return state.rows_by_name_alone.setdefault(subject, found)
