"""One HTTP call on its way through the cache. Each client's stub, and the proxy, goes the same way:

1. `begin` gives an Exchange, or None for a call that passes untouched.
2. `quick_hit` waits for nothing, and `look_up` may block. If one gives a Reply, that is the answer.
3. Else the stub sends the call, and tells the Exchange: `head`, `feed` for each part, and `end`.

An error inside `with exchange:` ends it too.
"""

import contextlib
import dataclasses
import gzip
import json
import threading
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

from evalcache.adapters.http import replies, requests, routes
from evalcache.adapters.links import links_in
from evalcache.engine.cache import Cache
from evalcache.engine.computing import is_computing
from evalcache.engine.draws import Draws
from evalcache.engine.served import with_links
from evalcache.engine.single import Single
from evalcache.engine.stopping import end_dry_run_from, spend
from evalcache.errors import EvalcacheError, ReplayMissError
from evalcache.identity.servers import Connection, LookFailed, Server
from evalcache.keys import Entry, make_entry, redrawn
from evalcache.run.state import Run

LARGEST_BODY = 64 << 20
# Tells the proxy that a call has been dealt with in the process that makes it.
SEEN = "x-evalcache-seen"
_KEPT_HEADERS = ("content-type", "x-request-id", "request-id")
_TOO_LARGE = f"is larger than {LARGEST_BODY >> 20} MiB"
_SMALL_CALL_SECONDS = 120


class Outgoing(NamedTuple):
    """A POST, as a client is about to send it."""

    url: str
    # An edit to these headers changes the request that is sent.
    headers: MutableMapping[str, Any]
    # None if the body can be read only once.
    content: bytes | None
    # Gives the client's proxy and certificates, for evalcache's own questions to the server.
    connection: Callable[[], Connection]


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    pieces: list[bytes]


class Exchange:
    """As it stands, one that is answered before it begins."""

    def __init__(self, reply: Reply | None) -> None:
        self._reply = reply

    def quick_hit(self) -> Reply | None:
        return self._reply

    def look_up(self) -> Reply | None:
        return None

    def head(self, status: int, headers: Mapping[str, str]) -> None: ...

    def feed(self, data: bytes) -> None: ...

    def end(self, *, is_cut: bool = True) -> None: ...

    def passing(self, data: bytes | None) -> bytes | None:
        """Note the next part of the reply, or with None its end."""
        if data is None:
            self.end(is_cut=False)
        else:
            self.feed(data)
        return data

    def __enter__(self) -> None: ...

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if error:
            self.end()

    @property
    def is_worth_draining(self) -> bool:
        """A client may stop at the last word, and the reply is whole only a moment later."""
        return False


def begin(run: Run, call: Outgoing) -> Exchange | None:
    is_ours = not is_computing()
    if (upstream := run.behind_proxies(call.url)) != call.url:
        call = call._replace(url=upstream, connection=Connection)
        if run.http or not is_ours:
            call.headers[SEEN] = "1"
    return begin_at(run, call) if run.http and is_ours else None


def begin_at(run: Run, call: Outgoing) -> Exchange | None:
    url, headers, content, _ = call
    path, _, query = url.partition("#")[0].partition("?")
    found = routes.find_route(path)
    if routes.is_of_an_uncached_route(path):
        return _uncached(run, "on a route that evalcache does not know")
    # Read once, as httpx goes through them all for each name.
    given = list(headers.items())
    first_of = {name.lower(): value for name, value in reversed(given)}
    if content is None or first_of.get("content-encoding"):
        return _uncached(run, "whose body is streamed or compressed") if found else None
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    if not isinstance(body, dict):
        return None
    if routes.changes_the_server(path, body):
        return _uncached(run, "that changes state on the server, such as a batch or a conversation")
    if not (found and routes.is_model_call(*found, body)):
        return None
    if len(content) > LARGEST_BODY:
        return _uncached(run, f"whose body {_TOO_LARGE}")
    route, match = found
    try:
        host = None if SEEN in first_of else first_of.get("host")
        endpoint = requests.Endpoint.of(run, route, match, body, host)
        links = links_in(body)
        request = requests.to_request(route, match, query, given, body, links.files)
        first = make_entry(endpoint.named.id, request)
        return _ModelCall(run, call, route, body, endpoint, first, has_links=links.has_unseen)
    except EvalcacheError as error:
        return Exchange(_refusal(run, error))


