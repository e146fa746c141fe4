"""The stub for httpx and httpx2, which differ only in name."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from evalcache.adapters.http.exchange import Exchange, Outgoing, Reply, begin
from evalcache.adapters.http.other_posts import other_post, other_post_async
from evalcache.adapters.http.routes import may_reach_a_model
from evalcache.identity.servers import Connection
from evalcache.run.state import current


def send(real: Any, transport: Any, request: Any) -> Any:
    url = _url(transport, request)
    if not may_reach_a_model(request.method, url):
        with other_post(url, vars(request).get("_content")):
            return real(request)
    if not (exchange := _begin(transport, url, request, request.read())):
        return real(request)
    with exchange:
        if reply := exchange.quick_hit() or exchange.look_up():
            return _response(request, reply)
        return _watched(request, real(request), exchange)


async def asend(real: Any, transport: Any, request: Any) -> Any:
    import anyio

    url = _url(transport, request)
    if not may_reach_a_model(request.method, url):
        async with other_post_async(url, vars(request).get("_content"), anyio.to_thread.run_sync):
            return await real(request)
    if not (exchange := _begin(transport, url, request, await request.aread())):
        return await real(request)
    with exchange:
        if reply := exchange.quick_hit() or await anyio.to_thread.run_sync(exchange.look_up):
            return _response(request, reply)
        return _watched(request, await real(request), exchange)


def _url(transport: Any, request: Any) -> str:
    if socket := getattr(transport._pool, "_uds", None):  # Then the URL names no server.
        return str(request.url).replace("://", f"+unix://{socket}/", 1)
    return str(request.url)


def _begin(transport: Any, url: str, request: Any, content: bytes) -> Exchange | None:
    call = Outgoing(url, request.headers, content, lambda: _connection(vars(transport._pool)))
    return begin(run, call) if (run := current()) else None


def _connection(pool: dict[str, Any]) -> Connection:
    proxy = pool.get("_proxy_url")
    return Connection(
        {name.decode(): value.decode() for name, value in pool.get("_proxy_headers") or ()},
        bytes(proxy).decode() if proxy else "",
        pool.get("_ssl_context") or True,
        pool.get("_uds"),
    )


def _library(request: Any) -> Any:
    return sys.modules[type(request).__module__.partition(".")[0]]


def _response(request: Any, reply: Reply) -> Any:
    library = _library(request)
    if len(reply.pieces) == 1:
        stream = library.ByteStream(reply.pieces[0])
    else:
        stream = _stream_class(library)(reply.pieces, Exchange(None))
    return library.Response(reply.status, headers=reply.headers, stream=stream)


def _watched(request: Any, response: Any, exchange: Exchange) -> Any:
    exchange.head(response.status_code, response.headers)
    response.stream = _stream_class(_library(request))(response.stream, exchange)
    return response


@functools.cache
def _stream_class(library: Any) -> Any:
    return type("Stream", (_Stream, library.SyncByteStream, library.AsyncByteStream), {})


class _Stream:
    """Passes on each part as it arrives, from a server's stream or from a list."""

    def __init__(self, source: Any, exchange: Exchange) -> None:
        self._source, self._exchange = source, exchange
        self._parts: Any = None

    def __iter__(self) -> Iterator[bytes]:
        self._parts = self._parts or iter(self._source)
        # Not a generator, whose closing by the client would close the source before `close`.
        return iter(self._next, None)

    def _next(self) -> Any:
        with self._exchange:
            return self._exchange.passing(next(self._parts, None))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if isinstance(self._source, list):
            for part in self._source:
                yield part
            return
        self._parts = self._parts or aiter(self._source)
        while True:
            with self._exchange:
                part = self._exchange.passing(await anext(self._parts, None))
            if part is None:
                return
            yield part

    def close(self) -> None:
        with contextlib.suppress(Exception):
            for _ in self if self._exchange.is_worth_draining else ():
                pass
        self._exchange.end()
        if not isinstance(self._source, list):
            self._source.close()

    async def aclose(self) -> None:
        try:
            with contextlib.suppress(Exception):
                if self._exchange.is_worth_draining:
                    async for _ in self:
                        pass
        finally:
            self._exchange.end()
            if not isinstance(self._source, list):
                await self._source.aclose()
