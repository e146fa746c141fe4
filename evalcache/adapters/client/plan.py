"""One list of requests on its way through the cache."""

import contextlib
import dataclasses
import operator
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from evalcache.adapters.client import recheck
from evalcache.adapters.client.meter import Meter, count_hits
from evalcache.adapters.client.ranks import ALONE, Ranks
from evalcache.adapters.client.responses import encoded, with_draw
from evalcache.canonical import decode, hasher
from evalcache.errors import CopiesError, EvalcacheError, ResponseError
from evalcache.hooks import messages
from evalcache.hooks.computing import computing
from evalcache.hooks.run import Run
from evalcache.hooks.stderr import say
from evalcache.identity.served import with_links
from evalcache.keys import Entry, ModelIdentity, as_sample, describe_request, redrawn
from evalcache.terminal import plural

T = TypeVar("T")

_FEWEST_COPIES = 8


@dataclasses.dataclass(frozen=True)
class Rules:
    """What a plan must know about one kind of response."""

    kind: str = ""
    failed: Callable[[Any], bool] = lambda response: response is None
    is_deterministic: Callable[[int], bool] = lambda index: False
    # The part of a response that a recheck compares.
    compared_fields: Callable[[Any], Any] = lambda response: response
    is_sampled: Callable[[int], bool] = lambda index: False
    # If another snapshot wrote this failed response, this returns its name and the answer.
    of_other_model: Callable[[Any], tuple[str, Any] | None] = lambda response: None


