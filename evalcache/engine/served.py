"""Adds to a model's identity the evidence of who answers at its address."""

import dataclasses
from typing import Any

from evalcache.canonical import digest
from evalcache.engine.aliases import SmallCall
from evalcache.engine.fingerprints import SERVER, ServerFingerprint
from evalcache.engine.watch import ServerWatch, posts_to
from evalcache.identity.hosted import is_dated, searches
from evalcache.identity.servers import Connection, Server
from evalcache.keys import ModelIdentity
from evalcache.run.state import Run
from evalcache.store import layout

# An answer for which there is no evidence is keyed by the run that got it, so no other run hits it.
SERVER_RUN, LINKS_RUN = f"{SERVER}run", "links.run"
# How long a look holds, where requests come one at a time. Answers are checked again when stored.
LOOK_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Served:
    """How a served model's identity came about."""

    server: Server
    fingerprint: ServerFingerprint
    # The model as its client describes it, by name, URL and settings.
    described: ModelIdentity
    # Whether --model-version or `cache_key()` names the model. Then the process is not keyed.
    is_named: bool

    @property
    def without_address(self) -> dict[str, Any]:
        keyed: dict[str, Any] = _without(dict(self.described.keyed), self.server.origin)
        return keyed


def as_served(
    run: Run,
    model: ModelIdentity,
    server: Server,
    small_call: SmallCall | None,
    *,
    is_named: bool = False,
    max_age: float = 0,
) -> ModelIdentity:
    """Look at the model's server. A look that is `max_age` seconds old will do."""
    if run.off or model.doubt:
        return model
    packs = run.replayed_packs
    if bool(packs) and run.held(_has_rows_by_name_alone, model.id, *packs):
        return model  # Such a pack may have no note, and the store's may be of a later model.
    server = dataclasses.replace(server, root=_behind_proxies(run, server.root))
    # Release 0.1 filed a provider's answers under the name alone, whether or not it was an alias.
    may_hide_an_alias = (
        server.is_hosted
        and not is_dated(server.model)
        and run.held(_has_rows_by_name_alone, model.id)
    )
    must_resolve = may_hide_an_alias or run.instead is not None  # A migration sees no replies.
    is_named = is_named or run.model_version is not None
    found = run.held(ServerWatch, server).fingerprint(
        server, small_call, max_age=max_age, is_named_by_user=is_named, must_resolve=must_resolve
    )
    return _identity(run, Served(server, found, model, is_named))


def with_links(run: Run, model: ModelIdentity) -> ModelIdentity:
    """Return the identity for requests that only point at their content."""
    if run.off or model.doubt:
        return model
    return dataclasses.replace(model, keyed={**model.keyed, LINKS_RUN: run.id})


def lacks_evidence(model: ModelIdentity) -> bool:
    return SERVER_RUN in model.keyed or LINKS_RUN in model.keyed


def accepts(run: Run, model: ModelIdentity, snapshot: str) -> bool:
    """Whether a reply that names `snapshot` may be stored as this model's."""
    if run.off or not model.served:
        return True
    return run.held(ServerWatch, model.served.server).accepts(snapshot)


def after_reply(run: Run, model: ModelIdentity) -> ModelIdentity:
    """Return the identity to store answers under. The first reply to a new name completes it."""
    served: Served | None = model.served
    if run.off or not served:
        return model
    watch = run.held(ServerWatch, served.server)
    if served.fingerprint.snapshot is not None:
        watch.note_answer(served.server, served.fingerprint)
        return model
    complete = _with_fingerprint(run, model, watch.after_reply(served.server))
    watch.note_answer(served.server, complete.served.fingerprint)
    if complete.in_brief == model.in_brief:
        return model
    run.note({"completed": {model.id: complete.in_brief}})
    return complete


def other_model(run: Run, model: ModelIdentity, snapshot: str) -> ModelIdentity:
    """Return the identity to store a reply under that `accepts` has turned down."""
    server = model.served.server
    return _with_fingerprint(
        run, model, run.held(ServerWatch, server).after_reply(server, snapshot)
    )


def to_check(run: Run, model: ModelIdentity) -> tuple[Server, ServerFingerprint] | None:
    """Return what must still hold when the model's latest answers are stored, if anything."""
    served: Served | None = model.served
    if not served or served.fingerprint.facts.keys() <= {"snapshot"} or SERVER_RUN in model.keyed:
        return None
    if run.held(ServerWatch, served.server).is_known_by_live_process_alone:
        return None
    return served.server, served.fingerprint


def is_still_served(run: Run, server: Server, found: ServerFingerprint) -> bool:
    if run.held(ServerWatch, server).still_serves(server, found):
        return True
    run.warn(
        f"The server of {server.model} changed during the run, or stopped saying what it serves. "
        "Its answers from around then were not stored, and the scores may mix two models."
    )
    return False


def _with_fingerprint(run: Run, model: ModelIdentity, found: ServerFingerprint) -> ModelIdentity:
    identity = _identity(run, dataclasses.replace(model.served, fingerprint=found))
    return with_links(run, identity) if LINKS_RUN in model.keyed else identity


def _identity(run: Run, served: Served) -> ModelIdentity:
    found, how = served.fingerprint, served.fingerprint.how
    keyed = served.without_address if found.verified else dict(served.described.keyed)
    keyed |= found.keyed
    # With no probe, what the run itself has sent the server is the only sign of new weights.
    is_unprobed = "process" in found.facts and "probe" not in found.facts
    if is_unprobed and (posts := posts_to(run, served.server.origin).read()):
        keyed[f"{SERVER}posts"] = digest("posts", posts)[:32]
    if served.is_named and (keyed.pop(f"{SERVER}process", None) or not found.has_evidence):
        how = "by its name and URL, on your word"
    elif not found.has_evidence:
        keyed[SERVER_RUN] = run.id
    if searches(served.server.model) and "backend" not in found.facts:
        keyed[LINKS_RUN] = run.id
    return dataclasses.replace(
        served.described, keyed=keyed, verified=found.verified, how=how, served=served
    )


def _behind_proxies(run: Run, root: str) -> str:
    """Return the server's own address, in place of that of our proxy, which is new in every run."""
    upstream = run.behind_proxies(root)
    return root if upstream == root else Server.at(upstream, "", Connection()).root


def _has_rows_by_name_alone(run: Run, model_id: str, *locations: str) -> bool:
    """Look in the stores at these locations, or else in all of the run's."""
    stores = [files for files in run.stores() if not locations or files.location in locations]
    return any(layout.partitions_of(files, model_id) for files in stores)


def _without(value: Any, origin: str) -> Any:
    if type(value) is dict:
        return {name: _without(member, origin) for name, member in value.items()}
    if type(value) is list:
        return [_without(member, origin) for member in value]
    is_address = isinstance(value, str) and f"{value}/".startswith(f"{origin}/")
    return value.removeprefix(origin) if is_address else value
