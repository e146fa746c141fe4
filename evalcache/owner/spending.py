"""Counts the tokens and dollars that a run spends and saves, and holds it to --max-dollars."""

import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from evalcache.errors import EvalcacheError
from evalcache.keys import Entry, ModelIdentity
from evalcache.owner.prices import configured_price, list_price
from evalcache.terminal import as_dollars
from evalcache.tokens import Tokens

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

Kind = Literal["spent", "saved"]


@dataclasses.dataclass(frozen=True)
class Tally:
    """What a model's calls have spent, or what its hits have saved."""

    input_tokens: float = 0
    output_tokens: float = 0
    # Those of the calls whose price is known.
    dollars: float = 0
    priced_calls: int = 0
    # These had no price, or their replies gave no count of tokens.
    unpriced_calls: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Tally(*(own + theirs for own, theirs in pairs))


class Spending:
    """A run's tallies, by the id and the name of each model."""

    def __init__(self) -> None:
        self._tallies: dict[Kind, dict[tuple[str, str], Tally]] = {"spent": {}, "saved": {}}
        self._lock = threading.Lock()

    def add(self, kind: Kind, model: ModelIdentity, tally: Tally) -> None:
        subject = model.id, str(model.in_brief["name"])
        with self._lock:
            self._tallies[kind][subject] = self._tallies[kind].get(subject, Tally()) + tally

    def tallies(self, kind: Kind) -> Mapping[tuple[str, str], Tally]:
        with self._lock:
            return dict(self._tallies[kind])


def count(state: "RunState", kind: Kind, model: ModelIdentity, tokens: Tokens, calls: int) -> None:
    """Add calls or hits to this run and to those around it. `tokens` is empty if none is known."""
    # A stranger's store may say anything of its rows' tokens.
    if not (state.is_reported and all(0 <= n < math.inf for n in tokens.values())):
        return
    # The list of prices takes a third of a second to load, which is wasted with nothing to price.
    price = configured_price(model, state.run.prices) or (list_price(model) if tokens else None)
    counts = tokens.get("input_tokens", 0), tokens.get("output_tokens", 0)
    if price and (tokens or price.is_free):
        tally = Tally(*counts, dollars=price.of(tokens, calls), priced_calls=calls)
    else:
        tally = Tally(*counts, unpriced_calls=calls)
    for each in state.chain:
        each.spending.add(kind, model, tally)


def share_of_each(
    tokens: Tokens, of_task: Sequence[Entry], answers: Sequence[tuple[Entry, bytes]]
) -> Tokens:
    """Return one task's tokens for a row. A chunk's are shared out by the size of its requests."""
    size = sum(len(entry.request) for entry in of_task) / len(of_task)
    whole = sum(len(entry.request) for entry, _ in answers)
    return {name: count * size / whole for name, count in tokens.items()}


def admit(state: "RunState", model: ModelIdentity) -> None:
    """Raise unless each --max-dollars around this run lets another call to the model start."""
    for each in state.chain:
        if (limit := each.run.max_dollars) is None:
            continue
        _require_price(state, model)
        spent = each.spending.tallies("spent")
        if uncounted := [name for (_, name), tally in spent.items() if tally.unpriced_calls]:
            raise EvalcacheError(
                f"A reply of {uncounted[0]} did not count its tokens, so --max-dollars cannot tell "
                'what is spent. Ask a stream for them with `stream_options={"include_usage": '
                "True}`, or set the limit with: --max-misses N"
            )
        # The sum of many floats may fall a hair short of a limit that they reach exactly.
        if (dollars := sum(tally.dollars for tally in spent.values())) >= limit * (1 - 1e-9):
            raise EvalcacheError(
                f"The run has spent {as_dollars(dollars)}, and --max-dollars allows "
                f"{as_dollars(limit)}, so no further call starts. Its answers are stored. To go "
                "on from there, run it again."
            )


def _require_price(state: "RunState", model: ModelIdentity) -> None:
    if configured_price(model, state.run.prices) or list_price(model):
        return
    name = model.in_brief["name"]
    raise EvalcacheError(
        f"{name} has no known price, so it cannot run under --max-dollars. Give it one in "
        f'evalcache.toml: a table [prices."{name}"] with `input` and `output`, in dollars per '
        "million tokens."
    )
