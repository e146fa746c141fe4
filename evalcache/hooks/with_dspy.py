"""The stub for DSPy's own transport, lm15, which speaks HTTP over plain sockets."""

from __future__ import annotations

import asyncio
import http.client
import sys
from collections.abc import AsyncIterator, Iterator
from typing import Any

from evalcache.hooks.exchange import Exchange, Outgoing, begin, begin_async
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.sessions import current


def stream(real: Any, transport: Any, request: Any) -> Any:
    """Stand in for the transport's method that sends a request, which is given as `real`."""
    exchange = begin(current(), _outgoing(transport, request))
    if reply := exchange.reply:
        kind = sys.modules[real.__module__].TransportResponse
        return kind(**_head(reply), chunks=reply.stream(), release=lambda was_read: None)
    _add_headers(request, exchange)
    with exchange.sending():
        response = real(transport, request)
    exchange.head(response.status, {name.lower(): value for name, value in response.headers})
    chunks, real_release = response._chunks, response._release

    def watched() -> Iterator[bytes]:
        with exchange:
            for chunk in chunks:
                exchange.feed(chunk)
                yield chunk

    def release(was_read: bool) -> None:
        exchange.end(is_cut=not was_read)
        real_release(was_read)

    response._chunks, response._release = watched(), release
    return response


async def stream_async(real: Any, transport: Any, request: Any) -> Any:
    """Do as `stream` for the async transport."""
    exchange = await begin_async(current(), _outgoing(transport, request), asyncio.to_thread)
    if reply := exchange.reply:
        kind = sys.modules[real.__module__].AsyncTransportResponse
        return kind(**_head(reply), chunks=_one_by_one(reply.stream()), release=_release_nothing)
    _add_headers(request, exchange)
    with exchange.sending():
        response = await real(transport, request)
    exchange.head(response.status, {name.lower(): value for name, value in response.headers})
    chunks, real_release = response._chunks, response._release

    async def watched() -> AsyncIterator[bytes]:
        with exchange:
            async for chunk in chunks:
                exchange.feed(chunk)
                yield chunk

    async def release(was_read: bool) -> None:
        exchange.end(is_cut=not was_read)
        await real_release(was_read)

    response._chunks, response._release = watched(), release
    return response


def _outgoing(transport: Any, request: Any) -> Outgoing:
    proxy = transport._proxy or (None if transport._trust_env else "")
    verify = transport._verify and (transport._ca_bundle or True)
    connection = Connection(proxy=proxy, verify=verify)
    return Outgoing(request.method.upper(), request.url, request.headers, request.body, connection)


def _add_headers(request: Any, exchange: Exchange) -> None:
    kept = [pair for pair in request.headers if pair[0].lower() not in exchange.added_headers]
    request.headers = [*kept, *exchange.added_headers.items()]


def _head(reply: Reply) -> dict[str, Any]:
    reason, headers = http.client.responses.get(reply.status, ""), list(reply.headers.items())
    return {
        "status": reply.status,
        "reason": reason,
        "headers": headers,
        "http_version": "HTTP/1.1",
    }


async def _one_by_one(pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece


async def _release_nothing(was_read: bool) -> None:
    pass
