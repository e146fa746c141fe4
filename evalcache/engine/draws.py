"""Numbers identical requests that arrive in no fixed order."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping


@dataclasses.dataclass
class _Pile:
    # The draw that was stored for each asker.
    owned: Mapping[Hashable, int]
    taken: set[int] = dataclasses.field(default_factory=set)


class Draws:
    """One evaluation's draws. Each asker gets back its own, or else the first that is free.

    By arrival alone, two samples with one prompt would swap answers from run to run.
    """

    def __init__(self) -> None:
        self._piles: dict[bytes, _Pile] = {}

    def take(
        self, request: bytes, asker: Hashable, find_owners: Callable[[], Mapping[Hashable, int]]
    ) -> int:
        if request not in self._piles:
            self._piles[request] = _Pile(find_owners())
        pile = self._piles[request]
        draw = pile.owned.get(asker)
        if draw is None or draw in pile.taken:
            draw = next(itertools.filterfalse(pile.taken.__contains__, itertools.count()))
        pile.taken.add(draw)
        return draw

    def give_back(self, request: bytes, draw: int) -> None:
        self._piles[request].taken.discard(draw)
