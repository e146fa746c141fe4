"""Numbers identical requests that arrive in no fixed order."""

import dataclasses
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import structs

from evalcache.adapters.client.responses import with_draw
from evalcache.adapters.client.single import SingleLookup
from evalcache.canonical import decode, digest
from evalcache.hooks.messages import LookUp, TakeDraw
from evalcache.hooks.run import Run
from evalcache.keys import Entry, ModelIdentity, Request, redrawn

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
class _DrawsOfRequest:
    stored: Mapping[int, Asker]
    by_sample: dict[tuple[Any, ...], list[int]]
    # Draws whose askers are no longer in the data.
    spare: list[int]
    # The draws that this evaluation has taken of a greedy request. The owner counts sampled ones.
    taken: set[int] = dataclasses.field(default_factory=set)


class Draws:
    """One evaluation's draws. An asker gets back its own, else a spare one, else a new one.

    A sampled response is never handed out twice in a run, so a later evaluation gets other ones.

    By arrival alone, two samples with one prompt would swap answers from run to run, and a
    sample that is retried on its own would get the answer of its twin.
    """

    def __init__(self) -> None:
        self._by_request: dict[bytes, _DrawsOfRequest] = {}
        self._evaluations: dict[tuple[str, str], int] = {}
        self._lock = threading.Lock()

    def evaluation(self, run: Run, model: ModelIdentity, request: Request) -> int:
        """Return how many of the run's evaluations asked this model for this task before.

        Where there is no evidence, an earlier one must not answer a later one.
        """
        if (subject := (model.id, request.task)) not in self._evaluations:
            key = bytes.fromhex(digest("evaluation", list(subject)))
            self._evaluations[subject] = run.ask(TakeDraw(key))
        return self._evaluations[subject]

    def take(
        self,
        run: Run,
        model: ModelIdentity,
        first: Entry,
        asker: Asker,
        is_in_data: Callable[[Asker], bool],
    ) -> Entry:
        """`first` is the request as draw 0."""
        with self._lock:
            if first.key not in self._by_request:
                stored, by_sample = _stored_askers(run, model, first), defaultdict(list)
                for draw, stored_asker in stored.items():
                    by_sample[stored_asker[:3]].append(draw)
                spare = [
                    draw for draw, stored_asker in stored.items() if not is_in_data(stored_asker)
                ]
                self._by_request[first.key] = _DrawsOfRequest(stored, by_sample, spare)
            draws = self._by_request[first.key]
            preferred = _preferred(draws, asker)
            if first.is_sampled:
                draw = run.ask(TakeDraw(first.key, preferred, list(draws.stored)))
                return with_draw(model, first, draw)
            new = itertools.filterfalse(draws.stored.__contains__, itertools.count())
            draw = next(n for n in itertools.chain(preferred, new) if n not in draws.taken)
            draws.taken.add(draw)
            return redrawn(model.id, first, draw)

    def give_back(self, first_key: bytes, request: SingleLookup) -> None:
        """Free a request's draw for whoever asks the same next."""
        self._by_request[first_key].taken.discard(request.entry.draw)
        if request.entry.is_counted:
            request.give_back()


def _preferred(draws: _DrawsOfRequest, asker: Asker) -> list[int]:
    own = sorted(draws.by_sample.get(asker[:3], ()), key=lambda draw: draws.stored[draw] != asker)
    moved = [draw for draw in draws.spare if draws.stored[draw].content == asker.content]
    return [*own, *moved, *draws.spare]


def _stored_askers(run: Run, model: ModelIdentity, first: Entry) -> dict[int, Asker]:
    askers: dict[int, Asker] = {}
    first = structs.replace(first, is_lone=True, is_counted=first.is_sampled)
    for start in itertools.count(0, _WIDEST_GAP):
        entries = [redrawn(model.id, first, start + n) for n in range(_WIDEST_GAP)]
        payloads = run.ask(LookUp(model, entries, "peek", numbering="none")).payloads
        if not any(payloads):
            break
        askers |= {
            start + n: Asker(**decode(data)[ASKER]) for n, data in enumerate(payloads) if data
        }
    return askers
