"""The stub for aiohttp: the innermost of a request's middlewares.

Versions before 3.12 have none. There the stub steps in when the request asks for a connection.
"""

from __future__ import annotations

import asyncio
import functools
import http.client
import inspect
import os
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from evalcache.hooks.exchange import LARGEST_BODY, SEEN, Exchange, Outgoing, begin_async
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.raised import Raised
from evalcache.hooks.sessions import current

# All of a reply is kept anyway, so its reader need not hold the server back.
_NO_FLOW_CONTROL: Any = SimpleNamespace(
    connected=True,
    _reading_paused=False,
    pause_reading=lambda: None,
    resume_reading=lambda *args, **kwargs: None,
)


def request(real: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `ClientSession._request`, which is given as `real`."""
    if not hasattr(session, "_middlewares"):
        return _without_middlewares(real.__get__(session), session, args, kwargs)
    through_the_cache = functools.partial(_through_the_cache, session)
    given = kwargs.get("middlewares")
    middlewares = (*(session._middlewares or () if given is None else given), through_the_cache)
    return real(session, *args, **kwargs | {"middlewares": middlewares})


async def _through_the_cache(session: Any, request: Any, send: Any) -> Any:
    url, connection = _destination(session, request)
    body = request.body
    content = bytes(body._value) if isinstance(body, aiohttp.BytesPayload) else None
    call = Outgoing(
        request.method, url, request.headers.items(), content if body else b"", connection
    )
    exchange = await begin_async(current(), call, asyncio.to_thread)
    if exchange.reply:
        return _response(session, request, exchange.reply)
    request.headers.update(exchange.added_headers)
    with exchange.sending():
        response = await send(request)
    exchange.head(response.status, response.headers)
    if exchange.is_open:
        response.content = watched = _Watched(response.content, exchange)
        if exchange.has_error_status:
            await watched.pump
    return response


def _destination(session: Any, request: Any) -> tuple[str, Connection]:
    url, socket = str(request.url), getattr(session.connector, "path", None)
    if socket:  # Then the URL names no server.
        socket = os.path.abspath(socket)
        url = url.replace("://", f"+unix://{socket}/", 1)
    login = request.proxy_auth and {"Proxy-Authorization": request.proxy_auth.encode()}
    verify = request.ssl
    if verify in (True, None):
        verify = getattr(session.connector, "_ssl", None)
    verify = True if verify is None else verify
    return url, Connection(login or {}, str(request.proxy or ""), verify, socket)


class _Built(BaseException):
    """Carries a finished request out of aiohttp, before it has a connection."""


# Whether a request is built only to be looked at, and the headers that the exchange has edited.
_is_building: ContextVar[bool] = ContextVar("evalcache_is_building", default=False)
_headers: ContextVar[Any] = ContextVar("evalcache_headers", default=None)


async def _without_middlewares(real: Any, session: Any, args: Any, kwargs: Any) -> Any:
    """Have aiohttp build the request once for us to see, and once more if it is to be sent."""
    _watch_connector(session.connector.__class__)
    is_repeatable = isinstance(kwargs.get("data"), (bytes, str, dict, type(None)))
    check = kwargs.get("raise_for_status")
    check = session._raise_for_status if check is None else check

    async def send(request: Any) -> Any:
        token = _headers.set(request.headers)
        try:
            return await real(*args, **kwargs | {"raise_for_status": False})
        finally:
            _headers.reset(token)

    token = _is_building.set(True)
    try:
        # A body that can be read only once is not cached, so an empty stream stands in for it.
        return await real(*args, **kwargs | ({} if is_repeatable else {"data": _Parts()}))
    except _Built as built:
        request = built.args[0]
    finally:
        _is_building.reset(token)
    response = await _through_the_cache(session, request, send)
    if callable(check):
        await check(response)
    elif check:
        response.raise_for_status()
    return response


@functools.cache
def _watch_connector(cls: Any) -> None:
    real = cls.connect

    async def connect(connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_building.get():
            raise _Built(request)
        edited = _headers.get()
        for name in ("accept-encoding", SEEN):
            if edited and name in edited:
                request.headers[name] = edited[name]
        return await real(connector, request, *args, **kwargs)

    cls.connect = connect


class _Parts(aiohttp.StreamReader):
    """Gives its parts one at a time, as a live stream does."""

    def __init__(self) -> None:
        super().__init__(_NO_FLOW_CONTROL, LARGEST_BODY, loop=asyncio.get_running_loop())

    def add(self, part: bytes) -> None:
        self.begin_http_chunk_receiving()
        self.feed_data(part)
        self.end_http_chunk_receiving()

    async def readany(self) -> bytes:
        while not (part := (await self.readchunk())[0]) and not self.at_eof():
            pass
        return part


class _BrokenOff(_Parts):
    """Gives the parts of a replayed reply, and raises where it would have to wait for more."""

    def __init__(self, error: Raised) -> None:
        super().__init__()
        self._error = error

    async def _wait(self, func_name: str) -> None:
        raise self._error.rebuilt()


class _Watched(_Parts):
    def __init__(self, source: aiohttp.StreamReader, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self.pump = asyncio.create_task(self._read_all(source))

    async def _read_all(self, source: aiohttp.StreamReader) -> None:
        try:
            with self._exchange:
                async for part, _ in source.iter_chunks():
                    self._exchange.feed(part)
                    self.add(part)
        except Exception as error:
            super().set_exception(error)
        else:
            self._exchange.end(is_cut=False)
            self.feed_eof()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """aiohttp calls this when the client closes the response."""
        self.pump.cancel()
        self._exchange.end()
        super().set_exception(*args, **kwargs)


def _response(session: Any, request: Any, reply: Reply) -> Any:
    known = {
        "request_info": request.request_info,
        "traces": [],
        "loop": asyncio.get_running_loop(),
        "session": session,
        "stream_writer": SimpleNamespace(output_size=0),
    }
    arguments = {name: known.get(name) for name in _response_parameters()}
    response = request.response_class(request.method, request.original_url, **arguments)
    response.version, response.status = aiohttp.HttpVersion11, reply.status
    response.reason = http.client.responses.get(reply.status)
    response._headers = CIMultiDictProxy(CIMultiDict(reply.headers))
    response._raw_headers = tuple((k.encode(), v.encode()) for k, v in reply.headers.items())
    response.content = _BrokenOff(reply.error) if reply.error else _Parts()
    for piece in reply.pieces:
        response.content.add(piece)
    if not reply.error:
        response.content.feed_eof()
    return response


@functools.cache
def _response_parameters() -> list[str]:
    """They differ between versions."""
    parameters = inspect.signature(aiohttp.ClientResponse).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
