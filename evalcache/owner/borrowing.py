"""--reuse-across: which other stored models the user can vouch for as this one."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from evalcache.canonical import decode, encode_key
from evalcache.identity.readable import fit_to_store
from evalcache.identity.served import LINKS_RUN, SERVER, SERVER_RUN
from evalcache.identity.values import changes
from evalcache.keys import ModelIdentity
from evalcache.owner.fingerprints import evidence_digest
from evalcache.store import neighbours
from evalcache.store.partition import Partitions

_ADDRESSES = ("url", "base_url", "api_base", "endpoint", "host", "inference_server_address")
_HARNESS_FIELDS = ("harness", "source_of.lighteval", "source_of.lm_eval", "source_of.inspect_ai")
# The fewest come first, so that a hint asks the user to vouch for no more than is needed.
_KINDS_OF_SOURCE_CHANGE: Sequence[set[str]] = (set(), {"harness"}, {"code"}, {"harness", "code"})
# These fields differ between two starts of one and the same model.
_PER_START_FIELDS = (SERVER_RUN, f"{SERVER}process")

# A model's keyed fields, as a store holds them.
_Fields = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class CompatibleModel:
    """A stored model that differs from the run's only in ways that a user can vouch for."""

    id: str
    name: str
    # The kinds of change between the two.
    across: list[str]
    # Whether the server gave a sign of being another model, such as other weights.
    is_contradicted: bool
    # Whether it is this very model, as an earlier run met it without evidence.
    is_earlier_run: bool


def compatible_models(
    stores: Sequence[Partitions], model: ModelIdentity, task: str, allowed: Collection[str]
) -> list[CompatibleModel]:
    """Return them in the order in which to borrow. `allowed` is what the user has vouched for."""
    others: list[neighbours.OtherModel] = []
    for store in stores:
        if allowed:
            others += neighbours.every_other_model(store, model.id, task)
        else:  # The user only gets a hint, which must not cost a look at every model.
            others += neighbours.likely_other_models(store, model.id, model.name, [task])
    own = _as_stored(model.keyed)
    found: list[tuple[tuple[bool, float], CompatibleModel]] = []
    for other in others:
        choices = list(_kinds_of_change(model, own, other.fields))
        across = next((kinds for kinds in choices if kinds <= set(allowed)), None)
        if not (across := across or next(iter(choices), None)):
            continue
        compatible = CompatibleModel(
            other.id,
            next(reversed(other.names), ""),
            sorted(across),
            _is_contradicted(own, other.fields),
            _is_earlier_run(own, other.fields),
        )
        # What a server or a link gave last is likeliest to hold still. Of other models the oldest
        # comes first, so that what is stored later does not change the choice.
        may_have_changed = not across.isdisjoint({"server", "links"})
        order = may_have_changed, -other.newest if may_have_changed else other.first_stored
        found.append((order, compatible))
    found.sort(key=lambda pair: pair[0])
    return list({compatible.id: compatible for _, compatible in found}.values())


def _kinds_of_change(model: ModelIdentity, own: _Fields, stored: _Fields) -> Iterator[set[str]]:
    """Yield each set of kinds that would explain all that differs between the two."""
    kinds, described = set(), own
    if (served := model.served) and evidence_digest(own) != evidence_digest(stored):
        kinds.add("server")
        has_served_here = evidence_digest(stored) in served.fingerprint.verified_here
        described = _as_stored(
            served.without_address if has_served_here else served.described.keyed
        )
    if LINKS_RUN in own and own[LINKS_RUN] != stored.get(LINKS_RUN):
        kinds.add("links")
    elif LINKS_RUN in stored and LINKS_RUN not in own:
        return
    for name in changes(stored, described):
        if name in ("source", LINKS_RUN) or (served and name.startswith(SERVER)):
            continue
        if name in _HARNESS_FIELDS and _harness(own) == _harness(stored):
            kinds.add("harness")
        elif name.rpartition(".")[2] in _ADDRESSES:
            kinds.add("url")
        else:
            return
    of_server = {name for name in changes(stored, own) if name.startswith(SERVER)}
    if "url" in kinds and of_server <= set(_PER_START_FIELDS):
        kinds.discard("server")  # Another address is another process as a matter of course.

    sources, theirs = set(own.get("source", ())), set(stored.get("source", ()))
    of_harness = sources & model.harness_code
    of_user = sources - of_harness
    # A stored list does not say whose each file is. Lists of equal length are taken to mean that
    # no file of the user's has gone.
    fits = (
        sources == theirs,
        of_user <= theirs and len(sources) == len(theirs),
        of_user and of_harness < theirs,
        of_user,
    )
    yield from (
        kinds | more for more, fit in zip(_KINDS_OF_SOURCE_CHANGE, fits, strict=True) if fit
    )


def _is_contradicted(own: _Fields, stored: _Fields) -> bool:
    on_both_sides = changes(stored, own).keys() & own.keys() & stored.keys()
    return any(name.startswith(SERVER) and name not in _PER_START_FIELDS for name in on_both_sides)


def _is_earlier_run(own: _Fields, stored: _Fields) -> bool:
    changed = changes(stored, own).keys() - ({SERVER_RUN, LINKS_RUN} & own.keys())
    # A row that has no fact of its server at all is from before servers needed evidence.
    if SERVER_RUN in own and not any(name.startswith(SERVER) for name in stored):
        changed = {name for name in changed if not name.startswith(SERVER)}
    return not changed


def _as_stored(keyed: Mapping[str, Any]) -> _Fields:
    fields: _Fields = decode(encode_key(fit_to_store(keyed), "model"))
    return fields


def _harness(fields: _Fields) -> str:
    return str(fields.get("harness")).partition(" ")[0]
