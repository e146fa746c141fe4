"""The stub for httpx and httpx2, which differ only in name."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import AsyncIterator, Iterator
from types import GeneratorType
from typing import Any

from evalcache.hooks.exchange import Exchange, Outgoing, begin, begin_async, needs_body
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.sessions import current


def send(real: Any, transport: Any, request: Any) -> Any:
    """Stand in for `HTTPTransport.handle_request`, which is given as `real`."""
    run, (url, connection) = current(), _destination(transport, request)
    if needs_body(run, request.method, url):
        request.read()
    exchange = begin(run, _outgoing(request, url, connection))
    if exchange.reply:
        return _response(request, exchange.reply)
    request.headers.update(exchange.added_headers)
    with exchange.sending():
        response = _watched(request, real(transport, request), exchange)
        if exchange.has_error_status:
            with contextlib.closing(response.stream):
                response.stream = _library(request).ByteStream(b"".join(response.stream))
    return response


async def send_async(real: Any, transport: Any, request: Any) -> Any:
    """Do as `send` for the async transport."""
    import anyio  # httpx needs it too.

    run, (url, connection) = current(), _destination(transport, request)
    if needs_body(run, request.method, url):
        await request.aread()
    exchange = await begin_async(run, _outgoing(request, url, connection), anyio.to_thread.run_sync)
    if exchange.reply:
        return _response(request, exchange.reply)
    request.headers.update(exchange.added_headers)
    with exchange.sending():
        response = _watched(request, await real(transport, request), exchange)
        if exchange.has_error_status:
            source = response.stream
            try:
                response.stream = _library(request).ByteStream(b"".join([p async for p in source]))
            finally:
                await source.aclose()
    return response


def _outgoing(request: Any, url: str, connection: Connection) -> Outgoing:
    # A redirect's request has a stream in memory that nobody has read yet.
    is_in_memory = isinstance(request.stream, _library(request).ByteStream)
    content = request.read() if is_in_memory else vars(request).get("_content")
    return Outgoing(request.method, url, request.headers.raw, content, connection)


def _destination(transport: Any, request: Any) -> tuple[str, Connection]:
    url, pool = str(request.url), vars(transport._pool)
    proxy, socket = pool.get("_proxy_url"), pool.get("_uds")
    if socket:  # Then the URL names no server.
        socket = os.path.abspath(socket)
        url = url.replace("://", f"+unix://{socket}/", 1)
    return url, Connection(
        {name.decode(): value.decode() for name, value in pool.get("_proxy_headers") or ()},
        bytes(proxy).decode() if proxy else "",
        pool.get("_ssl_context") or True,
        socket,
    )


def _library(request: Any) -> Any:
    return sys.modules[type(request).__module__.partition(".")[0]]


def _response(request: Any, reply: Reply) -> Any:
    library = _library(request)
    if len(reply.pieces) == 1 and not reply.error:
        stream = library.ByteStream(reply.pieces[0])
    else:
        stream = _stream_class(library)(reply.stream(), Exchange())
    return library.Response(reply.status, headers=reply.headers, stream=stream)


def _watched(request: Any, response: Any, exchange: Exchange) -> Any:
    exchange.head(response.status_code, response.headers)
    if exchange.is_open:
        response.stream = _stream_class(_library(request))(response.stream, exchange)
    return response


@functools.cache
def _stream_class(library: Any) -> Any:
    return type("Stream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})


async def _next_or_none(parts: Any) -> Any:
    try:
        return await parts.__anext__()
    except StopAsyncIteration:
        return None


class _Stream:
    """Passes on each part as it arrives, from a server's stream or from a stored reply's."""

    def __init__(self, source: Any, exchange: Exchange) -> None:
        self._source, self._exchange = source, exchange
        self._parts: Any = None

    def __iter__(self) -> Iterator[bytes]:
        self._parts = self._parts or iter(self._source)
        # Not a generator, whose closing by the client would close the source before `close`.
        return iter(self._next, None)

    def _next(self) -> Any:
        with self._exchange:
            return self._exchange.record(next(self._parts, None))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if isinstance(self._source, GeneratorType):
            for part in self._source:
                yield part
            return
        self._parts = self._parts or self._source.__aiter__()
        while True:
            with self._exchange:
                part = self._exchange.record(await _next_or_none(self._parts))
            if part is None:
                return
            yield part

    def close(self) -> None:
        with contextlib.suppress(Exception):
            if self._exchange.is_worth_draining:
                for _ in self:
                    pass
        self._exchange.end()
        if not isinstance(self._source, GeneratorType):
            self._source.close()

    async def aclose(self) -> None:
        try:
            with contextlib.suppress(Exception):
                if self._exchange.is_worth_draining:
                    async for _ in self:
                        pass
        finally:
            self._exchange.end()
            if not isinstance(self._source, GeneratorType):
                await self._source.aclose()
