"""All that the owner keeps for one run or session."""

import dataclasses
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from evalcache.errors import EvalcacheError
from evalcache.hooks.messages import Commit, Event, PackClaim
from evalcache.hooks.run import Run
from evalcache.hooks.stderr import say
from evalcache.identity.checkpoints import file_digests_for
from evalcache.identity.files import FileDigests
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity
from evalcache.owner.draws import Draws
from evalcache.owner.failures import FailureCounter, RecordedFailures
from evalcache.owner.ledger import Ledger
from evalcache.owner.spending import Spending
from evalcache.owner.watch import ServerWatch
from evalcache.store.files import Files
from evalcache.store.layout import open_existing_store, open_store
from evalcache.terminal import plural

if TYPE_CHECKING:
    from evalcache.identity.listeners import Listener
    from evalcache.owner.cache import Cache
    from evalcache.owner.guard_proxy import GuardProxy
    from evalcache.owner.http.requests import Endpoint


@dataclasses.dataclass
class Shared:
    """What a run has in common with all the sessions inside it."""

    began: float = dataclasses.field(default_factory=time.time)
    # By a server's address, digests of the run's own POSTs that may have changed it.
    posts: defaultdict[str, bytearray] = dataclasses.field(
        default_factory=lambda: defaultdict(bytearray)
    )
    # The addresses of the servers that have said what they serve.
    disclosing_origins: set[str] = dataclasses.field(default_factory=set)
    # By a server's address, the socket that listens there, if it is on this machine.
    listeners: dict[Hashable, "Listener | None"] = dataclasses.field(default_factory=dict)
    # By the name of a server's note, digests of the models that the run has met there.
    models_met: defaultdict[str, set[str]] = dataclasses.field(
        default_factory=lambda: defaultdict(set)
    )
    # Sessions that replay may use the samples that the run has used, but not each other's.
    draws_of_replays: Draws = dataclasses.field(default_factory=Draws)
    failures: FailureCounter = dataclasses.field(default_factory=FailureCounter)
    # The errors that have been printed.
    told: set[str] = dataclasses.field(default_factory=set)
    # The run and the sessions that are open.
    members: list["RunState"] = dataclasses.field(default_factory=list)


