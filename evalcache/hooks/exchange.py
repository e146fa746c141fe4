"""One POST on its way through the cache. Each client's stub goes the same way, as does the proxy:

1. `may_call_a_model` says whether the body is worth reading. If not, `other_post` wraps the call.
2. `begin` asks the owner, and returns an Exchange. If that has a `reply`, it is the answer.
3. Else the stub sends the call, and tells the Exchange: `head`, `feed` for each part, and `end`.

An error inside `with exchange:` ends it too. The stubs know nothing of routes or keys.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import hashlib
import json
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError, NoOwnerError
from evalcache.hooks import courier, messages
from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.run import Run
from evalcache.hooks.stderr import say
from evalcache.hooks.stopping import DRY_RUN, DryRunEnded, end_process

LARGEST_BODY = 64 << 20
# This header tells the proxy that a call has been dealt with in the process that makes it.
SEEN = "x-evalcache-seen"
_KEPT_HEADERS = ("content-type", "x-request-id", "request-id")
_LARGEST_OTHER_BODY = 1 << 20
# An event loop waits this long for the owner, which is enough for a hit. Then a thread takes over.
_MOMENT_SECONDS = 0.002

# Runs a function in a thread, in the way of the program's event loop.
InThread = Callable[[Callable[[], Any]], Awaitable[Any]]


class Outgoing(NamedTuple):
    """A POST, as a client is about to send it."""

    url: str
    # An edit to these headers changes the request that is sent.
    headers: MutableMapping[str, Any]
    # None if the body can be read only once.
    content: bytes | None
    # The client's proxy and certificates, for the owner's own questions to the server.
    connection: Connection


class Exchange:
    """Collects the server's reply to a miss for the owner. With no ticket, it does nothing."""

    def __init__(self, run: Run | None = None, ticket: int = 0, reply: Reply | None = None) -> None:
        self.reply = reply
        self._run, self._ticket = run, ticket
        self._headers: dict[str, str] = {}
        self._received = bytearray()

    @property
    def is_open(self) -> bool:
        return self._run is not None

    def head(self, status: int, headers: Mapping[str, str]) -> None:
        self._headers = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        if status != 200:
            self.end()

    def feed(self, data: bytes) -> None:
        if self.is_open:
            self._received += data
            if len(self._received) > LARGEST_BODY:
                self.end()

    def end(self, *, is_cut: bool = True) -> None:
        run, received, self._run, self._received = self._run, self._received, None, bytearray()
        if run:
            body = bytes(received) if len(received) <= LARGEST_BODY else None
            with contextlib.suppress(EvalcacheError):  # The reply is paid for, so it goes on.
                run.ask(messages.EndCall(self._ticket, self._headers, body, is_cut))

    def passing(self, data: bytes | None) -> bytes | None:
        """Note the next part of the reply, or with None its end."""
        if data is None:
            self.end(is_cut=False)
        else:
            self.feed(data)
        return data

    @property
    def is_worth_draining(self) -> bool:
        """A client may stop before the closing event, and then the reply would not be stored."""
        question = messages.LacksOnlyItsClosing(self._ticket, bytes(self._received))
        return bool(self._run and self._run.ask(question))

    def __enter__(self) -> None: ...

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error:
            self.end()


def may_call_a_model(run: Run, url: str) -> bool:
    return _kind_of_route(run, url) == "model"


@functools.lru_cache(maxsize=256)
def _kind_of_route(run: Run, url: str) -> str:
    try:
        return run.ask(messages.KindOfRoute(url))
    except EvalcacheError:  # With no owner to say otherwise, any POST may call a model.
        return "model"


def begin(run: Run, call: Outgoing, *, at_proxy: bool = False) -> Exchange:
    question = _question(run, call, at_proxy)
    outcome = _ask(run, question) if question else messages.Pass()
    if isinstance(outcome, messages.EndOfDryRun):
        end_process(DryRunEnded(0), sends_sigterm=run.command_line)
    return _exchange(run, call, outcome)


async def begin_async(
    run: Run, call: Outgoing, in_thread: InThread, *, at_proxy: bool = False
) -> Exchange:
    """Do as `begin`, but let the event loop go on while the store or a server is slow."""
    if not (question := _question(run, call, at_proxy)):
        return Exchange()
    try:
        asking = _askers().ask_in_turn(run, question)
    except RuntimeError:  # Once the main thread has ended, no executor takes any more work.
        return begin(run, call, at_proxy=at_proxy)
    try:
        try:
            outcome = asking.result(_MOMENT_SECONDS)
        except concurrent.futures.TimeoutError:
            outcome = await in_thread(asking.result)
    except BaseException:  # The task was cancelled, so whoever asks next must get its draw.
        asking.add_done_callback(functools.partial(_abandon, run))
        raise
    if isinstance(outcome, messages.EndOfDryRun):
        stop = functools.partial(end_process, DryRunEnded(0), sends_sigterm=run.command_line)
        if threading.current_thread() is threading.main_thread():
            stop()
        else:
            await in_thread(stop)
    return _exchange(run, call, outcome)