class Plan:
    """The cache lookup for a list of requests. Compute the `pending` ones, and `commit` them.

    With several ranks, all of them must make the same calls. Only the leader speaks to the owner.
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
        purpose: Literal["answer", "peek"] = "answer",
        has_named_draws: bool = False,
    ) -> None:
        """`linked` holds the index of each request with a link, whose target may change unseen."""
        self.run, self.model, self.ranks = run, model, ranks
        self.meter = Meter(run, model)
        self.entries: list[Entry] = []
        self._rules, self._store, self._linked = rules, store, linked
        # The identities that answers are stored under, by whether their requests are linked.
        self._stored_as = {False: model, True: with_links(run, model) if linked else model}
        self._computed: dict[int, Any] = {}
        self._first_samples: dict[bytes, list[bytes | None]] = {}
        self._clock_started = 0.0
        self._settling = threading.Lock()

        if len(set(ranks.each(lambda: self._key_requests(make_entries)))) > 1:
            raise EvalcacheError(
                "The ranks of this run hold different requests, so their answers would be mixed "
                "up. Give every rank the same data, order and seeds."
            )
        if not ranks.is_leader:
            run.note({"follower": True})
        found = ranks.lead(lambda: self._look_up(purpose, has_named_draws))
        self._payloads, self.rechecks = found.payloads, found.rechecks
        self.misses = [index for index, payload in enumerate(self._payloads) if payload is None]
        self._was_asked_before = any(self.entries[i].draw != n for i, n in found.draws.items())
        # The requests whose draws this plan has taken from the counter, and not given back.
        self._held_draws = set(found.draws).difference(found.failures) if ranks.is_leader else set()
        self._asked_as = dict(self._stored_as)
        for index, draw in found.draws.items():
            model = self._asked_as[index in linked]
            self.entries[index] = with_draw(model, self.entries[index], draw)
        reused = len(self.entries) - len(self.misses)
        if self.misses and reused and ranks.is_leader and purpose == "answer" and not run.dry_run:
            say(f"reusing {plural(reused, 'response')}, computing {len(self.misses):,}")

    @property
    def pending(self) -> list[int]:
        """Rechecks come first, so that a swapped model's answers are not stored."""
        return self.rechecks + self.misses

    @property
    def needs_new_seeds(self) -> bool:
        """Whether a seeded model, left to itself, would repeat samples that it has given before."""
        is_partial = len(self.misses) < len(self.entries)
        return is_partial or self._was_asked_before or self.run.is_later_repeat

    @property
    def salt(self) -> bytes | None:
        """What to derive such new seeds from, or None if there is no need."""
        if not (self.misses and self.needs_new_seeds):
            return None
        return b"".join(self.entries[index].key for index in self.misses[:64])

    @contextlib.contextmanager
    def calling_model(self, requests: list[T]) -> Iterator[list[T]]:
        """Yield a copy of a chunk for the model. If it reorders that, no answer can be matched."""
        self._clock_started = time.monotonic()
        try:
            if self.run.has_dollar_budget:
                self.ranks.lead(self.meter.require_budget)
            with computing():
                yield (copy := requests.copy())
        except Exception:
            # No answer of this plan will reach its caller, so a retry may have the stored ones.
            for is_linked, indices in self._by_links(self._held_draws):
                entries = [self.entries[index] for index in indices]
                self.run.ask(messages.GiveBack(self._asked_as[is_linked], entries))
            self._held_draws.clear()
            raise
        if len(copy) != len(requests) or not all(map(operator.is_, copy, requests)):
            raise ResponseError(
                "The model changed the list of requests that it was given, so its responses cannot "
                "be matched up, and none was stored. Make it work on a copy, and answer in order."
            )

    def commit(self, indices: Sequence[int], reply: Callable[[], Sequence[Any]]) -> None:
        """Take the values that `reply` gives for one chunk, and store all but failures."""
        self._computed |= self.ranks.lead(lambda: self._settle(indices, reply(), waits=True))

    def commit_one(self, index: int, value: Any) -> None:
        """Hand an API's reply to the owner as it arrives, from any thread of a lone process."""
        with self._settling:
            self._computed |= self._settle([index], [value], waits=False)

    def results(self, build: Callable[[Any], Any] = lambda value: value) -> list[Any]:
        """Return one response for each request, in order. A new one is as it would be read back."""
        hits = {i: decode(payload) for i, payload in enumerate(self._payloads) if payload}
        if self.ranks.is_leader:
            count_hits(self.run, self.model, hits.values())
        hits |= self._computed
        return [build(hits[index]) for index in range(len(self._payloads))]

    def _key_requests(self, make_entries: Callable[[], list[Entry]]) -> bytes:
        """Return a digest of the keys, by which ranks can tell that they hold the same."""
        self.entries = entries = make_entries()
        keys = [entry.key for entry in entries] if self.ranks.size > 1 else []
        for index in self._linked:
            entries[index] = redrawn(self._stored_as[True].id, entries[index], entries[index].draw)
        for index in filter(self._rules.is_sampled, range(len(entries))):
            model = self._stored_as[index in self._linked]
            entries[index] = as_sample(model.id, entries[index], self.run.repeat)
        return hasher("plan").update(b"".join(keys)).digest() if keys else b""

    def _by_links(self, indices: Iterable[int]) -> list[tuple[bool, list[int]]]:
        """Split requests by whether they are linked, which decides their model's identity."""
        if not self._linked:
            return [(False, members)] if (members := list(indices)) else []
        groups = defaultdict(list)
        for index in indices:
            groups[index in self._linked].append(index)
        return sorted(groups.items())

    def _look_up(self, purpose: Literal["answer", "peek"], has_named_draws: bool) -> messages.Found:
        run, rules = self.run, self._rules
        failures: list[int] = []
        everything = messages.Found({}, [None] * len(self.entries), [], failures)
        run.note_versions()
        for is_linked, indices in self._by_links(range(len(self.entries))):
            places = enumerate(indices if run.recheck else [])
            asked = messages.LookUp(
                self._stored_as[is_linked],
                [self.entries[index] for index in indices],
                purpose,
                numbering="none" if has_named_draws else "samples",
                recheckable=[at for at, index in places if rules.is_deterministic(index)],
                kind=rules.kind,
                store=self._store,
            )
            found = run.ask(asked)
            everything.draws.update({indices[at]: draw for at, draw in found.draws.items()})
            failures.extend(indices[at] for at in found.failures)
            everything.rechecks.extend(indices[at] for at in found.rechecks)
            for index, payload in zip(indices, found.payloads, strict=True):
                everything.payloads[index] = payload
        return everything

    def _settle(
        self, indices: Sequence[int], values: Sequence[Any], *, waits: bool
    ) -> dict[int, Any]:
        if len(values) != len(indices):
            raise ResponseError(
                f"{self.model.name} returned {plural(len(values), 'response')} for "
                f"{plural(len(indices), 'request')}. They cannot be matched up, so none was "
                "stored. Make it return one for each request, in order."
            )
        started, self._clock_started = self._clock_started, time.monotonic()
        seconds_each = (self._clock_started - started) / len(indices)
        settled = dict(zip(indices, values, strict=True))
        failed: set[int] = set()
        payloads: dict[int, bytes] = {}
        for index, value in settled.items():
            payload, settled[index] = encoded(self.run, self.model, value)
            if self._rules.failed(settled[index]):
                failed.add(index)
            elif payload:
                payloads[index] = payload
        tokens = self.meter.settle(settled.values(), len(indices) - len(failed))
        if self._payloads[indices[0]] is not None:
            self._compare({i: settled[i] for i in indices if i not in failed}, bool(failed))
            return {}
        self._refuse_copies(indices, payloads)
        for is_linked, members in self._by_links(indices):
            if good := [index for index in members if index in payloads]:
                answers = [(self.entries[index], payloads[index]) for index in good]
                model, store = self._stored_as[is_linked], self._store
                share = {name: n * len(good) / len(payloads) for name, n in tokens.items()}
                done = self.run.ask(
                    messages.Commit(model, answers, seconds_each, waits, store=store, tokens=share)
                )
                self._stored_as[is_linked] = done.model
                settled |= {good[at]: decode(payload) for at, payload in done.adopted.items()}
            self._fail(is_linked, {index: settled[index] for index in members if index in failed})
        return settled

    def _fail(self, is_linked: bool, failures: dict[int, Any]) -> None:
        """Count failed calls. One that is the answer of another model is stored under that one."""
        model, lost = self._asked_as[is_linked], []
        payloads = []
        for index, failure in failures.items():
            if not (other := self._rules.of_other_model(failure)):
                lost.append(self.entries[index])
                payloads.append(encoded(self.run, model, failure)[0])
                self._held_draws.discard(index)
            elif payload := encoded(self.run, model, other[1])[0]:
                answers = [(self.entries[index], payload)]
                self.run.ask(messages.Commit(model, answers, 0, False, other[0], self._store))
        if lost:
            self.run.ask(messages.Fail(model, lost, self._store, payloads))

    def _refuse_copies(self, indices: Sequence[int], payloads: dict[int, bytes]) -> None:
        """Raise if a later chunk gives the same varied samples of a request as the first did.

        That happens when a model resets its seed for each call.
        """
        if all(self.entries[index].draw < _FEWEST_COPIES - 1 for index in indices):
            return
        samples = defaultdict(list)
        for index in indices:
            samples[self.entries[index].request].append(payloads.get(index))
        for request, new in samples.items():
            old = self._first_samples.setdefault(request, new)
            shared = new[: len(old)]
            unlike_the_commonest = len(shared) - max(Counter(shared).values())
            if (
                old is not new
                and shared == old[: len(new)]
                and unlike_the_commonest >= _FEWEST_COPIES // 2
            ):
                del self._first_samples[request]
                raise CopiesError(
                    f"{self.model.name} repeated its samples of {describe_request(request)}, "
                    "so it seeds each call alike. They were not stored. Make it seed once, or "
                    "start afresh with: --checkpoint-every 0 --model-version NAME",
                    request,
                )

    def _compare(self, fresh: dict[int, Any], failures: bool) -> None:
        compared_fields = self._rules.compared_fields
        compared = [
            (
                self.entries[i],
                compared_fields(decode(self._payloads[i] or b"")),
                compared_fields(value),
            )
            for i, value in fresh.items()
        ]
        recheck.conclude(self.run, self.model, compared, failures=failures, store=self._store)
