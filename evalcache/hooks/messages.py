"""Every message that a process sends to its run's owner, with the type of the owner's reply.

A message is about the run that it is sent through. Only HTTP calls leave the owner waiting for a
second message: `BeginCall` hands out a ticket, and `EndCall` returns it.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from evalcache.hooks.computing import Caller
    from evalcache.hooks.credentials import Known
    from evalcache.hooks.fetch import Connection
    from evalcache.hooks.raised import Raised
    from evalcache.hooks.run import Run
    from evalcache.identity.servers import Server
    from evalcache.keys import Entry, ModelIdentity

R = TypeVar("R")
Event = dict[str, Any]


class Message(Generic[R]):
    """A question for the owner, whose reply has the type R."""

    # A process that has sent such a message waits at its exit until the answers are stored.
    brings_answers: ClassVar[bool] = False


# Runs and sessions


class PackClaim(NamedTuple):
    """What a pack says of the run that made it."""

    file: str
    receipt: str
    moved_draws: Mapping[str, int]


@dataclass
class Open(Message["Run"]):
    """Begin a run inside this one. The reply has the merged options."""

    run: Run
    replayed_packs: Sequence[PackClaim] = ()


@dataclass
class Close(Message["Ending"]):
    """End the run: store what is pending, and record what was used."""

    command: Sequence[str]
    sources: Sequence[str]
    key_variables: Sequence[str]
    has_failed: bool
    # The error that ends a session's block. Its caller sees it, so the summary leaves it out.
    raised: str


class Ending(NamedTuple):
    """The final report of a run, and the lines to print."""

    report: dict[str, Any]
    summary: list[str]


@dataclass
class WhichRun(Message["Run | None"]):
    """Ask which run a process belongs to now, given the one in which it was started."""

    process: int
    # The process whose pool it works in, if it does.
    worker_of: int | None


@dataclass
class WithoutCache(Message["Run"]):
    """Ask for a twin of the run that has its guards and its report, and caches nothing."""


@dataclass
class Flush(Message[None]):
    """Store all pending answers now."""

    # A process that leaves has its servers probed once more, while they are still there.
    is_leaving: bool = False


@dataclass
class HoldsCredentials(Message[None]):
    """Tell the owner this process's credentials, so that it keeps them out of the store."""

    known: Known


# The report


@dataclass
class Note(Message[None]):
    """Add an event of plain JSON to the run's ledger."""

    event: Event


@dataclass
class Count(Message[None]):
    """Add to the report's counts for a model and a task."""

    model: ModelIdentity
    task: Any
    counts: Mapping[str, int] = field(default_factory=dict)


@dataclass
class CountTokens(Message[None]):
    """Add what some calls have spent, or some hits saved. `tokens` is empty if nobody counted."""

    kind: Literal["spent", "saved"]
    model: ModelIdentity
    tokens: Mapping[str, float]
    calls: int


@dataclass
class MayCall(Message[None]):
    """Raise unless --max-dollars lets another call to this model start."""

    model: ModelIdentity


@dataclass
class Warn(Message[None]):
    """Tell the user now, once in the run, and put the warning in the report."""

    text: str
    in_summary: bool = True


@dataclass
class IsFirstToTell(Message[bool]):
    """Ask whether no process has printed this error yet."""

    error: str


@dataclass
class Events(Message["list[Event]"]):
    """Ask for the ledger's events that have a field."""

    having: str


@dataclass
class Report(Message["dict[str, Any]"]):
    """Ask for the report so far."""


@dataclass
class Stamp(Message["dict[str, Any]"]):
    """Ask for the receipt so far, for a harness's results. The run can then be found by it."""


# Who answers


@dataclass
class Identify(Message["ModelIdentity"]):
    """Add to a model's identity the evidence of who answers at its server.

    The owner calls back if it needs a small call to the model, to resolve an alias.
    """

    model: ModelIdentity
    server: Server
    process: int
    is_named_by_user: bool
    # A look at the server that is this many seconds old will do.
    max_age: float
    # Whether the asker can make the small call.
    can_call: bool


@dataclass
class Accepts(Message[bool]):
    """Ask whether a reply that names this snapshot may be stored as the model's."""

    model: ModelIdentity
    snapshot: str


@dataclass
class TemplateDate(Message[str]):
    """Ask for the time that a chat template prints in this run. Times are in ISO format."""

    template: str
    command: Sequence[str]
    now: str


# Requests and answers. `store` names another store than the run's own.


@dataclass
class CheckStore(Message[None]):
    """Raise whatever keeps a store from being opened."""

    store: str | None


@dataclass
class LookUp(Message["Found"]):
    """Number, read and count a list of requests, and raise whatever forbids their misses."""

    model: ModelIdentity
    entries: Sequence[Entry]
    # To "read" is to compute no misses. A "peek" is not even counted, and uses up no draws.
    purpose: Literal["answer", "read", "peek"] = "answer"
    # Which requests get their draws from the run's counter. The others keep those that they have.
    numbering: Literal["samples", "all", "none"] = "samples"
    # The places of the requests that may be computed again for --recheck, and their kind.
    recheckable: Sequence[int] = ()
    kind: str = ""
    may_hit: bool = True
    store: str | None = None


class Found(NamedTuple):
    """The reply to a lookup. Its lists follow the order of the requests."""

    # The draws that the run's counter gave, by the place of each request.
    draws: dict[int, int]
    payloads: list[bytes | None]
    rechecks: list[int]
    # In a replay, the places whose payload is no answer, but what the call's failure gave.
    failures: Sequence[int] = ()


