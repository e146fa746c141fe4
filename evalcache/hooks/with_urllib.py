"""The stub for urllib."""

from __future__ import annotations

import http.client
import io
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.exchange import Exchange, Outgoing, begin
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.sessions import current

_FRAMING_HEADERS = ("content-length", "transfer-encoding")


def do_open(real: Any, handler: Any, http_class: Any, request: Any, **options: Any) -> Any:
    """Stand in for `AbstractHTTPHandler.do_open`, which is given as `real`."""
    if caller() is Caller.EVALCACHE:
        return real(handler, http_class, request, **options)
    data = request.data or b""
    content = bytes(data) if isinstance(data, (bytes, bytearray)) else None
    # With a proxy, `host` is the proxy's. Its scheme is not known here, and is nearly always http.
    is_proxied = request.has_proxy() or request._tunnel_host
    proxy = f"http://{request.host}" if is_proxied else ""
    connection = Connection(proxy=proxy, verify=options.get("context") or True)
    method, url = request.get_method().upper(), request.full_url
    exchange = begin(current(), Outgoing(method, url, request.header_items(), content, connection))
    if exchange.reply:
        return _response(exchange.reply, url)
    for name, value in exchange.added_headers.items():
        request.add_unredirected_header(name, value)
    with exchange.sending():
        response = real(handler, http_class, request, **options)
    exchange.head(response.status, response.headers)
    if exchange.has_error_status:
        with exchange, response:
            data = exchange.record_whole(response.read())
        headers = {k: v for k, v in response.headers.items() if k.lower() not in _FRAMING_HEADERS}
        return _response(Reply(response.status, headers, [data]), url)
    if exchange.is_open:
        _watch(response, exchange)
    return response


def _response(reply: Reply, url: str) -> Any:
    """Have http.client read the reply as it would from a server, with a chunk for each piece."""
    head = [f"HTTP/1.1 {reply.status} {http.client.responses.get(reply.status, '')}"]
    head += [f"{name}: {value}" for name, value in reply.headers.items()]
    head += ["Transfer-Encoding: chunked", "", ""]
    # Without the empty chunk at its end, the reply is broken off.
    pieces = [*filter(None, reply.pieces), *([] if reply.error else [b""])]
    chunks = [b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces]
    data = io.BytesIO("\r\n".join(head).encode("latin-1", "replace") + b"".join(chunks))
    connection: Any = SimpleNamespace(makefile=lambda mode: io.BufferedReader(data))
    response: Any = http.client.HTTPResponse(connection)
    response.begin()
    response.url, response.msg = url, response.reason
    return response


def _watch(response: Any, exchange: Exchange) -> None:
    """Show the exchange all that is read from a response, by whichever of its methods."""
    reading: list[None] = []

    def watched(read: Callable[..., Any]) -> Callable[..., Any]:
        def read_and_note(*args: Any, **kwargs: Any) -> Any:
            if reading:  # One of these methods is built on another.
                return read(*args, **kwargs)
            reading.append(None)
            try:
                with exchange:
                    result = read(*args, **kwargs)
            finally:
                reading.clear()
            exchange.feed(bytes(args[0][:result]) if isinstance(result, int) else result)
            if response.isclosed() or response.length == 0:
                exchange.end(is_cut=bool(response.length))
            return result

        return read_and_note

    def close(real_close: Callable[[], None] = response.close) -> None:
        if not reading:
            exchange.end()
        real_close()

    for name in ("read", "read1", "readinto", "readline"):
        setattr(response, name, watched(getattr(response, name)))
    response.close = close
