"""Sends one of evalcache's own questions to a model's server, the way that the run's calls go."""

from __future__ import annotations

import dataclasses
import functools
import http.client
import os
import re
import socket
import ssl
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any, NamedTuple

from evalcache.hooks.computing import own_call

_LARGEST_REPLY = 16 << 20
_LOOPBACK = re.compile(r"https?://(127\.|localhost\b|\[::1])")


@dataclasses.dataclass(frozen=True)
class Connection:
    """How the run's own call reaches a server."""

    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    # The proxy's URL, "" for none, or None to go by the environment.
    proxy: str | None = dataclasses.field(default=None, repr=False)
    # Whether to check the certificate, or the authorities or the context to check it with.
    verify: bool | str | ssl.SSLContext = True
    unix_socket: str | None = None
    # The process that sends the questions, if they need a TLS context that only it has.
    courier: int | None = None

    @staticmethod
    def with_key(api_key: str | None) -> Connection:
        headers = {"Authorization": f"Bearer {api_key}", "x-api-key": str(api_key)}
        return Connection(headers if api_key else {})


class Question(NamedTuple):
    """A request of evalcache's own to a model's server."""

    url: str
    # None makes it a GET.
    data: bytes | None
    headers: dict[str, str]
    timeout: float


class Fetched(NamedTuple):
    """The server's reply to a question."""

    # None if the server did not answer.
    status: int | None
    text: str = ""


def fetch(connection: Connection, question: Question) -> Fetched:
    """Send a question. This never raises, and reads no body of an error."""
    try:
        request = urllib.request.Request(question.url, question.data, question.headers)
        opener = _opener(connection, question.url)
        with own_call(), opener.open(request, None, question.timeout) as reply:
            return Fetched(reply.status, reply.read(_LARGEST_REPLY).decode(errors="replace"))
    except urllib.error.HTTPError as error:
        error.close()
        return Fetched(error.code)
    except (OSError, ValueError, http.client.HTTPException):
        return Fetched(None)


def _opener(connection: Connection, url: str) -> urllib.request.OpenerDirector:
    """Build one that follows no redirect, since that would take the credentials elsewhere."""
    proxies = None
    if connection.proxy:
        proxies = dict.fromkeys(("http", "https"), connection.proxy)
    elif connection.proxy == "" or connection.unix_socket or _LOOPBACK.match(url):
        proxies = {}
    handlers: list[urllib.request.BaseHandler] = [
        urllib.request.ProxyHandler(proxies),
        urllib.request.UnknownHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.HTTPDefaultErrorHandler(),
        _UnixHandler(connection.unix_socket)
        if connection.unix_socket
        else urllib.request.HTTPHandler(),
    ]
    if url.startswith("https") or proxies != {}:
        handlers.append(urllib.request.HTTPSHandler(context=_tls_context(connection.verify)))
    opener = urllib.request.OpenerDirector()
    for handler in handlers:
        opener.add_handler(handler)
    return opener


@functools.lru_cache(maxsize=8)
def _tls_context(verify: bool | str | ssl.SSLContext) -> ssl.SSLContext:
    if isinstance(verify, ssl.SSLContext):
        return verify
    context = ssl.create_default_context()
    if isinstance(verify, str):
        context.load_verify_locations(*([None, verify] if os.path.isdir(verify) else [verify]))
    elif not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class _UnixHandler(urllib.request.HTTPHandler):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connect(host: str, **options: Any) -> http.client.HTTPConnection:
            connection = http.client.HTTPConnection(host, **options)
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(options["timeout"])
            connection.sock.connect(self._path)
            return connection

        return self.do_open(connect, request)
