"""A request that comes on its own, perhaps built from the answer to the last."""

import time
from collections.abc import Callable
from typing import Any

from evalcache.canonical import decode
from evalcache.engine import recheck, served
from evalcache.engine.cache import Cache
from evalcache.engine.savings import tokens_in
from evalcache.keys import Entry, ModelIdentity, redrawn


class Single:
    """The cache lookup for one request. Then `answer` or `fail` a miss, or `compare` a recheck.

    Its answer is used before it is stored, so it cannot give way to that of a job which stores
    the same key first.
    """

    def __init__(
        self,
        cache: Cache,
        model: ModelIdentity,
        entry: Entry,
        *,
        is_deterministic: bool,
        found: dict[bytes, bytes] | None = None,
    ) -> None:
        self.cache, self.model, self.entry = cache, model, entry
        found = found or cache.lookup(model, [entry], alone=True)
        payload = found.get(entry.key)
        self.stored: Any = decode(payload) if payload else None
        cache.admit(model, [entry], found, tokens=tokens_in([self.stored]))
        self._is_sampled = not is_deterministic
        self._note_sample(self.stored)
        self._sent = time.monotonic()
        # Nobody knows what comes later, so borrowed hits have an allowance of their own.
        kind = "borrowed" * (entry.key in cache.borrowed)
        self.is_recheck = bool(
            payload
            and is_deterministic
            and cache.run.recheck
            and not cache.run.dry_run
            and recheck.choose(cache, model, kind, {0: entry})
        )
        cache.rechecked[model.id, kind] += self.is_recheck

    def answer(self, response: Any, snapshot: str = "") -> None:
        """Store the answer, under the model that its reply names as `snapshot`, if it names one."""
        run, seconds = self.cache.run, time.monotonic() - self._sent
        if served.accepts(run, self.model, snapshot):
            self.model = served.after_reply(run, self.model)
        else:
            self.model = served.other_model(run, self.model, snapshot)
        self.entry = redrawn(self.model.id, self.entry, self.entry.draw)
        self._note_sample(response)
        if payload := self.cache.encode(self.model, response)[0]:
            answers = {self.entry.key: payload}
            self.cache.commit(self.model, answers, [self.entry], wait=False, seconds=seconds)

    def fail(self) -> None:
        self.cache.fail(self.model, [self.entry])

    def compare(self, fresh: Any, essence: Callable[[Any], Any]) -> None:
        """Finish a recheck. `fresh` is None if its call failed."""
        pairs = [] if fresh is None else [(self.entry, essence(self.stored), essence(fresh))]
        recheck.conclude(self.cache, self.model, pairs, failures=fresh is None)

    def _note_sample(self, response: Any) -> None:
        if self._is_sampled and response and "delegated" not in response:
            self.cache.note_samples(self.model, [(self.entry, response)])
