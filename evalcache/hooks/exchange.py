"""One request on its way through the cache. Each client's stub, and the proxy, goes this way:

1. `needs_body` says whether a body that is not in memory is worth reading.
2. `begin` asks the owner, and returns an Exchange. If that has a `reply`, it is the answer.
3. Else the stub adds the `added_headers`, and sends the request inside `with exchange.sending()`.
4. It tells the Exchange of the server's reply: `head`, `feed` for each part, and `end`. If
   `has_error_status`, it reads the reply at once, as a client may retry and never read it.

An error inside `with exchange:` ends it too. The stubs know nothing of routes or keys.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError
from evalcache.hooks import courier, credentials, messages
from evalcache.hooks.asking import InThread, ask_owner, ask_owner_async, refusal
from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.raised import Raised
from evalcache.hooks.run import Run
from evalcache.hooks.stopping import DRY_RUN, DryRunEnded, end_process

LARGEST_BODY = 64 << 20
# This header tells the proxy that a call has been dealt with in the process that makes it.
SEEN = "x-evalcache-seen"
DOWNLOAD_METHODS = ("GET", "HEAD", "OPTIONS")
_KEPT_HEADERS = (
    "content-type", "request-id", "x-request-id", "x-amzn-requestid", "x-amzn-bedrock-content-type",
    "x-amzn-bedrock-input-token-count", "x-amzn-bedrock-output-token-count", "location",
    "x-amzn-errortype",
)  # fmt: skip
_LARGEST_OTHER_BODY = 1 << 20
_SLACK_SECONDS = 5
# These are learned from any request. The owner learns the other credentials of a model call.
_CREDENTIAL_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")

_is_sending: ContextVar[bool] = ContextVar("evalcache_is_sending", default=False)
# The misses that event loops are sending, and the requests whose end the owner may not have heard.
_in_flight: weakref.WeakSet[Exchange] = weakref.WeakSet()
_unheard: set[int] = set()
_MOST_UNHEARD = 1000
os.register_at_fork(after_in_child=_in_flight.clear)


class Outgoing(NamedTuple):
    """A request, as a client is about to send it."""

    method: str
    url: str
    headers: Iterable[tuple[Any, Any]]
    # None if the body can be read only once.
    content: bytes | None
    # The client's proxy and certificates, for the owner's own questions to the server.
    connection: Connection


class Exchange:
    """What a client must do about one request. With no outcome, it just sends it."""

    def __init__(self, run: Run | None = None, outcome: Any = None) -> None:
        self.reply = outcome if isinstance(outcome, Reply) else None
        self.added_headers: dict[str, str] = {}
        self._run = run
        self._ticket = outcome.ticket if isinstance(outcome, messages.Send) else None
        self._afterwards = outcome.afterwards if isinstance(outcome, messages.Pass) else None
        self._status = 0
        # A hash of the request, if an event loop has made it.
        self.async_request_hash: int | None = None
        self._headers: dict[str, str] = {}
        self._received = bytearray()

    @property
    def is_open(self) -> bool:
        """Whether the owner is waiting for the server's reply."""
        return self._ticket is not None

    @property
    def has_error_status(self) -> bool:
        return self.is_open and self._status != 200

    @contextlib.contextmanager
    def sending(self) -> Iterator[None]:
        """Mark the client's connections as those of a request that has been checked."""
        token = _is_sending.set(True)
        try:
            with self:
                yield
        finally:
            _is_sending.reset(token)

    def head(self, status: int, headers: Mapping[str, str]) -> None:
        """Note the status and the headers of the server's reply."""
        if self.is_open:
            self._status = status
            self._headers = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        else:
            self.end()

    def feed(self, data: bytes) -> None:
        """Note the next part of the reply's body."""
        if self.is_open:
            self._received += data
            if len(self._received) > LARGEST_BODY:
                self.end()

    def end(self, *, is_cut: bool = True, error: BaseException | None = None) -> None:
        """Give the owner what has come of the reply. Only the first call counts."""
        last: messages.Message[None] | None = self._afterwards
        if self._ticket is not None:
            body = bytes(self._received) if len(self._received) <= LARGEST_BODY else None
            raised = Raised.of(error) if error and not isinstance(error, GeneratorExit) else None
            last = messages.EndCall(self._ticket, self._headers, body, is_cut, self._status, raised)
        self._ticket, self._afterwards, self._received = None, None, bytearray()
        _in_flight.discard(self)
        if not (self._run and last):
            return
        with contextlib.suppress(EvalcacheError):  # The reply is paid for, so it goes on.
            # An event loop has other calls to see to. The last of them waits for the owner.
            if self.async_request_hash is not None and _in_flight and len(_unheard) < _MOST_UNHEARD:
                _unheard.add(self.async_request_hash)
                self._run.tell(last)
            else:
                _unheard.clear()
                self._run.ask(last)

    def record_whole(self, data: bytes) -> bytes:
        """Note a body that has been read to its end, and return it."""
        self.feed(data)
        self.end(is_cut=False)
        return data

    def record(self, data: bytes | None) -> bytes | None:
        """Note the next part of the reply, or with None its end."""
        if data is None:
            self.end(is_cut=False)
        else:
            self.feed(data)
        return data

    @property
    def is_worth_draining(self) -> bool:
        """A client may stop before the closing event, and then the reply would not be stored."""
        if not self._run or self._ticket is None:
            return False
        return self._run.ask(messages.LacksOnlyItsClosing(self._ticket, bytes(self._received)))

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.end(error=error)


