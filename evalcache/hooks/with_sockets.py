"""The guard's second net: it sees what Python code sends past the hooked clients.

A request through `http.client` is checked by its method, path and headers. Of any other TCP
connection nothing is known, so a guard refuses it unless it comes from a library that only links
processes.
"""

from __future__ import annotations

import errno
import functools
import re
import socket
import sys
from types import FrameType
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.hooks import messages, start
from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.exchange import DOWNLOAD_METHODS, is_sending
from evalcache.hooks.sessions import current
from evalcache.hooks.stderr import say
from evalcache.hooks.stopping import DRY_RUN, DryRunEnded, end_process

# These packages open connections on behalf of their callers.
_CARRIERS = ("asyncio", "contextlib", "socket", "ssl", "urllib3")
# A guard lets these packages connect, as they only link the processes of one job. It trusts `http`
# too, because `end_headers` checks each of its requests.
_TRUSTED = (
    "accelerate", "debugpy", "deepspeed", "evalcache", "http", "joblib",
    "multiprocessing", "nanotron", "_pydevd_bundle", "ray", "sglang", "torch", "vllm",
)  # fmt: skip
_MOST_NAMES = 1024
_HAS_BODY = re.compile(r"^(transfer-encoding:|content-length: *0*[1-9])", re.I | re.M)
_UPGRADES = re.compile(r"^upgrade:", re.I | re.M)

# The name that each address was looked up under. A refusal and --allow go by that.
_names: dict[str, str] = {}


def getaddrinfo(real: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
    """Resolve a name as usual, and remember it for its addresses."""
    found = real(host, *args, **kwargs)
    if len(_names) > _MOST_NAMES:
        _names.clear()
    name = host.decode(errors="replace") if isinstance(host, bytes) else host
    _names.update({address[0]: name for *_, address in found if name and address[0] != name})
    return found


def connect(real: Any, connection: Any, address: Any) -> Any:
    """Connect, unless a guard refuses the connection."""
    _check_connection(connection, address)
    return real(connection, address)


def connect_ex(real: Any, connection: Any, address: Any) -> Any:
    """Do as `connect`, but return the error's number."""
    try:
        _check_connection(connection, address)
    except ConnectionRefusedError as error:
        # The caller gets only a number, and may be waiting in a loop for a port to open.
        _say_once(str(error.strerror).removeprefix("evalcache: "))
        return errno.ECONNREFUSED
    return real(connection, address)


def end_headers(real: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
    """Send a request of `http.client`, unless a guard refuses it."""
    if connection._buffer and not is_sending():
        try:
            _check_request(connection, b"\n".join(connection._buffer).decode("latin-1"))
        except ConnectionRefusedError:
            connection._buffer.clear()
            connection.close()
            raise
    return real(connection, *args, **kwargs)


@functools.lru_cache(maxsize=16)
def _say_once(text: str) -> None:
    say(text)


def _check_request(connection: Any, head: str) -> None:
    method, url, _ = head.split(" ", 2)
    upgrades = bool(_UPGRADES.search(head))
    if method.upper() not in DOWNLOAD_METHODS or upgrades or _HAS_BODY.search(head):
        host = connection._tunnel_host or connection.host
        origin = _origin(host, connection._tunnel_port or connection.port)
        _ask(url if "://" in url.partition("?")[0] else origin + url, is_one_request=not upgrades)


def _check_connection(connection: Any, address: Any) -> None:
    is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
    is_tcp = is_tcp and connection.type == socket.SOCK_STREAM
    if is_tcp and not is_sending() and _calling_package() not in _TRUSTED:
        host, port = address[:2]
        _ask(_origin(_names.get(host, host), port), is_one_request=False)


def _calling_package() -> str:
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module not in (__name__, start.__name__) and module.partition(".")[0] not in _CARRIERS:
            # A script's own `ray.py` is in no package.
            return getattr(frame.f_globals.get("__spec__"), "parent", "").partition(".")[0]
        frame = frame.f_back
    return ""


def _origin(host: Any, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in str(host) else f"tcp://{host}:{port}"


def _ask(url: str, *, is_one_request: bool) -> None:
    """Raise as a closed port would, unless the run lets this through."""
    if caller() in (Caller.MODEL, Caller.EVALCACHE) or not (run := current()):
        return
    if not (run.guard or is_one_request):
        return
    try:
        outcome = run.ask(messages.Unhooked(url, is_one_request))
    except EvalcacheError as error:
        if run.guard:
            raise ConnectionRefusedError(errno.ECONNREFUSED, f"evalcache: {error}") from None
        return
    if isinstance(outcome, messages.EndOfDryRun):
        end_process(DryRunEnded(0), sends_sigterm=run.command_line)
        raise ConnectionRefusedError(errno.ECONNREFUSED, f"evalcache: {DRY_RUN}")
