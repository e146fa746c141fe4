"""The guard's third net: the proxy that native code and other programs are pointed at.

It sees plain HTTP whole, and of HTTPS only the host. It installs no certificate and caches nothing.
"""

import base64
import contextlib
import http.client
import json
import socket
import socketserver
import threading
import urllib.request
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, unquote, urlsplit

from evalcache.errors import EvalcacheError
from evalcache.hooks.allowed_hosts import is_among
from evalcache.hooks.computing import own_call
from evalcache.hooks.exchange import DOWNLOAD_METHODS
from evalcache.hooks.messages import EndOfDryRun
from evalcache.hooks.stopping import DRY_RUN, DryRunEnded, end_process
from evalcache.owner import guard
from evalcache.owner.http.routes import proxy_variable_for

if TYPE_CHECKING:
    from evalcache.owner.state import RunState

_OF_ONE_CONNECTION = (
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
)
_PART_SIZE = 1 << 16


class GuardProxy(socketserver.ThreadingTCPServer):
    """Listens on loopback from the moment that it is made, and answers once it has a run."""

    daemon_threads = True
    request_queue_size = 1024
    state: "RunState"

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"

    def start(self, state: "RunState") -> None:
        self.state = state
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Say nothing: either end may hang up at any time."""

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # The socket has been closed.
            while True:
                self.process_request(*self.get_request())


class _Handler(BaseHTTPRequestHandler):
    """Takes one request on each connection, so that none can follow another in unchecked."""

    protocol_version = "HTTP/1.1"
    server: GuardProxy
    rbufsize = 0  # A tunnel's first bytes must not stay behind in a buffer.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("do_"):
            return self._handle
        raise AttributeError(name)

    def log_message(self, *args: Any) -> None:
        """Say nothing: a URL may hold a secret."""

    def _handle(self) -> None:
        self.close_connection = True
        is_tunnel = self.command == "CONNECT"
        url = f"https://{self.path}" if is_tunnel else self.path
        if (
            self.headers["upgrade"] == "h2c"
        ):  # The client goes on in HTTP/1.1, which can be checked.
            del self.headers["upgrade"], self.headers["http2-settings"]
        is_one_request = not (is_tunnel or "upgrade" in self.headers)
        has_body = "transfer-encoding" in self.headers or int(self.headers["content-length"] or 0)
        is_download = is_one_request and self.command in DOWNLOAD_METHODS and not has_body
        if not is_download and not self._is_admitted(url, is_one_request):
            return
        try:
            with own_call():
                upstream, parent = _connect(urlsplit(url), is_tunnel)
        except (OSError, ValueError, http.client.HTTPException):
            return  # With any reply, `until curl ...` would take the server to be up.
        with upstream:
            if is_tunnel:
                self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            else:
                self._send_request(upstream, urlsplit(url), parent, is_one_request)
            if not is_one_request:
                threading.Thread(
                    target=_copy, args=(self.connection, upstream), daemon=True
                ).start()
            _copy(upstream, self.connection)

    def _is_admitted(self, url: str, is_one_request: bool) -> bool:
        state, variable = self.server.state, proxy_variable_for(url)
        advice = f"To cache it, run with: --proxy {variable}. " if variable else ""
        call = guard.UncachedCall(url, None, bool(variable), is_one_request, advice)
        try:
            outcome = guard.admit(state, call)
        except EvalcacheError as error:
            self._refuse(guard.refuse(state, error))
            return False
        if isinstance(outcome, EndOfDryRun):
            end_process(DryRunEnded(0), sends_sigterm=state.run.command_line)
            self._refuse(DRY_RUN)
            return False
        if variable and is_one_request:
            state.warn(
                f"A program or native code sent a model call past the cache. {advice.strip()}"
            )
        return True

    def _send_request(
        self,
        upstream: socket.socket,
        url: SplitResult,
        parent: SplitResult | None,
        is_one_request: bool,
    ) -> None:
        target = self.path if parent else (url.path or "/") + (f"?{url.query}" if url.query else "")
        headers = {"Connection": "close" if is_one_request else "Upgrade"} | _login(parent)
        kept = [(k, v) for k, v in self.headers.items() if k.lower() not in _OF_ONE_CONNECTION]
        lines = [f"{name}: {value}" for name, value in (*kept, *headers.items())]
        head = "\r\n".join([f"{self.command} {target} HTTP/1.1", *lines, "", ""])
        upstream.sendall(head.encode("latin-1"))
        for part in self._body():
            upstream.sendall(part)

    def _body(self) -> Iterator[bytes]:
        """Yield the request's body as it was sent, and not a byte more."""
        if "transfer-encoding" not in self.headers:
            yield from self._read(int(self.headers["content-length"] or 0))
            return
        size = None
        while size != 0:
            yield (line := self.rfile.readline(1024))
            size = int(line.partition(b";")[0], 16)
            yield from self._read(size + 2)

    def _read(self, size: int) -> Iterator[bytes]:
        while size and (part := self.rfile.read(min(size, _PART_SIZE))):
            size -= len(part)
            yield part

    def _refuse(self, text: str) -> None:
        for _ in self._body():  # A client that is still sending would get a reset in its place.
            pass
        body = json.dumps({"error": {"message": f"evalcache: {text}"}}).encode()
        self.send_response(400)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def _connect(url: SplitResult, is_tunnel: bool) -> tuple[socket.socket, SplitResult | None]:
    """Return a connection towards the server, and the user's own proxy if it leads through that."""
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    if url.scheme == "https" and not is_tunnel:
        raise ValueError("It would go out unencrypted.")
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if (
        not address
        or is_among(["localhost"], host, port)
        or urllib.request.proxy_bypass(url.netloc)
    ):
        return socket.create_connection((host, port)), None
    parent = urlsplit(address if "://" in address else f"http://{address}")
    connection = http.client.HTTPConnection(parent.hostname or "", parent.port)
    if is_tunnel:
        connection.set_tunnel(host, port, _login(parent))
    connection.connect()
    return connection.sock, parent


def _login(parent: SplitResult | None) -> dict[str, str]:
    if not (parent and parent.username):
        return {}
    secret = f"{unquote(parent.username)}:{unquote(parent.password or '')}".encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(secret).decode()}"}


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while part := source.recv(_PART_SIZE):
            target.sendall(part)
        target.shutdown(socket.SHUT_WR)