def is_sending() -> bool:
    """Return whether this code runs for a hooked client, whose request may go out."""
    return _is_sending.get()


def needs_body(run: Run | None, method: str, url: str) -> bool:
    return bool(run and method == "POST" and _is_model_route(run, url))


@functools.lru_cache(maxsize=256)
def _is_model_route(run: Run, url: str) -> bool:
    try:
        return run.ask(messages.IsModelRoute(url))
    except EvalcacheError:  # With no owner, nothing is cached, and the next message says so.
        return False


def begin(run: Run | None, call: Outgoing, *, at_proxy: bool = False) -> Exchange:
    """Ask the owner about a request. In a replay, raise what its recorded call raised."""
    if not run:
        return Exchange()
    question, added = _question(run, call, at_proxy)
    outcome = question and ask_owner(run, question)
    if isinstance(outcome, messages.EndOfDryRun):
        end_process(DryRunEnded(0), sends_sigterm=run.command_line)
    if isinstance(outcome, Reply) and outcome.error and not outcome.status:
        raise outcome.error.rebuilt()
    return _exchange(run, question, outcome, added)


async def begin_async(
    run: Run | None, call: Outgoing, in_thread: InThread, *, at_proxy: bool = False
) -> Exchange:
    """Do as `begin`, but let the event loop go on while the store or a server is slow."""
    if not run:
        return Exchange()
    question, added = _question(run, call, at_proxy)
    name = hash((call.url, call.content))
    if name in _unheard:  # If the same request has just failed, this one must get its draw.
        run.wait_until_heard()
    outcome = question and await ask_owner_async(run, question, in_thread)
    if isinstance(outcome, messages.EndOfDryRun):
        stop = functools.partial(end_process, DryRunEnded(0), sends_sigterm=run.command_line)
        if threading.current_thread() is threading.main_thread():
            stop()
        else:
            await in_thread(stop)
    if isinstance(outcome, Reply) and outcome.error and outcome.error.is_cancellation:
        # The recorded run gave this call up, so the replay must wait until it does the same.
        give_up_at = time.monotonic() + 2 * outcome.seconds + _SLACK_SECONDS
        while time.monotonic() < give_up_at:
            await in_thread(functools.partial(time.sleep, 0.02))
        outcome = refusal("The recorded run cancelled this call, so there is no reply to it.")
    if isinstance(outcome, Reply) and outcome.error and not outcome.status:
        raise outcome.error.rebuilt()
    exchange = _exchange(run, question, outcome, added)
    if exchange.is_open:
        exchange.async_request_hash = name
        _in_flight.add(exchange)
    return exchange


def _question(
    run: Run, call: Outgoing, at_proxy: bool
) -> tuple[messages.BeginCall | None, dict[str, str]]:
    """Return what to ask the owner, if anything, and the headers that the request must get."""
    headers = [(_as_text(name), _as_text(value)) for name, value in call.headers]
    for name, value in headers:
        if name.lower() in _CREDENTIAL_HEADERS:
            credentials.learn(value)
    who, url = caller(), run.behind_proxies(call.url)
    is_to_proxy, is_exempt = url != call.url, who in (Caller.MODEL, Caller.EVALCACHE)
    if is_to_proxy and not (run.http or is_exempt):
        return None, {}  # The proxy will deal with it.
    added = {SEEN: "1"} if is_to_proxy else {}
    if is_exempt:
        return None, added
    if is_to_proxy:  # Its Host header names our own proxy.
        headers = [header for header in headers if header[0].lower() != "host"]
    may_cache = run.http or at_proxy
    is_download = call.method in DOWNLOAD_METHODS and call.content == b""
    is_download = is_download and all(name.lower() != "upgrade" for name, _ in headers)
    if is_download and not (may_cache and call.method == "GET" and messages.lists_models(url)):
        return None, added
    content, size = call.content, len(call.content or b"")
    largest = LARGEST_BODY if needs_body(run, call.method, call.url) else _LARGEST_OTHER_BODY
    question = messages.BeginCall(
        call.method,
        url,
        headers,
        content if size <= largest else None,
        hashlib.sha256(content).hexdigest() if content and size > largest else None,
        courier.for_owner(run, url, Connection() if is_to_proxy else call.connection),
        who,
        os.getpid(),
        _working_folder(),
        is_download,
        may_cache,
    )
    return question, added


def _as_text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else f"{value}"


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted, so no relative path names a file.
        return os.devnull


def _exchange(
    run: Run, question: messages.BeginCall | None, outcome: Any, added: dict[str, str]
) -> Exchange:
    is_stopped = isinstance(outcome, messages.EndOfDryRun)
    exchange = Exchange(run, refusal(DRY_RUN) if is_stopped else outcome)
    exchange.added_headers = added
    if question and exchange.is_open:
        # If AWS has signed Accept-Encoding, changing it would break the signature.
        logins = (value for name, value in question.headers if name.lower() == "authorization")
        if not any("accept-encoding" in value for value in logins):
            added["accept-encoding"] = "identity"
    return exchange
