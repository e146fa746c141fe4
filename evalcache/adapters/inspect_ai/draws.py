"""Numbers identical requests that arrive in no fixed order."""

import dataclasses
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evalcache.canonical import decode, digest
from evalcache.engine.cache import Cache
from evalcache.engine.draws import Draws as RunDraws
from evalcache.keys import Entry, ModelIdentity, Request, redrawn
from evalcache.run.state import Run

ASKER = "asked_by"
# Failed calls and `rm` leave gaps between a request's stored draws.
_WIDEST_GAP = 8


class Asker(NamedTuple):
    """Who asks, alike in every run. It is stored with the response."""

    sample: Any
    # A digest of the sample, which tells whether its id still means the same row.
    content: str
    # How often it has asked this before, in this branch of its work.
    repeat: int
    branch: str


@dataclasses.dataclass
class _Pile:
    stored: Mapping[int, Asker]
    by_sample: dict[tuple[Any, ...], list[int]]
    # Draws whose askers are no longer in the data.
    spare: list[int]
    taken: set[int] = dataclasses.field(default_factory=set)


class Draws:
    """One evaluation's draws. An asker gets back its own, else a spare one, else a new one.

    By arrival alone, two samples with one prompt would swap answers from run to run, and a
    sample that is retried on its own would get the answer of its twin.
    """

    def __init__(self) -> None:
        self._piles: dict[bytes, _Pile] = {}
        self._evaluations: dict[tuple[str, str], int] = {}
        self._lock = threading.Lock()

    def evaluation(self, run: Run, model: ModelIdentity, request: Request) -> int:
        """Return how many of the run's evaluations asked this model for this task before.

        Where there is no evidence, an earlier one must not answer a later one.
        """
        if (subject := (model.id, request.task)) not in self._evaluations:
            key = bytes.fromhex(digest("evaluation", list(subject)))
            self._evaluations[subject] = run.held(RunDraws).take(key)
        return self._evaluations[subject]

    def take(
        self,
        cache: Cache,
        model: ModelIdentity,
        first: Entry,
        asker: Asker,
        is_in_data: Callable[[Asker], bool],
    ) -> Entry:
        """`first` is the request as draw 0."""
        with self._lock:
            if first.key not in self._piles:
                stored, by_sample = _stored_askers(cache, model, first), defaultdict(list)
                for draw, owner in stored.items():
                    by_sample[owner[:3]].append(draw)
                spare = [draw for draw, owner in stored.items() if not is_in_data(owner)]
                self._piles[first.key] = _Pile(stored, by_sample, spare)
            return redrawn(model.id, first, self._next(self._piles[first.key], asker))

    @staticmethod
    def _next(pile: _Pile, asker: Asker) -> int:
        own = sorted(pile.by_sample.get(asker[:3], ()), key=lambda n: pile.stored[n] != asker)
        moved = (draw for draw in pile.spare if pile.stored[draw].content == asker.content)
        new = itertools.filterfalse(pile.stored.__contains__, itertools.count())
        wanted = itertools.chain(own, moved, pile.spare, new)
        draw = next(itertools.filterfalse(pile.taken.__contains__, wanted))
        pile.taken.add(draw)
        return draw

    def give_back(self, request: bytes, draw: int) -> None:
        self._piles[request].taken.discard(draw)


def _stored_askers(cache: Cache, model: ModelIdentity, first: Entry) -> dict[int, Asker]:
    askers: dict[int, Asker] = {}
    for start in itertools.count(0, _WIDEST_GAP):
        entries = [redrawn(model.id, first, start + n) for n in range(_WIDEST_GAP)]
        if not (found := cache.lookup(model, entries, alone=True)):
            break
        askers |= {e.draw: Asker(**decode(found[e.key])[ASKER]) for e in entries if e.key in found}
    return askers