class _Askers:
    """The threads that wait for the owner on behalf of event loops."""

    def __init__(self) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(32, "evalcache")
        self._latest: dict[tuple[str, bytes | None], concurrent.futures.Future[Any]] = {}

    def ask_in_turn(self, run: Run, question: messages.BeginCall) -> concurrent.futures.Future[Any]:
        """Identical calls wait for each other, so that tasks get draws in the order of asking."""
        name = question.url, question.content
        earlier = self._latest.get(name)

        def ask() -> Any:
            if earlier:
                earlier.exception()
            return _ask(run, question)

        def forget(done: object) -> None:
            if self._latest.get(name) is done:
                self._latest.pop(name, None)

        asking = self._latest[name] = self._threads.submit(ask)
        asking.add_done_callback(forget)
        return asking


_askers = functools.cache(_Askers)
os.register_at_fork(after_in_child=_askers.cache_clear)


def _question(run: Run, call: Outgoing, at_proxy: bool) -> messages.BeginCall | None:
    """Return None for a call that passes without a word to the owner."""
    url, connection, who = call.url, call.connection, caller()
    is_untouched = who in (Caller.MODEL, Caller.EVALCACHE)
    if (upstream := run.behind_proxies(url)) != url:
        url, connection = upstream, Connection()
        if run.http or is_untouched or who is Caller.PROCESS_OF_MODEL:
            call.headers[SEEN] = "1"
    if is_untouched or not (run.http or at_proxy):
        return None
    is_too_large = len(call.content or b"") > LARGEST_BODY
    return messages.BeginCall(
        url,
        [(f"{name}", value) for name, value in call.headers.items()],
        None if is_too_large else call.content,
        is_too_large,
        courier.for_owner(run, url, connection),
        who,
        os.getpid(),
        _working_folder(),
    )


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted, so no relative path names a file.
        return os.devnull


def _ask(run: Run, question: messages.BeginCall) -> Any:
    try:
        outcome = run.ask(question)
        if not isinstance(outcome, messages.Pass):
            run.note_versions()
    except NoOwnerError as error:
        if not run.guard:
            _say_once(f"WARNING: {error} Its calls are sent, and not cached.")
            return messages.Pass()
        _say_once(f"ERROR: {error} Under {run.guard}, it refuses every POST.")
        return refusal(str(error))
    except EvalcacheError as error:
        return refusal(str(error))
    return outcome


_say_once = functools.cache(say)


def _exchange(run: Run, call: Outgoing, outcome: Any) -> Exchange:
    if isinstance(outcome, messages.Send):
        if "accept-encoding" not in call.headers.get(
            "authorization", ""
        ):  # AWS may have signed that header.
            call.headers["accept-encoding"] = "identity"
        return Exchange(run, outcome.ticket)
    if isinstance(outcome, messages.EndOfDryRun):
        return Exchange(reply=refusal(DRY_RUN))
    return Exchange(reply=outcome if isinstance(outcome, Reply) else None)


def _abandon(run: Run, asking: concurrent.futures.Future[Any]) -> None:
    if not asking.exception() and isinstance(outcome := asking.result(), messages.Send):
        Exchange(run, outcome.ticket).end()


def refusal(text: str) -> Reply:
    """Return an error as an API would send it. A client would retry an exception of ours."""
    details = {"message": f"evalcache: {text}", "type": "invalid_request_error", "code": 400}
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    return Reply(400, headers, [json.dumps({"type": "error", "error": details}).encode()])


@contextlib.contextmanager
def other_post(run: Run | None, url: str, body: Any) -> Iterator[None]:
    """Wrap a POST that calls no model. It may change one, as when it loads other weights."""
    if not (run and _may_change_a_model(run, url)):
        yield
        return
    run.ask(messages.BeforeOtherPost(url))
    try:
        yield
    finally:
        run.ask(messages.AfterOtherPost(url, _body_or_digest(body)))


@contextlib.asynccontextmanager
async def other_post_async(
    run: Run | None, url: str, body: Any, in_thread: InThread
) -> AsyncIterator[None]:
    if not (run and _may_change_a_model(run, url)):
        yield
        return
    await in_thread(functools.partial(run.ask, messages.BeforeOtherPost(url)))
    try:
        yield
    finally:
        run.ask(messages.AfterOtherPost(url, _body_or_digest(body)))


def _may_change_a_model(run: Run, url: str) -> bool:
    is_programs = caller() in (Caller.PROGRAM, Caller.UNKNOWN_THREAD)
    return is_programs and not run.off and _kind_of_route(run, url) == "other"


def _body_or_digest(body: Any) -> bytes | str | None:
    if type(body) not in (bytes, str):
        return None
    if len(body) <= _LARGEST_OTHER_BODY:
        return body  # type: ignore[no-any-return]
    data = body.encode(errors="replace") if isinstance(body, str) else body
    return hashlib.sha256(data).hexdigest()
