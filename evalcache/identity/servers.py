"""A model's server, and how to send it a question of evalcache's own."""

import dataclasses
import functools
import http.client
import json
import re
import socket
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from evalcache.identity.hosted import is_provider_host
from evalcache.identity.secrets import without_secrets

_TIMEOUT_SECONDS = 10
_RETRY_SECONDS = 0.5
_LARGEST_REPLY = 16 << 20
_API_PATH = re.compile(r"(/v1|/api)?(/chat/completions|/completions|/generate|/chat|/messages)?/?$")
_LOOPBACK = re.compile(r"https?://(127\.|localhost\b|\[::1])")
# These headers describe the run's own call, and would be wrong on a request of ours.
_NOT_FORWARDED = re.compile(
    r"accept.*|connection|content-.*|expect|idempotency-key|transfer-encoding|x-evalcache-.*", re.I
)


class LookFailed(Exception):
    """A server did not say what it serves. That is not the same as having nothing to say."""

    def __init__(self, status: int | None = None) -> None:
        super().__init__(f"it answered with status {status}" if status else "it did not answer")
        self.status = status

    @property
    def is_down(self) -> bool:
        """Whether the server has stopped, as far as we or a proxy before it can tell."""
        return self.status in (None, 502, 503, 504)


@dataclasses.dataclass(frozen=True)
class Connection:
    """How the run's own call reaches a server."""

    headers: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    # The proxy's URL, "" for none, or None to go by the environment.
    proxy: str | None = dataclasses.field(default=None, repr=False)
    # Whether to check the certificate, or the authorities or the context to check it with.
    verify: bool | str | ssl.SSLContext = True
    unix_socket: str | None = None

    @staticmethod
    def with_key(api_key: str | None) -> "Connection":
        headers = {"Authorization": f"Bearer {api_key}", "x-api-key": str(api_key)}
        return Connection(headers if api_key else {})


@dataclasses.dataclass(frozen=True)
class Server:
    # The address before the API's own paths. It is empty if the client does not show it.
    root: str
    # The name under which the run asks for its model, and the SGLang adapters that it picks.
    model: str
    adapters: tuple[str, ...] = ()
    # A Host header, which can choose among the servers behind one address.
    virtual_host: str | None = None
    # False if the run sends bare text, which does not pass through the chat template.
    applies_template: bool = True
    connection: Connection = dataclasses.field(default=Connection(), compare=False)
    # Whether it has disclosed something before. Then a refusal does not mean that it has nothing.
    has_disclosed: bool = dataclasses.field(default=False, compare=False)

    @staticmethod
    def at(url: str, model: str, connection: Connection, **details: Any) -> "Server":
        try:
            parts = urlsplit(without_secrets(url))
        except ValueError:
            parts = urlsplit("")
        root = f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path, count=1)}"
        return Server(root if parts.scheme else "", model, connection=connection, **details)

    def after_disclosure(self) -> "Server":
        return dataclasses.replace(self, has_disclosed=True)

    @property
    def origin(self) -> str:
        return "://".join(urlsplit(self.root)[:2])

    @property
    def is_hosted(self) -> bool:
        return is_provider_host(urlsplit(self.root).hostname or "")

    def ask(self, path: str, body: Any = None, timeout: float = _TIMEOUT_SECONDS) -> Any:
        """Return the reply's JSON, else its text, or an empty dict if there is no such page."""
        # Our questions go under urllib's name, so that a server's log tells them from the run's.
        headers = {k: v for k, v in self.connection.headers.items() if k.lower() != "user-agent"}
        send = functools.partial(self.send, self.root + path, body, headers, timeout)
        try:
            text = send()
        except LookFailed as failure:
            if failure.status is None:
                raise
            time.sleep(_RETRY_SECONDS)
            text = send()
        try:
            return json.loads(text or "{}")
        except ValueError:
            return text

    def send(self, url: str, body: Any, headers: Mapping[str, str], timeout: float) -> str:
        """Return the reply's text, or "" if the server turns down this kind of request."""
        headers = {k: v for k, v in headers.items() if not _NOT_FORWARDED.fullmatch(k)}
        data = None if body is None else json.dumps(body).encode()
        url = re.sub(r"(?<=://)[^/]*@", "", url, count=1)  # Its password is among the headers.
        url = url.replace(f"+unix://{self.connection.unix_socket}/", "://", 1)
        try:
            request = urllib.request.Request(
                url, data, headers | {"Content-Type": "application/json"}
            )
            with _opener(self.connection, url).open(request, None, timeout) as reply:
                return str(reply.read(_LARGEST_REPLY).decode(errors="replace"))
        except urllib.error.HTTPError as error:
            error.close()
            is_refused = error.code in (401, 403) and self.has_disclosed
            is_transient = error.code in (407, 408, 425, 429) or 500 <= error.code != 501
            if is_refused or is_transient:
                raise LookFailed(error.code) from error
            return ""
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise LookFailed from error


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
        context.load_verify_locations(*([None, verify] if Path(verify).is_dir() else [verify]))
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