class _ModelCall(Exchange):
    def __init__(
        self,
        run: Run,
        call: Outgoing,
        route: routes.Route,
        body: routes.Body,
        endpoint: requests.Endpoint,
        first: Entry,
        *,
        has_links: bool,
    ) -> None:
        self._run, self._call, self._route, self._body = run, call, route, body
        self._endpoint, self._first, self._has_links = endpoint, first, has_links
        self._asker = threading.current_thread()
        # Now, and not in a worker thread, so that tasks get their draws in the order that they ask.
        self._draw = run.held(Draws).take(first.key)
        self._single: Single | None = None
        self._headers: dict[str, str] = {}
        self._received = bytearray()
        self._is_open = True

    def quick_hit(self) -> Reply | None:
        return self._look_up(is_quick=True)

    def look_up(self) -> Reply | None:
        return None if self._single else self._look_up(is_quick=False)

    def _look_up(self, *, is_quick: bool) -> Reply | None:
        run, stopped, endpoint = self._run, self._run.held(_Stopped), self._endpoint
        try:
            if stopped.error and not run.replay:
                raise stopped.error
            if not (model := endpoint.just_seen()):
                if is_quick:
                    return None
                model = endpoint.look(self._connection(), self._small_call)
            model = with_links(run, model) if self._has_links else model
            cache, entry = Cache.of(run), redrawn(model.id, self._first, self._draw)
            found = cache.quick_hit(model, entry) if is_quick else None
            if is_quick and not found:
                return None
            is_deterministic = requests.is_deterministic(self._route, self._body)
            single = Single(cache, model, entry, is_deterministic=is_deterministic, found=found)
        except EvalcacheError as error:
            self.end()
            return _refusal(run, error)
        self._single = single
        if single.stored is None and run.dry_run:
            self._is_open = False
            return _not_sent(run, self._asker)
        if single.stored is None or single.is_recheck:
            to_send = self._call.headers
            if "accept-encoding" not in to_send.get("authorization", ""):  # AWS may have signed it.
                to_send["accept-encoding"] = "identity"
            return None
        self._is_open = False
        headers = single.stored["headers"]
        pieces = replies.pieces(single.stored["body"], headers.get("content-type", ""))
        return Reply(200, headers | {"x-evalcache": "hit"}, pieces)

    def _connection(self) -> Connection:
        connection = self._call.connection()
        headers = dict(self._call.headers.items())
        if SEEN in self._call.headers:  # Then the Host header names our own proxy.
            headers = {name: value for name, value in headers.items() if name.lower() != "host"}
        return dataclasses.replace(connection, headers=headers | dict(connection.headers))

    def _small_call(self, server: Server) -> str | None:
        url = self._call.url.partition("#")[0]
        body = routes.small_body(self._route, self._body, url)
        try:
            reply = server.send(url, body, server.connection.headers, _SMALL_CALL_SECONDS)
        except LookFailed:
            return None
        return replies.named_snapshot(reply)

    def head(self, status: int, headers: Mapping[str, str]) -> None:
        self._headers = {name: headers[name] for name in _KEPT_HEADERS if name in headers}
        if status != 200:
            self.end()

    def feed(self, data: bytes) -> None:
        if self._is_open:
            self._received += data
            if len(self._received) > LARGEST_BODY:
                self._run.warn(f"A reply that {_TOO_LARGE} was passed on, and not stored.")
                self._is_open, self._received = False, bytearray()

    @property
    def is_worth_draining(self) -> bool:
        return self._is_open and replies.lacks_only_its_closing(
            self._route, self._body, self._text().replace("\r\n", "\n")
        )

    def end(self, *, is_cut: bool = True) -> None:
        if not self._is_open:
            return
        self._is_open, single, body = False, self._single, self._text()
        answer = replies.answer_in(self._route, self._body, body, is_cut=is_cut)
        if answer and any(secret in body for secret in requests.credentials_in(self._body)):
            self._run.warn("A reply repeats a credential of its request, so it is not stored.")
            answer = None
        elif not (answer or is_cut):
            self._run.warn("A reply was not a whole answer, so it was passed on and not stored.")
        value = answer and answer | {"headers": self._headers, "body": body}
        try:
            if value is None:
                self._run.held(Draws).give_back(self._first.key, self._draw)
            if single and single.is_recheck:
                single.compare(value, lambda response: replies.essence(self._route, response))
            elif single and value:
                single.answer(value, replies.named_snapshot(body) or "")
            elif single:
                single.fail()
        except EvalcacheError as error:
            _refusal(self._run, error)

    def _text(self) -> str:
        data = bytes(self._received)
        with contextlib.suppress(OSError, EOFError, zlib.error, ValueError):
            # Some servers compress though they were asked not to.
            return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()
        return ""


class _Stopped:
    def __init__(self, run: Run) -> None:
        self.error: EvalcacheError | None = None


def _uncached(run: Run, which: str) -> Exchange | None:
    if run.dry_run:
        return Exchange(_not_sent(run, threading.current_thread()))
    if run.replay:
        message = f"A replay cannot make a model call {which}. Run without --replay."
        return Exchange(_refusal(run, ReplayMissError(message)))
    try:
        spend(run, 1)
    except EvalcacheError as error:
        return Exchange(_refusal(run, error))
    if not run.off:
        run.warn(f"A model call {which} was passed on, and not cached.")
    return None


def _not_sent(run: Run, asker: threading.Thread) -> Reply:
    end_dry_run_from(run, asker)
    return _error("This is a dry run, so no model is called.")


def _refusal(run: Run, error: EvalcacheError) -> Reply:
    """A client would retry an exception of ours, and a script may swallow this. So note it too."""
    if (stopped := run.held(_Stopped)).error is None:
        stopped.error = error
        run.note({"error": str(error), "refused": type(error).__name__})
    return _error(str(error))


def _error(message: str) -> Reply:
    details = {"message": f"evalcache: {message}", "type": "invalid_request_error", "code": 400}
    headers = {"content-type": "application/json", "x-should-retry": "false"}
    return Reply(400, headers, [json.dumps({"type": "error", "error": details}).encode()])
