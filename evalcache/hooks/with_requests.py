"""The stub for requests."""

from __future__ import annotations

import contextlib
import http
import io
import os
from collections.abc import Iterator
from typing import Any

import requests.utils
import urllib3

from evalcache.hooks.exchange import Exchange, Outgoing, begin, may_call_a_model, other_post
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.sessions import current


def send(real: Any, adapter: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    if not ((run := current()) and may_call_a_model(run, request.url)):
        with other_post(run, request.url, request.body or b""):
            return real(request, *args, **kwargs)
    body = request.body.encode() if isinstance(request.body, str) else request.body or b""
    if isinstance(given := request.headers.get("Authorization"), bytes):
        request.headers["Authorization"] = given.decode("latin-1")  # It is sent the same.
    content = body if type(body) is bytes else None
    connection = _connection(request.url, kwargs)
    exchange = begin(run, Outgoing(request.url, request.headers, content, connection))
    if exchange.reply:
        return adapter.build_response(request, _replayed(exchange.reply))
    with exchange:
        response = real(request, *args, **kwargs)
    exchange.head(response.status_code, response.headers)
    if exchange.is_open:
        response.raw = _Watched(response.raw, exchange)
    return response


def _connection(url: str, options: dict[str, Any]) -> Connection:
    proxy = requests.utils.select_proxy(url, options.get("proxies"))
    verify = options.get("verify", True)
    trusted = requests.utils.DEFAULT_CA_BUNDLE_PATH if verify is True else verify
    return Connection(proxy=proxy or "", verify=os.path.abspath(trusted) if trusted else False)


def _replayed(reply: Reply) -> Any:
    body, reason = io.BytesIO(b"".join(reply.pieces)), http.HTTPStatus(reply.status).phrase
    raw = _Replayed(body, reply.headers, reply.status, reason=reason, preload_content=False)
    raw.sizes = list(map(len, reply.pieces))
    return raw


class _Replayed(urllib3.HTTPResponse):
    sizes: list[int]

    def stream(self, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        """No part reaches past the end of an event, as with a live stream."""
        for size in self.sizes:
            while size and (part := self.read(min(size, amt or size))):
                size -= len(part)
                yield part


class _Watched:
    """Stands in for urllib3's response, and shows the exchange all that is read from it."""

    _raw: Any
    _exchange: Exchange
    _parts: Iterator[bytes]

    def __init__(self, raw: Any, exchange: Exchange) -> None:
        vars(self).update(_raw=raw, _exchange=exchange, _parts=iter(()))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._raw, name, value)

    def __iter__(self) -> Any:
        with self._exchange:
            for line in self._raw:
                yield self._exchange.passing(line)
        self._exchange.end(is_cut=False)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        vars(self)["_parts"] = parts = self._raw.stream(*args, **kwargs)
        try:
            while (part := self._exchange.passing(next(parts, None))) is not None:
                yield part
        finally:  # A client may leave its loop, and never close the response.
            self._finish()

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._exchange:
            self._exchange.feed(data := self._raw.read(amt, *args, **kwargs))
        if amt is None or (amt and not data):
            self._exchange.end(is_cut=False)
        return data

    def close(self) -> None:
        self._finish()
        self._raw.close()

    def _finish(self) -> None:
        with contextlib.suppress(Exception):
            if self._exchange.is_worth_draining:
                while self._exchange.passing(next(self._parts, None)) is not None:
                    pass
        self._exchange.end()
