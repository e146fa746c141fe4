"""A request that comes on its own, perhaps built from the answer to the last."""

import time
from collections.abc import Callable
from typing import Any, Literal

from msgspec import structs

from evalcache.adapters.client import recheck
from evalcache.adapters.client.meter import count_hits
from evalcache.adapters.client.responses import encoded, with_draw
from evalcache.canonical import decode
from evalcache.hooks import messages
from evalcache.hooks.run import Run
from evalcache.keys import Entry, ModelIdentity
from evalcache.tokens import Tokens


class SingleLookup:
    """The cache lookup for one request. Then `answer` or `fail` a miss, or `compare` a recheck.

    Its answer is used before it is stored, so it cannot give way to that of a job which stores
    the same key first.
    """

    def __init__(
        self,
        run: Run,
        model: ModelIdentity,
        entry: Entry,
        *,
        numbering: Literal["all", "none"],
        may_hit: bool = True,
    ) -> None:
        self.run, self.model = run, model
        recheckable = [0] if run.recheck and not entry.is_sampled else []
        entry = structs.replace(entry, is_lone=True)
        found = run.ask(
            messages.LookUp(
                model, [entry], numbering=numbering, recheckable=recheckable, may_hit=may_hit
            )
        )
        self.entry = with_draw(model, entry, found.draws[0]) if found.draws else entry
        [payload] = found.payloads
        found_value = decode(payload) if payload else None
        # The answer, if it is a hit, and in a replay what the call's recorded failure gave.
        self.stored: Any = None if found.failures else found_value
        self.recorded_failure: Any = found_value if found.failures else None
        count_hits(run, model, [self.stored])
        self.is_recheck = bool(found.rechecks)
        self._sent = time.monotonic()

    @property
    def seconds(self) -> float:
        """How long ago the request was looked up."""
        return time.monotonic() - self._sent

    def answer(self, response: Any, snapshot: str = "") -> None:
        """Store the answer, under the model that its reply names as `snapshot`, if it names one."""
        if payload := encoded(self.run, self.model, response)[0]:
            answers = [(self.entry, payload)]
            self.run.ask(messages.Commit(self.model, answers, self.seconds, False, snapshot))

    def count_spent(self, tokens: Tokens, *, was_billed: bool) -> None:
        """Count a call, stored or not. One that names no tokens counts only if it was billed."""
        if tokens or was_billed:
            self.run.ask(messages.CountTokens("spent", self.model, tokens, 1))

    def fail(self, failure: Any, kind: messages.Failure) -> None:
        """Free the draw of a miss. A replay gets `failure`, or misses if that is None."""
        payload = None if failure is None else encoded(self.run, self.model, failure)[0]
        self.run.ask(messages.Fail(self.model, [self.entry], None, [payload], kind))

    def give_back(self) -> None:
        """Free the request's draw for whoever asks the same next."""
        self.run.ask(messages.GiveBack(self.model, [self.entry]))

    def compare(self, fresh: Any, compared_fields: Callable[[Any], Any]) -> None:
        """Finish a recheck. `fresh` is None if its call failed."""
        pairs = (
            []
            if fresh is None
            else [(self.entry, compared_fields(self.stored), compared_fields(fresh))]
        )
        recheck.conclude(self.run, self.model, pairs, failures=fresh is None)