class RunState:
    """One open run or session. What it notes and counts also goes to the runs around it."""

    def __init__(
        self,
        run: Run,
        parent: "RunState | None",
        draws: Draws,
        packs: Sequence[PackClaim] = (),
        *,
        is_reported: bool = True,
        is_detached: bool = False,
    ) -> None:
        self.run, self.draws, self.packs = run, draws, packs
        # False where nobody will read a report, so that no ledger grows.
        self.is_reported = is_reported
        # Whether the run's real counter is out of reach, so that no stored sample may be used.
        self.is_detached: bool = is_detached or bool(parent and parent.is_detached)
        self.shared: Shared = parent.shared if parent else Shared()
        # This run and those around it. Each of them counts what this one does.
        self.chain: list[RunState] = [self, *(parent.chain if parent else ())]
        self.ledger = Ledger()
        self.has_ended = False
        self.guard_proxy: GuardProxy | None = None
        self.spending = Spending()
        self.misses_spent = 0
        # By model id and kind of request, how many hits have been picked for --recheck.
        self._rechecked = Counter[tuple[str, str]]()
        # The first error that an HTTP call was refused with. All later calls get it too.
        self.refusal: str | None = None
        self.template_date: str | None = None
        # By model id, whether the stores have rows that are keyed with no evidence of a server.
        self.rows_by_name_alone: dict[tuple[str, ...], bool] = {}
        self.endpoints: dict[tuple[Any, ...], Endpoint] = {}
        self.twin_without_cache: Run | None = None
        # Answers whose replies named no model. They wait until another reply has named it.
        self.unnamed_answers: list[Commit] = []
        self._recorded_failures: RecordedFailures | None = None
        self._stores: dict[str, list[Files]] = {}
        self._caches: dict[str, Cache] = {}
        self._watches: dict[Server, ServerWatch] = {}
        self._warned: set[str] = set()
        self._lock: threading.RLock = parent._lock if parent else threading.RLock()

    @property
    def digests(self) -> FileDigests:
        return file_digests_for(self.run)

    def stores(self, location: str | None = None) -> list[Files]:
        """Return the store that is written, and then those that are only read."""
        if (location := location or self.run.store) not in self._stores:
            sources = [at for at in self.run.sources if at != location]
            others = (open_existing_store(at, "--from") for at in sources)
            self._stores.setdefault(
                location, [] if self.run.off else [open_store(location), *others]
            )
        return self._stores[location]

    def cache(self, location: str | None = None) -> "Cache":
        """Return the run's view of its own store, or of another that a script has opened."""
        if (location := location or self.run.store) not in self._caches:
            from evalcache.owner.cache import Cache

            self._caches.setdefault(location, Cache(self, location))
            self.note({"store": location})
        return self._caches[location]

    def recorded_failures(self) -> RecordedFailures:
        """Return the failures to replay. The sessions inside one replay share them."""
        packs = self.run.replayed_packs
        outermost = [s for s in self.chain if s.run.replay and s.run.replayed_packs == packs][-1]
        with self._lock:
            if not outermost._recorded_failures:
                stores = self.stores()
                of_packs = [files for files in stores if files.location in packs]
                outermost._recorded_failures = RecordedFailures(of_packs, stores)
            return outermost._recorded_failures

    def watch(self, server: Server) -> ServerWatch:
        """Return what the run knows of one model at a server."""
        if server not in self._watches:
            self._watches.setdefault(server, ServerWatch(self, server))
        return self._watches[server]

    def flush(self, *, probes_again: bool = False, is_last: bool = False) -> None:
        """Store all that is pending. After the last try, what is left goes to a rescue store."""
        for cache in list(self._caches.values()):
            cache.flush(is_last=is_last)
        if probes_again:
            for watch in list(self._watches.values()):
                watch.probe_again()

    def spend(self, misses: int) -> None:
        """Count misses against each --max-misses around them, and raise if one has no room."""
        with self._lock:
            for state in self.chain:
                state.misses_spent += misses
                if (limit := state.run.max_misses) is not None and state.misses_spent > limit:
                    self.note({"over_budget": True})
                    raise EvalcacheError(
                        f"The run has {plural(state.misses_spent, 'miss')} so far, and "
                        f"--max-misses allows {limit:,}. It stopped before paying for more. "
                        "To see why they missed, run: evalcache explain"
                    )

    def take_rechecks(self, allowance: tuple[str, str], wanted: int, *, is_used: bool) -> int:
        """Return how many of these hits --recheck has room for, and count them if `is_used`."""
        with self._lock:
            count = min(wanted, max(0, self.run.recheck - self._rechecked[allowance]))
            if is_used:
                self._rechecked[allowance] += count
        return count

    def warn(self, text: str, *, in_summary: bool = True) -> None:
        """Print a warning and put it into the report, once in the run."""
        if self._is_new(text, self._warned):
            say(f"WARNING: {text}")
            self.note({"warning": text, "in_summary": in_summary})

    def is_first_to_tell(self, error: str) -> bool:
        return self._is_new(error, self.shared.told)

    def note(self, event: Event) -> None:
        for ledger in self.ledgers():
            ledger.note(event)

    def count(
        self,
        model: ModelIdentity,
        task: Any,
        counts: Mapping[str, int],
        saved: Mapping[str, float] = {},
    ) -> None:
        """Add to the report's counts for a model and a task."""
        for ledger in self.ledgers():
            ledger.count(model, task, counts, saved)

    def count_call(self, kind: str, host: str, path: str, *, is_shown: bool) -> None:
        for ledger in self.ledgers():
            ledger.count_call(kind, host, path, is_shown=is_shown)

    def use(self, folder: str, uses: Collection[bytes], instead_of: Collection[bytes] = ()) -> None:
        for ledger in self.ledgers():
            ledger.use(folder, uses, instead_of)

    def ledgers(self) -> list[Ledger]:
        """Return the ledgers of this run and of those around it."""
        return [state.ledger for state in self.chain if state.is_reported]

    def _is_new(self, text: str, seen: set[str]) -> bool:
        with self._lock:
            is_new = text not in seen
            seen.add(text)
        return is_new
