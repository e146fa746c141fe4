"""The process on this machine that listens at a server's address."""

import contextlib
import dataclasses
import functools
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from evalcache.canonical import digest
from evalcache.identity.servers import Server

# Only these programs are taken for the model's server. Any other, such as ssh, docker-proxy or
# nginx, may outlive the server behind it.
_SERVER_PROGRAM = re.compile(
    r"(python|pypy)[\d.]*t?|llama-server|ollama|text-generation-router", re.I
)
_PYTHON_GATEWAY = re.compile(r"litellm|mitm(dump|proxy|web)|(sglang|vllm)[_-]router.*|sshuttle")
# How long a tunnel has to open its own connection, once it has ours.
_FORWARDING_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Listener:
    process: Any
    descriptor: int
    # One process may close its socket and open another for the next model.
    inode: int | None
    # False for a forwarder, whose life says nothing of the server's.
    is_server: bool

    @functools.cached_property
    def id(self) -> str:
        return digest("process", [process_id(self.process), self.inode])

    def is_alive(self) -> bool:
        if self.inode is None:
            return bool(self.process.is_running())
        return _inode(self.process.pid, self.descriptor) == self.inode

    def find_process(self, is_wanted: Callable[[list[str]], bool]) -> Any:
        """Return the listener if its command line fits, or else the one child whose line does."""
        with contextlib.suppress(psutil.Error):
            if is_wanted(self.process.cmdline()):
                return self.process
            children = [child for child in self.process.children() if is_wanted(child.cmdline())]
            if len(children) == 1 and self.is_server:
                return children[0]
        return None


def process_id(process: Any) -> list[Any]:
    # Linux works a start time out from the boot time, which moves when the clock is set.
    since_boot = round(process.create_time() - psutil.boot_time(), 2)
    return [socket.gethostname(), process.pid, since_boot]


def find_listener(server: Server) -> Listener | None:
    """Return None if the address is another machine's, or the process is not ours to see."""
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        if path := server.connection.unix_socket:
            address: Any = path
            sockets = [each for each in psutil.net_connections("unix") if each.laddr == path]
        elif not server.connection.proxy and (address := _local_address(server)):
            hosts = (address[0], "0.0.0.0", "::")
            sockets = [
                each
                for each in psutil.net_connections("tcp")
                if each.status == psutil.CONN_LISTEN
                and each.laddr.port == address[1]
                and each.laddr.ip in hosts
            ]
        else:
            return None
        # A server's workers share its socket, and come and go.
        owners = [(psutil.Process(each.pid), each.fd) for each in sockets if each.pid]
        process, descriptor = min(owners, key=lambda it: (it[0].create_time(), it[0].pid, it[1]))
        inode = _inode(process.pid, descriptor)
        return Listener(process, descriptor, inode, _is_server(process, address, inode))
    return None


def _local_address(server: Server) -> tuple[str, int] | None:
    parts = urlsplit(server.root)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    own = {address.address for each in psutil.net_if_addrs().values() for address in each}
    for *_, address in socket.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM):
        host = ipaddress.ip_address(address[0])
        if not (str(host) in own or host.is_loopback or host.is_unspecified):
            return None
        # `localhost` names two addresses, and a client takes the first that answers.
        with contextlib.suppress(OSError), socket.create_connection((str(host), port), 1) as opened:
            return opened.getpeername()[:2]  # type: ignore[no-any-return]
    return None


def _inode(pid: int, descriptor: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/fd/{descriptor}").st_ino  # noqa: PTH116
    except OSError:
        return None


@functools.lru_cache(maxsize=64)
def _is_server(process: Any, address: Any, inode: int | None) -> bool:
    if not _SERVER_PROGRAM.fullmatch(Path(process.exe().removesuffix(" (deleted)")).name):
        return False
    if any(_PYTHON_GATEWAY.fullmatch(Path(word).name) for word in process.cmdline()[:3]):
        return False
    if isinstance(address, str):
        return True
    # A tunnel that is written in Python shows itself by connecting onwards as soon as we connect.
    before = _outgoing(process)
    with socket.create_connection(address, 1):
        time.sleep(_FORWARDING_SECONDS)
        return _outgoing(process) <= before


def _outgoing(process: Any) -> set[Any]:
    connections = process.net_connections("tcp")
    own_ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    return {
        each.laddr
        for each in connections
        if each.raddr and own_ports.isdisjoint({each.laddr.port, each.raddr.port})
    }
