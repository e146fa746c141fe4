"""The evidence of which model answers at a name and URL, as it stands in a model's identity."""

import dataclasses
from typing import Any

import msgspec

from evalcache.hooks.run import Run
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity

# A model's key holds each fact about its server under this prefix.
SERVER = "server."
# An answer for which there is no evidence is keyed by the run that got it, so no other run hits it.
SERVER_RUN, LINKS_RUN = f"{SERVER}run", "links.run"
# How long a look holds, where requests come one at a time. Answers are checked again when stored.
LOOK_SECONDS = 0.5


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


def with_links(run: Run, model: ModelIdentity) -> ModelIdentity:
    """Return the identity for requests that only point at their content."""
    if run.off or model.doubt:
        return model
    return dataclasses.replace(model, keyed={**model.keyed, LINKS_RUN: run.id})


def lacks_evidence(model: ModelIdentity) -> bool:
    return SERVER_RUN in model.keyed or LINKS_RUN in model.keyed


def _without(value: Any, origin: str) -> Any:
    if type(value) is dict:
        return {name: _without(member, origin) for name, member in value.items()}
    if type(value) is list:
        return [_without(member, origin) for member in value]
    is_address = isinstance(value, str) and f"{value}/".startswith(f"{origin}/")
    return value.removeprefix(origin) if is_address else value
