"""One POST on its way through the cache. Each client's stub goes the same way, as does the proxy:

1. `may_call_a_model` says whether the body is worth reading. If not, `other_post` wraps the call.
2. `begin` asks the owner, and returns an Exchange. If that has a `reply`, it is the answer.
3. Else the stub sends the call, and tells the Exchange: `head`, `feed` for each part, and `end`.

An error inside `with exchange:` ends it too. The stubs know nothing of routes or keys.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError
from evalcache.hooks import courier, messages
from evalcache.hooks.asking import InThread, ask_owner, ask_owner_async, refusal
from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.run import Run
from evalcache.hooks.stopping import DRY_RUN, DryRunEnded, end_process

LARGEST_BODY = 64 << 20
# This header tells the proxy that a call has been dealt with in the process that makes it.
SEEN = "x-evalcache-seen"
_KEPT_HEADERS = ("content-type", "x-request-id", "request-id")
_LARGEST_OTHER_BODY = 1 << 20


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
    outcome = ask_owner(run, question) if question else messages.Pass()
    if isinstance(outcome, messages.EndOfDryRun):
        end_process(DryRunEnded(0), sends_sigterm=run.command_line)
    return _exchange(run, call, outcome)


async def begin_async(
    run: Run, call: Outgoing, in_thread: InThread, *, at_proxy: bool = False
) -> Exchange:
    """Do as `begin`, but let the event loop go on while the store or a server is slow."""
    if not (question := _question(run, call, at_proxy)):
        return Exchange()
    outcome = await ask_owner_async(run, question, in_thread)
    if isinstance(outcome, messages.EndOfDryRun):
        stop = functools.partial(end_process, DryRunEnded(0), sends_sigterm=run.command_line)
        if threading.current_thread() is threading.main_thread():
            stop()
        else:
            await in_thread(stop)
    return _exchange(run, call, outcome)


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
