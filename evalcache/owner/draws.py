"""The one counter that numbers a run's identical requests, so that no sample is used twice."""

import threading
from collections.abc import Iterable, Mapping

# A huge `draw=` would need a huge bit mask. The counter never gets that far, so it is not tracked.
_LAST_TRACKED = 1 << 20


class Draws:
    """The draws that are taken. A request is named by the key of its draw 0."""

    def __init__(self, moved: Mapping[bytes, int] = {}) -> None:
        # For each request, a number whose bit n is set if draw n is taken.
        self._taken: dict[bytes, int] = {}
        # The keys of the samples that this run has paid for.
        self.answered: set[bytes] = set()
        # By the key that was asked for, the draw under which an answer that lost a race is stored.
        self.moved = dict(moved)
        self._lock = threading.RLock()

    def take(
        self, request: bytes, preferred: Iterable[int] = (), avoided: Iterable[int] = ()
    ) -> int:
        """Take the first free draw among `preferred`, or else the lowest that is not `avoided`."""
        with self._lock:
            taken = self._taken.get(request, 0)
            draw = next((each for each in preferred if not taken >> each & 1), None)
            if draw is None:
                closed = taken | sum(1 << each for each in set(avoided))
                draw = (~closed & (closed + 1)).bit_length() - 1  # This is its lowest clear bit.
            self.mark(request, draw)
            return draw

    def mark(self, request: bytes, draw: int) -> bool:
        """Take this very draw. Return whether it was free."""
        with self._lock:
            taken = self._taken.get(request, 0)
            if draw <= max(_LAST_TRACKED, taken.bit_length()):
                self._taken[request] = taken | 1 << draw
            return not taken >> draw & 1

    def give_back(self, request: bytes, draw: int) -> None:
        """Free a draw for whoever asks the same next."""
        with self._lock:
            if self._taken.get(request, 0) >> draw & 1:
                self._taken[request] ^= 1 << draw

    def copy(self) -> "Draws":
        """Return a counter that goes on from here, and leaves this one as it is."""
        twin = Draws(self.moved)
        with self._lock:
            twin._taken, twin.answered = dict(self._taken), set(self.answered)
        return twin
