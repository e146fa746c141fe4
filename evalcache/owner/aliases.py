"""Learns, once in a run, which model a name stands for: the one that its replies name."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from evalcache.identity.hosted import is_same_name
from evalcache.identity.served import ServerFingerprint

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

# Makes one small call, and returns the model that its reply names, or None if the call failed.
SmallCall = Callable[[], str | None]


class Resolver:
    """Resolves one name at one address.

    A snapshot is "" if replies name no model, and None while that is not known. Where a method
    takes `last`, it is what an earlier run found, if that could still hold.
    """

    def __init__(self, state: "RunState", name: str) -> None:
        self._state, self._name = state, name
        # What a reply in this run has named.
        self.snapshot: str | None = None
        self._has_called = self._saw_expected_model = self._saw_other_model = False
        self._deciding = threading.Lock()

    @property
    def has_failed(self) -> bool:
        """Whether the small call was made, and still no reply has named the model."""
        return self.snapshot is None and self._has_called

    def is_alias(self, snapshot: str | None) -> bool:
        """Return whether the next run must resolve the name again."""
        # If no reply at all names what was expected, the name has come to mean something else.
        has_moved = self._saw_other_model and not self._saw_expected_model
        return has_moved or bool(snapshot and not is_same_name(snapshot, self._name))

    def expected(self, last: ServerFingerprint | None) -> str | None:
        """Return the snapshot that replies will name, as far as that is known without a call."""
        if self.snapshot is None and last and (self._state.run.dry_run or not last.is_alias):
            return last.snapshot
        return self.snapshot

    def resolve(self, small_call: SmallCall) -> None:
        """Make the small call, unless this run has made it."""
        if not self._has_called:
            self._decide(snapshot := small_call())
            self._has_called = True
            self._state.note({"alias_call": {"name": self._name, "snapshot": snapshot}})

    def _decide(self, snapshot: str | None) -> str | None:
        with self._deciding:
            if self.snapshot is None:
                self.snapshot = snapshot
            return self.snapshot

    def accepts(self, snapshot: str, last: ServerFingerprint | None) -> bool:
        """Return whether a reply that names this model is from the one that the run is asking.

        If nothing was expected, this first reply decides.
        """
        expected = self._decide(self.expected(last) or snapshot)
        if not (snapshot and expected) or is_same_name(snapshot, expected):
            self._saw_expected_model = True
            return True
        self._saw_other_model = True
        self._state.warn(
            f"A reply for {self._name} came from {snapshot:.100}, and not from {expected:.100}. "
            "It was passed on and filed under that model, and the scores may mix the two."
        )
        return False
