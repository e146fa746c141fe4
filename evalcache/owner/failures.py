"""Counts a run's failed calls, records what they gave, and gives that again in a replay.

A failure is never reused by an ordinary run, which asks again. But a run that went on without an
answer can only be replayed if that call fails again in the same way.
"""

import dataclasses
import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from evalcache.canonical import hasher
from evalcache.hooks.messages import Fail, Failure
from evalcache.identity.served import LINKS_RUN, SERVER
from evalcache.keys import Entry, ModelIdentity, without_credential_values
from evalcache.store import failures, layout
from evalcache.store.failures import FailedCall
from evalcache.store.files import Files

if TYPE_CHECKING:
    from evalcache.owner.state import RunState


@dataclasses.dataclass
class _Counted:
    """A call that counts as failed, until it turns out to have been retried."""

    call: FailedCall
    state: "RunState"
    model: ModelIdentity
    task: str
    # Whether a later answer to the same request and draw is taken for its retry.
    may_be_retried: bool

    def count_as_retried(self) -> None:
        self.call.is_final = False
        self.state.count(self.model, self.task, {"failed": -1})
        self.state.note({"retried": 1})


class FailureCounter:
    """Tells the failures that may have moved a score from those that a retry has mended."""

    def __init__(self) -> None:
        self._by_request: dict[bytes, list[_Counted]] = {}
        self._lock = threading.Lock()

    def add(self, state: "RunState", given: Fail) -> None:
        """Count failed calls, and put them into the run's record."""
        model, is_final = given.model, given.kind is not Failure.UNCOUNTED
        payloads = given.payloads or [None] * len(given.entries)
        for entry, payload in zip(given.entries, payloads, strict=True):
            folder = layout.partition_folder(model.id, entry.task)
            masked = without_credential_values(payload or b"")
            call = FailedCall(request_name(model, entry), entry.draw, folder, masked, is_final)
            _note(state, model, entry, call)
            if is_final and state.is_reported:
                counted = _Counted(call, state, model, entry.task, given.kind is Failure.RETRYABLE)
                with self._lock:
                    self._by_request.setdefault(call.request, []).append(counted)

    def note_retry(self, model: ModelIdentity, entry: Entry, *, is_replayed: bool) -> None:
        """Take back the request's last failure, as its client says that it is trying again.

        If `is_replayed`, a replay repeats the failed attempt. Else it gives only the last outcome.
        """
        name = request_name(model, structs.replace(entry, is_lone=True))
        with self._lock:
            if earlier := self._by_request.get(name):
                counted = earlier.pop()
                counted.count_as_retried()
                if not is_replayed:
                    counted.call.payload = b""

    def note_answer(self, model: ModelIdentity, entry: Entry) -> None:
        """Take back the failures whose place this answer fills."""
        if not self._by_request:
            return
        with self._lock:
            earlier = self._by_request.get(request_name(model, entry), [])
            for counted in earlier[:]:
                if counted.may_be_retried and counted.call.draw == entry.draw:
                    earlier.remove(counted)
                    counted.count_as_retried()


class Repeated(NamedTuple):
    """A failure that a replay meets again."""

    payload: bytes
    # Whether the recorded run gave the draw to a later call. If not, the replay must skip it too.
    frees_draw: bool


class RecordedFailures:
    """The failures that a replay can give again. Each is given once. Hold `lock` to use it."""

    def __init__(self, packs: Sequence[Files], stores: Sequence[Files]) -> None:
        calls = (call for pack in packs for call in failures.read(pack, failures.IN_PACK))
        self._of_packs = failures.by_request(calls)
        self._stores = [] if packs else stores
        self.lock = threading.RLock()

    def give(
        self, state: "RunState", model: ModelIdentity, entry: Entry, *, is_stored: bool
    ) -> Repeated | None:
        """Return the failure that this request must meet, if there is one.

        A pack's run is followed exactly, even if the store has the answer by now. From a store,
        any run may be meant, so a failure only stands in for an answer that is missing.
        """
        if is_stored and not self._of_packs:
            return None
        name = request_name(model, entry)
        calls = self._of_packs.get(name) or self._of_stores.get(name, [])
        of_draw = [call for call in calls if call.draw == entry.draw]
        # If the answer is missing and this draw never failed, a failure of another stands in.
        if not (due := of_draw if is_stored else of_draw or calls[:]):
            return None
        calls.remove(due[0])
        _note(state, model, entry, due[0])
        return Repeated(due[0].payload, frees_draw=is_stored or len(due) > 1)

    @functools.cached_property
    def _of_stores(self) -> dict[bytes, list[FailedCall]]:
        found: dict[bytes, list[FailedCall]] = {}
        for files in reversed(self._stores):
            found |= failures.of_latest_runs(files)
        return found


def request_name(model: ModelIdentity, entry: Entry) -> bytes:
    """Name a request without the evidence about its server, which a failed call may not give."""
    keyed = {k: v for k, v in model.keyed.items() if not k.startswith(SERVER) and k != LINKS_RUN}
    described = ModelIdentity(model.name, keyed, {}, verified=False)
    # Two of Inspect's samples may ask the same, and each must meet only its own failure.
    place = entry.clues[4:] if entry.is_lone else b""
    return hasher("failure").update(described.id.encode() + place).update(entry.request).digest()


def _note(state: "RunState", model: ModelIdentity, entry: Entry, call: FailedCall) -> None:
    state.count(model, entry.task, {"failed": int(call.is_final)})
    for ledger in state.ledgers():
        ledger.add_failure(entry.key, call)
