"""--reuse-across: which other stored models the user vouches for as this one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from evalcache.canonical import decode, encode_key
from evalcache.identity.secrets import fit_to_store
from evalcache.keys import ModelIdentity
from evalcache.store import neighbours
from evalcache.store.partition import Partitions

_ADDRESSES = ("url", "base_url", "api_base", "endpoint", "host", "inference_server_address")
# The fewest come first, so that a hint asks the user to vouch for no more than is needed.
_OF_SOURCE: Sequence[set[str]] = (set(), {"harness"}, {"code"}, {"harness", "code"})


class Lender(NamedTuple):
    id: str
    name: str
    # The kinds of change between it and the model that borrows.
    across: list[str]


def lenders(
    stores: Sequence[Partitions], model: ModelIdentity, task: str, allowed: Collection[str]
) -> list[Lender]:
    """Those that differ only in kinds of change that a user can vouch for.

    The oldest comes first, so that what is stored later does not change the choice.
    """
    others = [
        other
        for store in stores
        for other in neighbours.other_models(store, model.id, [task], every=bool(allowed))
    ]
    found: dict[str, Lender] = {}
    for other in sorted(others, key=lambda other: (other.first_stored, other.id)):
        if ways := list(_ways(model, other.fields)):
            across = next((way for way in ways if way <= set(allowed)), ways[0])
            name = next(reversed(other.names), "")
            found.setdefault(other.id, Lender(other.id, name, sorted(across)))
    return [lender for lender in found.values() if lender.across]


def _ways(model: ModelIdentity, stored: dict[str, Any]) -> Iterator[set[str]]:
    keyed, kinds = model.keyed, set()
    if model.unserved and "server.backend" in keyed and "server.backend" not in stored:
        keyed, kinds = model.unserved, {"server"}
    own = decode(encode_key(fit_to_store(keyed), "model"))
    for field in own.keys() | stored.keys():
        if field == "source" or _entry(own, field) == _entry(stored, field):
            continue
        if field == "harness" and _harness(own) == _harness(stored):
            kinds.add("harness")
        elif field.rpartition(".")[2] in _ADDRESSES:
            kinds.add("url")
        else:
            return
    sources, theirs = set(own.get("source", ())), set(stored.get("source", ()))
    of_harness = sources & model.harness_code
    of_user = sources - of_harness
    # A stored list does not say whose each file is. So the user's are known by their number.
    fits = (
        sources == theirs,
        of_user <= theirs and len(sources) == len(theirs),
        of_user and of_harness < theirs,
        of_user,
    )
    yield from (kinds | way for way, fit in zip(_OF_SOURCE, fits, strict=True) if fit)


def _entry(fields: Mapping[str, Any], name: str) -> bytes | None:
    """As bytes, in which 1 and True differ."""
    return encode_key(fields[name], name) if name in fields else None


def _harness(fields: Mapping[str, Any]) -> str:
    return str(fields.get("harness")).partition(" ")[0]