@dataclass
class TakeDraw(Message[int]):
    """Take the first free draw among `preferred`, or else the lowest that is not `avoided`."""

    first_key: bytes
    preferred: Sequence[int] = ()
    avoided: Sequence[int] = ()


@dataclass
class GiveBack(Message[None]):
    """Free the draws of requests whose answers nobody has used."""

    model: ModelIdentity
    entries: Sequence[Entry]


@dataclass
class HasResponses(Message[bool]):
    """Ask whether any store has answers of a model to a task."""

    model: ModelIdentity
    task: Any


@dataclass
class Commit(Message["Committed"]):
    """Store the answers to misses."""

    brings_answers = True
    model: ModelIdentity
    answers: Sequence[tuple[Entry, bytes]]
    seconds_each: float
    # A caller that does not wait has its answers stored within two seconds, and adopts none.
    waits: bool
    # The model that the reply names, unless the caller has asked `Accepts` about it.
    snapshot: str | None = None
    store: str | None = None
    # What all these answers took, where their responses do not say so themselves.
    tokens: Mapping[str, float] = field(default_factory=dict)


class Committed(NamedTuple):
    """The reply to a commit."""

    # The identity that they were stored under, which a first reply may have completed.
    model: ModelIdentity
    # The payloads to use instead, as another job stored them first, by the place of each answer.
    adopted: dict[int, bytes]


@dataclass
class Put(Message["dict[int, bytes]"]):
    """Store answers that no lookup came before. The reply is as `Committed.adopted`."""

    model: ModelIdentity
    answers: Sequence[tuple[Entry, bytes]]
    migrated_from: str | None = None
    store: str | None = None


class Failure(enum.Enum):
    """What follows from a call that got no answer."""

    # The program goes on without the answer.
    FINAL = enum.auto()
    # The same, unless the request is answered later in the run.
    RETRYABLE = enum.auto()
    # Nothing went wrong: the call was redirected, or its program gave it up.
    UNCOUNTED = enum.auto()


@dataclass
class Fail(Message[None]):
    """Count misses whose calls have failed, and free their draws."""

    model: ModelIdentity
    entries: Sequence[Entry]
    store: str | None = None
    # What each call gave in place of an answer, for a replay to give again.
    payloads: Sequence[bytes | None] = ()
    kind: Failure = Failure.FINAL


# HTTP


def lists_models(url: str) -> bool:
    """Return whether a GET of this URL asks a server for its models, as a replay answers that."""
    return url.partition("?")[0].rstrip("/").endswith("/v1/models")


@dataclass
class IsModelRoute(Message[bool]):
    """Ask whether a POST to this URL may call a model in a way that can be cached."""

    url: str


@dataclass
class BeginCall(Message["Reply | Send | Pass | EndOfDryRun"]):
    """Ask what to do with a request. Of plain downloads, only a list of models is asked about."""

    method: str
    url: str
    headers: Sequence[tuple[str, str]]
    # None if the body can be read only once, or is too large to send. The latter has a digest.
    content: bytes | None
    digest: str | None
    connection: Connection
    caller: Caller
    process: int
    # The working folder, against which a relative path in the body is read.
    folder: str
    is_download: bool
    # False under --no-http.
    may_cache: bool


class Reply(NamedTuple):
    """A hit, a refusal or a replayed failure, to give the client in place of a server's reply."""

    # It is 0 if the call failed before any reply came.
    status: int
    headers: dict[str, str]
    # A stream has a piece for each event.
    pieces: list[bytes]
    # What the client must raise after the pieces, and how long the failed call took.
    error: Raised | None = None
    seconds: float = 0

    def stream(self) -> Iterator[bytes]:
        """Yield the pieces, and then raise the error if there is one."""
        yield from self.pieces
        if self.error:
            raise self.error.rebuilt()


class Send(NamedTuple):
    """A miss. The client sends it, and then gives the server's reply to `EndCall`."""

    ticket: int


@dataclass
class Pass:
    """A call that is not cached. The client sends it."""

    # What to send to the owner once the server has replied.
    afterwards: AfterOtherPost | None = None


@dataclass
class EndOfDryRun:
    """A miss in a dry run, which can count no further."""


@dataclass
class EndCall(Message[None]):
    """Give the server's reply to a miss, or as much of it as came."""

    brings_answers = True
    ticket: int
    headers: dict[str, str]
    # None if it is too large to store.
    body: bytes | None
    # Whether the client stopped reading before the reply's end.
    is_cut: bool
    # It is 0 if no reply came.
    status: int = 0
    error: Raised | None = None


@dataclass
class LacksOnlyItsClosing(Message[bool]):
    """Ask whether a stream has all of its answer, so that it is worth reading to its end."""

    ticket: int
    body: bytes


@dataclass
class AfterOtherPost(Message[None]):
    """Have a server looked at again before its next hit, as a request may have changed it."""

    origin: str
    # A digest of the request.
    mark: bytes


@dataclass
class Unhooked(Message["Pass | EndOfDryRun"]):
    """Ask whether a request or a connection that no hooked client makes may go out."""

    url: str
    is_one_request: bool


@dataclass
class OfferCourier(Message[None]):
    """Offer to send the owner's questions to servers. The owner calls back for each of them."""

    process: int
