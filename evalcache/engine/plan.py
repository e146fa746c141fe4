"""One list of requests on its way through the cache."""

import contextlib
import dataclasses
import operator
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from evalcache.canonical import decode, hasher
from evalcache.engine import recheck, served
from evalcache.engine.allocation import gc_paused
from evalcache.engine.cache import Cache
from evalcache.engine.computing import computing
from evalcache.engine.draws import Draws
from evalcache.engine.ranks import ALONE, Ranks
from evalcache.engine.savings import tokens_in
from evalcache.errors import CopiesError, EvalcacheError, ResponseError
from evalcache.keys import Entry, ModelIdentity, describe_request, entry_key, redrawn
from evalcache.run.state import Run
from evalcache.run.terminal import plural, say

T = TypeVar("T")

_FEWEST_COPIES = 8


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the engine must know about one kind of response."""

    kind: str = ""
    failed: Callable[[Any], bool] = lambda response: response is None
    is_deterministic: Callable[[int], bool] = lambda index: False
    # The part of a response that a recheck compares.
    essence: Callable[[Any], Any] = lambda response: response
    is_sampled: Callable[[int], bool] = lambda index: False
    # Given a failure, returns the other model that it is a good answer of, with that answer.
    of_other_model: Callable[[Any], tuple[str, Any] | None] = lambda response: None


class Plan:
    """Looks requests up when made. Then: `start`, `commit` each chunk of `pending`, `results`.

    With several ranks, all of them must make the same calls. Only the leader opens the store.
    """

    def __init__(
        self,
        run: Run,
        model: ModelIdentity,
        make_entries: Callable[[], list[Entry]],
        rules: Rules,
        *,
        ranks: Ranks = ALONE,
        store: str | None = None,
        linked: Collection[int] = (),
    ) -> None:
        """`linked` holds the index of each request that only points at some of its content."""
        self.run, self.model, self.ranks = run, model, ranks
        self._linked = linked
        self.entries: list[Entry] = []
        self._rules, self._store = rules, store
        self._computed: dict[int, Any] = {}
        self._found: dict[bytes, bytes] = {}
        self._first_samples: dict[bytes, list[bytes | None]] = {}
        self._seconds = 0.0

        def key_requests() -> bytes:
            with gc_paused():
                self.entries = make_entries()
            keys = [entry.key for entry in self.entries] if ranks.size > 1 else []
            return hasher("plan").update(b"".join(keys)).digest() if keys else b""

        if len(set(ranks.each(key_requests))) > 1:
            raise EvalcacheError(
                "The ranks of this run hold different requests, so their answers would be mixed "
                "up. Give every rank the same data, order and seeds."
            )
        if not run.off and (linked or served.lacks_evidence(model)):
            self._key_again(ranks.lead(self._unused_draws))
        self._payloads, self.rechecks = ranks.lead(self._look_up)
        self.misses = [index for index, payload in enumerate(self._payloads) if payload is None]

    @property
    def pending(self) -> list[int]:
        """Rechecks come first, so that a swapped model's answers are not stored."""
        return self.rechecks + self.misses

    @property
    def salt(self) -> bytes | None:
        """For the new seeds that a partly cached run needs, or None if nothing hit."""
        is_partial = 0 < len(self.misses) < len(self.entries)
        return (
            b"".join(self.entries[index].key for index in self.misses[:64]) if is_partial else None
        )

    def start(self) -> None:
        """Count the requests, and raise now whatever would stop the misses from being stored."""
        if not self.ranks.is_leader:
            self.run.note({"follower": True})
        self.ranks.lead(self._start)

    @contextlib.contextmanager
    def lending(self, requests: list[T]) -> Iterator[list[T]]:
        """Yields a copy of a chunk for the model. If it reorders that, no answer has an owner."""
        start = time.monotonic()
        with computing():
            yield (copy := requests.copy())
        self._seconds = time.monotonic() - start
        if len(copy) != len(requests) or not all(map(operator.is_, copy, requests)):
            raise ResponseError(
                "The model changed the list of requests that it was given, so its responses cannot "
                "be matched up, and none was stored. Make it work on a copy, and answer in order."
            )

    def commit(self, indices: Sequence[int], reply: Callable[[], Sequence[Any]]) -> None:
        """Take the values that `reply` gives for one chunk, and store all but failures."""
        with gc_paused():
            self._computed |= self.ranks.lead(lambda: self._settle(indices, reply()))

    def results(self, build: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """One response for each request, in order. A fresh one is as it would be read back."""
        with gc_paused():
            hits = {i: decode(payload) for i, payload in enumerate(self._payloads) if payload}
            if self.ranks.is_leader and (tokens := tokens_in(hits.values())):
                self.run.note({"saved": tokens})
            hits |= self._computed
            if self.ranks.is_leader and any(entry.draw for entry in self.entries):
                good = (
                    i for i in hits if self._rules.is_sampled(i) and not self._rules.failed(hits[i])
                )
                self._cache.note_samples(self.model, ((self.entries[i], hits[i]) for i in good))
            return [build(hits[index]) for index in range(len(self._payloads))]

    @property
    def _cache(self) -> Cache:
        return Cache.of(self.run, self._store)

    def _by_model(self, indices: Iterable[int]) -> list[tuple[ModelIdentity, list[int]]]:
        """Split requests by the identity that they are stored under."""
        plain: list[int] = []
        linked: list[int] = []
        for index in indices:
            (linked if index in self._linked else plain).append(index)
        groups = [(self.model, plain)] if plain or not linked else []
        return [*groups, (served.with_links(self.run, self.model), linked)] if linked else groups

    def _unused_draws(self) -> list[int]:
        """Without evidence, not even an earlier evaluation of this run may answer a later one."""
        draws = [entry.draw for entry in self.entries]
        for model, indices in self._by_model(range(len(draws))):
            if served.lacks_evidence(model):
                for index in indices:
                    first = entry_key(model.id, self.entries[index].request, 0)
                    draws[index] = self.run.held(Draws).take(first)
        return draws

    def _key_again(self, draws: Sequence[int]) -> None:
        for model, indices in self._by_model(range(len(draws))):
            for index in indices:
                self.entries[index] = redrawn(model.id, self.entries[index], draws[index])

    def _look_up(self) -> tuple[list[bytes | None], list[int]]:
        with gc_paused():
            for model, indices in self._by_model(range(len(self.entries))):
                self._found |= self._cache.lookup(model, [self.entries[i] for i in indices])
        payloads = [self._found.get(entry.key) for entry in self.entries]
        if not self.run.recheck or self.run.dry_run:
            return payloads, []
        hits = {
            i: e
            for i, e in enumerate(self.entries)
            if payloads[i] and self._rules.is_deterministic(i)
        }
        return payloads, recheck.choose(self._cache, self.model, self._rules.kind, hits)

    def _start(self) -> None:
        cache = self._cache
        cache.rechecked[self.model.id, self._rules.kind] += len(self.rechecks)
        for model, indices in self._by_model(range(len(self.entries))):
            cache.admit(model, [self.entries[index] for index in indices], self._found)
        if (
            self.misses
            and not self.run.dry_run
            and (reused := len(self.entries) - len(self.misses))
        ):
            say(f"reusing {plural(reused, 'response')}, computing {len(self.misses):,}")

    def _settle(self, indices: Sequence[int], values: Sequence[Any]) -> dict[int, Any]:
        if len(values) != len(indices):
            raise ResponseError(
                f"{self.model.name} returned {plural(len(values), 'response')} for "
                f"{plural(len(indices), 'request')}. They cannot be matched up, so none was "
                "stored. Make it return one for each request, in order."
            )
        if not all(map(self._rules.failed, values)):
            self._complete_identity()
        cache, entries = self._cache, self.entries
        settled = dict(zip(indices, values, strict=True))
        failed: set[int] = set()
        answers: dict[bytes, bytes] = {}
        for index, value in settled.items():
            payload, settled[index] = cache.encode(self.model, value)
            if self._rules.failed(settled[index]):
                failed.add(index)
            elif payload:
                answers[entries[index].key] = payload
        if self._payloads[indices[0]] is not None:
            self._compare({i: settled[i] for i in indices if i not in failed}, bool(failed))
            return {}
        self._refuse_copies([entries[index] for index in indices], answers)
        for model, members in self._by_model(indices):
            unanswered = [index for index in members if index in failed]
            lost = [i for i in unanswered if not self._file_elsewhere(model, i, settled[i])]
            cache.fail(model, [entries[index] for index in lost])
            good = [entries[index] for index in members if entries[index].key in answers]
            earlier = cache.commit(model, answers, good, seconds=self._seconds / len(indices))
            for index in members:
                if entries[index].key in earlier:
                    settled[index] = decode(earlier[entries[index].key])
        return settled

    def _file_elsewhere(self, model: ModelIdentity, index: int, failure: Any) -> bool:
        """If a failure is the answer of another model, store it under that one."""
        if not (found := self._rules.of_other_model(failure)):
            return False
        other = served.other_model(self.run, model, found[0])
        entry = redrawn(other.id, self.entries[index], self.entries[index].draw)
        if payload := self._cache.encode(other, found[1])[0]:
            self._cache.commit(other, {entry.key: payload}, [entry], wait=False)
        return True

    def _complete_identity(self) -> None:
        """The first reply to a name that is new to the store says which model it stands for."""
        if (complete := served.after_reply(self.run, self.model)) is not self.model:
            if self._linked:  # The report must learn their identity too.
                served.after_reply(self.run, served.with_links(self.run, self.model))
            self.model = complete
            self._key_again([entry.draw for entry in self.entries])

    def _refuse_copies(self, entries: list[Entry], answers: dict[bytes, bytes]) -> None:
        """Many repeats of one request take several calls, and a model may seed each alike."""
        samples = defaultdict(list)
        for entry in entries if any(entry.draw >= _FEWEST_COPIES - 1 for entry in entries) else ():
            samples[entry.request].append(answers.get(entry.key))
        for request, new in samples.items():
            old = self._first_samples.setdefault(request, new)
            shared = new[: len(old)]
            unusual = len(shared) - max(Counter(shared).values())
            if old is not new and shared == old[: len(new)] and unusual >= _FEWEST_COPIES // 2:
                del self._first_samples[request]
                raise CopiesError(
                    f"{self.model.name} repeated its samples of {describe_request(request)}, "
                    "so it seeds each call alike. They were not stored. Make it seed once, or "
                    "start afresh with: --checkpoint-every 0 --model-version NAME",
                    request,
                )

    def _compare(self, fresh: dict[int, Any], failures: bool) -> None:
        essence = self._rules.essence
        compared = [
            (self.entries[i], essence(decode(self._payloads[i] or b"")), essence(value))
            for i, value in fresh.items()
        ]
        recheck.conclude(self._cache, self.model, compared, failures=failures)
