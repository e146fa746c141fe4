"""Numbers identical requests that arrive in no fixed order."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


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

    def take(
        self,
        request: bytes,
        asker: Asker,
        find_stored: Callable[[], Mapping[int, Asker]],
        is_in_data: Callable[[Asker], bool],
    ) -> int:
        if request not in self._piles:
            stored, by_sample = find_stored(), defaultdict(list)
            for draw, owner in stored.items():
                by_sample[owner[:3]].append(draw)
            spare = [draw for draw, owner in stored.items() if not is_in_data(owner)]
            self._piles[request] = _Pile(stored, by_sample, spare)
        pile = self._piles[request]
        own = sorted(pile.by_sample.get(asker[:3], ()), key=lambda n: pile.stored[n] != asker)
        moved = (draw for draw in pile.spare if pile.stored[draw].content == asker.content)
        new = itertools.filterfalse(pile.stored.__contains__, itertools.count())
        wanted = itertools.chain(own, moved, pile.spare, new)
        draw = next(itertools.filterfalse(pile.taken.__contains__, wanted))
        pile.taken.add(draw)
        return draw

    def give_back(self, request: bytes, draw: int) -> None:
        self._piles[request].taken.discard(draw)
