"""What a model's tokens cost. A price that is not known is None, and never zero."""

import dataclasses
import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.keys import ModelIdentity
from evalcache.tokens import Tokens

# The input size above which each rate holds, with that rate in dollars per million tokens.
_Tiers = tuple[tuple[int, float], ...]


@dataclasses.dataclass(frozen=True)
class Price:
    input: _Tiers
    output: _Tiers
    # With no rates of their own, the tokens of a provider's prompt cache cost as other input does.
    cache_read: _Tiers = ()
    cache_write: _Tiers = ()

    @property
    def is_free(self) -> bool:
        return not any(rate for _, rate in self.input + self.output)

    def of(self, tokens: Tokens, calls: int) -> float:
        """Return what so many calls cost in all. Their average input decides the tier."""
        read, written = tokens.get("input_tokens", 0), tokens.get("output_tokens", 0)
        cached = tokens.get("cache_read_tokens", 0), tokens.get("cache_write_tokens", 0)
        parts = (
            (max(0, read - sum(cached)), self.input),
            (written, self.output),
            (cached[0], self.cache_read or self.input),
            (cached[1], self.cache_write or self.input),
        )
        return sum(count * _rate(tiers, read / max(calls, 1)) for count, tiers in parts) / 1e6


def configured_price(model: ModelIdentity, prices: Mapping[str, Sequence[float]]) -> Price | None:
    """Return the user's price. Its name may leave out a prefix such as `openai/`."""
    by_name = {name.lower(): rates for name, rates in prices.items()}
    for name in _names_of(model) if prices else ():
        parts = name.lower().split("/")
        for start in range(len(parts)):
            if rates := by_name.get("/".join(parts[start:])):
                return Price(((0, rates[0]),), ((0, rates[1]),))
    return None


def list_price(model: ModelIdentity) -> Price | None:
    """Return the provider's price, as the installed genai-prices has it. Nothing is fetched."""
    served = model.served
    # Weights that run on the user's own machine do not cost what a provider asks for them.
    if model.verified or (served and "backend" in served.fingerprint.facts):
        return None
    # A harness's model that has no server is code of the user's, whatever it is called.
    if not served and model.keyed.get("harness") != "api":
        return None
    url = served.server.root if served and served.server.is_hosted else None
    found = (_look_up(name, url) for name in _names_of(model))
    return next(filter(None, found), None)


def _names_of(model: ModelIdentity) -> list[str]:
    """Return the snapshot that replies name first, since a deployment may be called anything."""
    names = [model.served.fingerprint.snapshot, model.served.server.model] if model.served else []
    return list(dict.fromkeys(filter(None, [*names, str(model.in_brief["name"])])))


@functools.lru_cache(maxsize=256)
def _look_up(name: str, url: str | None) -> Price | None:
    try:
        library = importlib.import_module("genai_prices")
    except ImportError:  # It needs Python 3.11.
        return None
    if url:
        where = {"provider_api_url": url}
    elif "/" in name:
        provider, _, name = name.partition("/")
        where = {"provider_id": provider}
    else:
        where = {}
    try:
        listed = library.calc_price(library.Usage(), name, **where).model_price
    except (LookupError, ValueError):
        return None
    if listed.input_mtok is None:  # It is billed by the request or by the image.
        return None
    return Price(
        _tiers(listed.input_mtok),
        _tiers(listed.output_mtok or 0),
        _tiers(listed.cache_read_mtok),
        _tiers(listed.cache_write_mtok),
    )


def _tiers(listed: Any) -> _Tiers:
    if not hasattr(listed, "tiers"):
        return () if listed is None else ((0, float(listed)),)
    return (0, float(listed.base)), *((tier.start, float(tier.price)) for tier in listed.tiers)


def _rate(tiers: _Tiers, input_size: float) -> float:
    return next((rate for start, rate in reversed(tiers) if input_size > start), tiers[0][1])
