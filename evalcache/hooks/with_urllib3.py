"""The stub for urllib3, and so for requests and boto3."""

from __future__ import annotations

import contextlib
import functools
import http.client
import inspect
import io
import os
import ssl
from collections.abc import Iterator
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import urllib3

from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.exchange import Exchange, Outgoing, begin
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.raised import Raised
from evalcache.hooks.sessions import current

# urllib3 retries by calling `urlopen` from within itself, and each attempt is a call of its own.
_attempt: ContextVar[Exchange | None] = ContextVar("evalcache_attempt", default=None)
_signature = functools.cache(inspect.signature)


def urlopen(real: Any, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `HTTPConnectionPool.urlopen`, which is given as `real`."""
    if caller() is Caller.EVALCACHE:
        return real(pool, *args, **kwargs)
    if earlier := _attempt.get():
        earlier.end()
    bound = _signature(real).bind(pool, *args, **kwargs)
    given, headers = bound.arguments, bound.arguments.get("headers")
    headers = pool.headers if headers is None else headers
    body = given.get("body") or b""
    content = body.encode() if isinstance(body, str) else body if type(body) is bytes else None
    call = Outgoing(
        given["method"].upper(),
        _url(pool, given["url"]),
        headers.items(),
        content,
        _connection(pool),
    )
    exchange = begin(current(), call)
    is_preloaded = kwargs.get("preload_content", True)
    if exchange.reply:
        return _replayed(exchange.reply, is_preloaded)
    if added := exchange.added_headers:
        given["headers"] = {k: v for k, v in headers.items() if k.lower() not in added} | added
    token = _attempt.set(exchange)
    try:
        with exchange.sending():
            response = real(*bound.args, **bound.kwargs)
    finally:
        _attempt.reset(token)
    exchange.head(response.status, response.headers)
    if exchange.is_open and is_preloaded:
        exchange.record_whole(response.data)
    if exchange.has_error_status:
        with exchange:
            data = exchange.record_whole(response.read(decode_content=False))
        response.release_conn()
        copy = _replayed(Reply(response.status, response.headers, [data]), is_preloaded=False)
        # requests takes cookies from the original.
        copy.reason, copy._original_response = response.reason, response._original_response
        return copy
    return _Watched(response, exchange) if exchange.is_open else response


def _url(pool: Any, target: str) -> str:
    if not target.startswith("/"):  # A proxy is given the whole URL.
        return target
    if socket := getattr(pool, "socket_path", None):
        return f"{pool.scheme}+unix://{socket}/{pool.host}{target}"
    host = f"[{pool.host}]" if ":" in pool.host and "[" not in pool.host else pool.host
    is_usual_port = pool.port in (None, {"http": 80, "https": 443}.get(pool.scheme))
    return f"{pool.scheme}://{host}{'' if is_usual_port else f':{pool.port}'}{target}"


def _connection(pool: Any) -> Connection:
    tls = vars(pool)
    verify = tls.get("ca_certs") or tls.get("ca_cert_dir")
    verify = os.path.abspath(verify) if verify else pool.conn_kw.get("ssl_context") or True
    if tls.get("cert_reqs") in ("CERT_NONE", "NONE", ssl.CERT_NONE):
        verify = False
    elif tls.get("cert_file") and not isinstance(verify, ssl.SSLContext):
        verify = _with_client_certificate(verify, tls["cert_file"], tls["key_file"])
    proxy, socket = pool.proxy.url if pool.proxy else "", getattr(pool, "socket_path", None)
    return Connection(dict(pool.proxy_headers or {}), proxy, verify, socket)


@functools.lru_cache(maxsize=8)
def _with_client_certificate(trusted: Any, certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    with contextlib.suppress(OSError):  # The client's own call will say what is wrong with them.
        if isinstance(trusted, str):
            context.load_verify_locations(
                *([None, trusted] if os.path.isdir(trusted) else [trusted])
            )
        context.load_cert_chain(certificate, key, password="")
    return context


def _replayed(reply: Reply, is_preloaded: bool) -> Any:
    body, reason = _StoredBody(b"".join(reply.pieces)), http.client.responses.get(reply.status)
    body.error = reply.error
    raw = _Replayed(body, reply.headers, reply.status, reason=reason, preload_content=is_preloaded)
    raw.sizes = list(map(len, reply.pieces))
    return raw


class _StoredBody(io.BytesIO):
    # boto3's `set_socket_timeout` reaches through the body for its socket.
    fp = SimpleNamespace(raw=SimpleNamespace(_sock=SimpleNamespace(settimeout=lambda _: None)))
    # What broke the reply off, in the run that is replayed.
    error: Raised | None = None

    def read(self, size: int | None = -1) -> bytes:
        data = super().read(size)
        if self.error and (size is None or size < 0 or (size and not data)):
            raise self.error.rebuilt()
        return data


class _Replayed(urllib3.HTTPResponse):
    sizes: list[int]

    def stream(self, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        """No part reaches past the end of an event, as with a live stream."""
        for size in self.sizes:
            while size and (part := self.read(min(size, amt or size))):
                size -= len(part)
                yield part
        if rest := self.read():  # This raises if the reply was broken off.
            yield rest


class _Watched:
    """Stands in for urllib3's response, and shows the exchange all that is read from it."""

    _raw: Any
    _exchange: Exchange
    _parts: Iterator[bytes]

    def __init__(self, raw: Any, exchange: Exchange) -> None:
        vars(self).update(_raw=raw, _exchange=exchange, _parts=iter(()))

    def __getattr__(self, name: str) -> Any:
        # What these two read would be missing from the store.
        if name in ("drain_conn", "read_chunked"):
            self._exchange.end()
        return getattr(self._raw, name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._raw)

    @property
    def data(self) -> Any:
        with self._exchange:
            self._exchange.feed(data := self._raw.data or b"")
        self._exchange.end(is_cut=False)
        return data

    def __enter__(self) -> _Watched:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._raw, name, value)

    def __iter__(self) -> Any:
        with self._exchange:
            for line in self._raw:
                yield self._exchange.record(line)
        self._exchange.end(is_cut=False)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[bytes]:
        vars(self)["_parts"] = self._raw.stream(*args, **kwargs)
        try:
            while (part := self._next_part()) is not None:
                yield part
        finally:  # A client may leave its loop, and never close the response.
            self._finish()

    def read(self, amt: int | None = None, *args: Any, **kwargs: Any) -> Any:
        with self._exchange:
            self._exchange.feed(data := self._raw.read(amt, *args, **kwargs))
        if amt is None or (amt and not data):
            self._exchange.end(is_cut=False)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def read1(self, *args: Any, **kwargs: Any) -> Any:
        return self._read_part(self._raw.read1, *args, **kwargs)

    def readline(self, *args: Any) -> Any:
        return self._read_part(self._raw.readline, *args)

    def readlines(self, hint: int = -1) -> list[bytes]:
        return list(iter(self.readline, b""))

    def __next__(self) -> bytes:
        return next(iter(self.readline, b""))  # type: ignore[no-any-return]

    def _read_part(self, read: Any, size: int | None = -1, **kwargs: Any) -> Any:
        size = kwargs.pop("amt", size)
        with self._exchange:
            self._exchange.feed(data := read(size, **kwargs))
        if size != 0 and not data:
            self._exchange.end(is_cut=False)
        return data

    def close(self) -> None:
        self._finish()
        self._raw.close()

    def _next_part(self) -> bytes | None:
        with self._exchange:
            return self._exchange.record(next(self._parts, None))

    def _finish(self) -> None:
        with contextlib.suppress(Exception):
            if self._exchange.is_worth_draining:
                while self._next_part() is not None:
                    pass
        self._exchange.end()
