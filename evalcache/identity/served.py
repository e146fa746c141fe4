"""Defines how the evidence about a server goes into the identity of the model that it serves."""

import dataclasses
from typing import Any

import msgspec

from evalcache.hooks.run import Run
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity

# A model's key holds each fact about its server under this prefix.
SERVER = "server."
# These fields hold a run's id, so that no other run hits its answers. The first is keyed if nothing
# identifies the server, and the second if a request links to content that may change.
SERVER_RUN, LINKS_RUN = f"{SERVER}run", "links.run"
# Where requests come one at a time, a server is asked what it serves at most this often. It is
# asked again before their answers are stored.
LOOK_SECONDS = 0.5


class ServerFingerprint(msgspec.Struct, frozen=True, array_like=True):
    """All the evidence of which model answers under one name at one URL.

    Stores and packs hold these as arrays, so a field may only be added, and only at the end.
    """

    # What goes into the model's key.
    facts: dict[str, Any]
    # Whether its weights and settings are both known. Then it is the same model at any address.
    verified: bool
    # How the model was identified, in words for the run's summary.
    how: str
    # False if nothing shows that a later run would meet the same model.
    has_evidence: bool = True
    # The model that its replies name: "" if they name none, and None before the first reply.
    snapshot: str | None = None
    # Whether the name is an alias, so that each run must ask which snapshot it stands for.
    is_alias: bool = False
    # A verified model's key holds no address. These digests say which ones have served here.
    verified_here: list[str] = []
    # Whether the run that noted this had met another model here before.
    has_changed: bool = False

    @property
    def keyed(self) -> dict[str, Any]:
        """The facts, under the names that they have in a model's key."""
        return {SERVER + name: value for name, value in self.facts.items()}


@dataclasses.dataclass(frozen=True)
class Served:
    """The parts from which a served model's identity was built."""

    server: Server
    fingerprint: ServerFingerprint
    # The model as its client describes it, by name, URL and settings.
    described: ModelIdentity
    # Whether --model-version or `cache_key()` names the model. Then the process is not keyed.
    is_named: bool

    @property
    def without_address(self) -> dict[str, Any]:
        """The keyed fields of `described`, with the server's scheme and host cut from each URL."""
        keyed: dict[str, Any] = _without_origin(dict(self.described.keyed), self.server.origin)
        return keyed


def with_links(run: Run, model: ModelIdentity) -> ModelIdentity:
    """Return the model's identity for requests that link to content, such as an image's URL.

    That content may change unseen, so the identity holds the run's id and no later run hits it.
    """
    if run.off or model.why_uncached:
        return model
    return dataclasses.replace(model, keyed={**model.keyed, LINKS_RUN: run.id})


def lacks_evidence(model: ModelIdentity) -> bool:
    """Return whether an identity holds a run's id, so that its answers hit only in that run."""
    return SERVER_RUN in model.keyed or LINKS_RUN in model.keyed


def _without_origin(value: Any, origin: str) -> Any:
    if type(value) is dict:
        return {name: _without_origin(member, origin) for name, member in value.items()}
    if type(value) is list:
        return [_without_origin(member, origin) for member in value]
    is_address = isinstance(value, str) and f"{value}/".startswith(f"{origin}/")
    return value.removeprefix(origin) if is_address else value
