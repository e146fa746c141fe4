"""The stub for requests."""

import contextlib
import http
import io
from collections.abc import Iterator
from typing import Any

import requests.utils
import urllib3
import wrapt

from evalcache.adapters.http.exchange import Exchange, Outgoing, begin
from evalcache.adapters.http.other_posts import other_post
from evalcache.adapters.http.routes import may_reach_a_model
from evalcache.identity.servers import Connection
from evalcache.run.state import current


def send(real: Any, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not ((run := current()) and may_reach_a_model(request.method, request.url)):
        with other_post(request.url, request.body or b""):
            return real(request, *args, **kwargs)

    def connection() -> Connection:
        proxy = requests.utils.select_proxy(request.url, kwargs.get("proxies"))
        verify = kwargs.get("verify", True)
        trusted = requests.utils.DEFAULT_CA_BUNDLE_PATH if verify is True else verify
        return Connection(proxy=proxy or "", verify=trusted and str(trusted))

    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    if isinstance(given := request.headers.get("Authorization"), bytes):
        request.headers["Authorization"] = given.decode("latin-1")  # It is sent the same.
    content = body if type(body) is bytes else None
    exchange = begin(run, Outgoing(request.url, request.headers, content, connection))
    if exchange is None:
        return real(request, *args, **kwargs)
    with exchange:
        if reply := exchange.quick_hit() or exchange.look_up():
            raw = _Replayed(
                io.BytesIO(b"".join(reply.pieces)),
                reply.headers,
                reply.status,
                reason=http.HTTPStatus(reply.status).phrase,
                preload_content=False,
            )
            raw.sizes = list(map(len, reply.pieces))
            return adapter.build_response(request, raw)
        response = real(request, *args, **kwargs)
    exchange.head(response.status_code, response.headers)
    response.raw = _Watched(response.raw, exchange)
    return response


class _Replayed(urllib3.HTTPResponse):
    sizes: list[int]

    def stream(self, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        """No part reaches past the end of an event, as with a live stream."""
        for size in self.sizes:
            while size and (part := self.read(min(size, amt or size))):
                size -= len(part)
                yield part


class _Watched(wrapt.ObjectProxy):  # type: ignore[type-arg]
    def __init__(self, raw: Any, exchange: Exchange) -> None:
        super().__init__(raw)
        self._self_exchange = exchange
        self._self_parts: Iterator[bytes] = iter(())

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        exchange = self._self_exchange
        self._self_parts = parts = self.__wrapped__.stream(*args, **kwargs)
        try:
            while (part := exchange.passing(next(parts, None))) is not None:
                yield part
        finally:  # Also when the client leaves its loop, and never closes the response.
            self._finish()

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._self_exchange:
            self._self_exchange.feed(data := self.__wrapped__.read(amt, *args, **kwargs))
        if amt is None or (amt and not data):
            self._self_exchange.end(is_cut=False)
        return data

    def close(self) -> None:
        self._finish()
        self.__wrapped__.close()

    def _finish(self) -> None:
        if (exchange := self._self_exchange).is_worth_draining:
            with contextlib.suppress(Exception):
                while exchange.passing(next(self._self_parts, None)) is not None:
                    pass
        exchange.end()
