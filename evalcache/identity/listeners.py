"""Finds the process on this machine that listens at a server's address.

While that process lives, the same server is taken to be answering. That does not hold for a
forwarder, such as a tunnel or a proxy, so this file also tells servers from forwarders.
"""

import contextlib
import dataclasses
import ipaddress
import os
import re
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from evalcache.canonical import digest
from evalcache.identity.servers import Server

# Only these programs are taken for the model's server. Any other, such as ssh, docker-proxy or
# nginx, may outlive the server behind it.
_PYTHON = re.compile(r"(python|pypy)[\d.]*t?", re.IGNORECASE)
_NATIVE_SERVERS = ("llama-server", "ollama", "text-generation-router")
_PYTHON_GATEWAY = re.compile(r"litellm|mitm(dump|proxy|web)|(sglang|vllm)[_-]router.*|sshuttle")
# How long a tunnel has to open its own connection, once it has ours.
_FORWARDING_SECONDS = 0.1
# Linux marks a listening socket with these flags in /proc/net/unix.
_LISTENING_FLAG = b"00010000"

# Telling a server from a forwarder takes time, so it is done once for each listener.
_is_server_by_id: dict[str, bool] = {}


class _Holder(NamedTuple):
    """A process that has the listening socket open, and its file descriptor for it."""

    process: Any
    descriptor: int


@dataclasses.dataclass(frozen=True)
class Listener:
    """A listening socket, with the processes that hold it."""

    # The psutil.Process that opened the socket.
    process: Any
    # The pid and file descriptor of each holder, and the socket's inode where the OS gives it.
    holders: tuple[tuple[int, int], ...]
    inode: int | None
    # The id changes if a worker is replaced, or a process closes its socket and opens another.
    id: str
    # This is False for a forwarder, whose life says nothing of the server's.
    is_server: bool

    def is_alive(self) -> bool:
        """Return whether all its processes still hold the socket, or without an inode, live."""
        if self.inode is None:
            return all(psutil.pid_exists(pid) for pid, _ in self.holders)
        return all(_inode(*holder) == self.inode for holder in self.holders)

    def find_process(self, is_wanted: Callable[[list[str]], bool]) -> Any:
        """Return the listening process if its command line is the wanted one.

        Otherwise, for a server, return its one child with such a line, or None.
        """
        with contextlib.suppress(psutil.Error):
            if is_wanted(self.process.cmdline()):
                return self.process
            children = [child for child in self.process.children() if is_wanted(child.cmdline())]
            if len(children) == 1 and self.is_server:
                return children[0]
        return None


def process_id(process: Any) -> list[Any]:
    """Return a process's host, pid and start time, which tell it from a later one with its pid."""
    # Linux works a start time out from the boot time, which moves when the clock is set.
    since_boot = round(process.create_time() - psutil.boot_time(), 2)
    return [socket.gethostname(), process.pid, since_boot]


def find_listener(server: Server, ask: Callable[[], object]) -> Listener | None:
    """Return the listener at a server's address.

    Return None if the address is another machine's, or if we may not inspect the process.
    `ask` sends the server a request. A forwarder gives itself away while it passes that on.
    """
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        address: Any = server.connection.unix_socket
        if not (address or server.connection.proxy):
            address = _local_address(server)
        if not address:
            return None
        kind = "unix" if isinstance(address, str) else "tcp"
        sockets = _listening_at(address, psutil.net_connections(kind))
        pid = next((each.pid for each in sockets if each.pid), None)
        if not pid:
            return None
        holders = _find_holders(psutil.Process(pid), address, kind)
        process, descriptor = holders[0]
        inode = _inode(process.pid, descriptor)
        listener_id = digest("process", [inode, *(process_id(each.process) for each in holders)])
        if listener_id not in _is_server_by_id:
            _is_server_by_id[listener_id] = _is_server(process, address, ask)
        descriptors = tuple((each.process.pid, each.descriptor) for each in holders)
        return Listener(process, descriptors, inode, listener_id, _is_server_by_id[listener_id])
    return None


def _listening_at(address: Any, sockets: list[Any], pid: int | None = None) -> list[Any]:
    """Return those of psutil's sockets that listen at a path, or at a host and port.

    `pid` is the process that holds these sockets, where they do not name it themselves.
    """
    if isinstance(address, str):
        # An accepted connection has the listener's path too, and psutil gives neither a status.
        rows = map(bytes.split, Path("/proc/net/unix").read_bytes().splitlines())
        inodes = {int(row[6]) for row in rows if row[3:4] == [_LISTENING_FLAG]}
        named = [each for each in sockets if each.laddr == address]
        return [each for each in named if _inode(pid or each.pid, each.fd) in inodes]
    wanted = {(host, address[1]) for host in (address[0], "0.0.0.0", "::")}
    return [each for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr in wanted]


def _find_holders(process: Any, address: Any, kind: str) -> list[_Holder]:
    """Return the process that opened the socket and then its workers, each with its descriptor."""

    def descriptors(holder: Any) -> list[int]:
        with contextlib.suppress(psutil.Error):
            sockets = _listening_at(address, holder.net_connections(kind), holder.pid)
            return [each.fd for each in sockets][:1]
        return []

    while (parent := process.parent()) and descriptors(parent):
        process = parent
    # If the run descends from the server, its own forks hold the socket too, and come and go.
    this_process = psutil.Process()
    family = [process]
    if process not in (this_process, *this_process.parents()):
        family += process.children()
    holders = [_Holder(each, descriptor) for each in family for descriptor in descriptors(each)]
    if not holders:
        raise psutil.NoSuchProcess(process.pid)
    return holders


def _local_address(server: Server) -> tuple[str, int] | None:
    """Return the IP address and port that a client reaches, or None if not on this machine."""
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


def _is_server(process: Any, address: Any, ask: Callable[[], object]) -> bool:
    """Return whether a process answers requests itself, and does not forward them."""
    program = Path(process.exe().removesuffix(" (deleted)")).name
    if not _PYTHON.fullmatch(program):
        return program in _NATIVE_SERVERS
    if any(_PYTHON_GATEWAY.fullmatch(Path(word).name) for word in process.cmdline()[:3]):
        return False
    return not _is_forwarder(process, address, ask)


def _is_forwarder(process: Any, address: Any, ask: Callable[[], object]) -> bool:
    """Return whether a process opens a connection of its own while it is being asked.

    A tunnel connects onwards as soon as a client connects, and a proxy when it gets a request.
    """
    before, is_forwarding = _outgoing_connections(process), False
    if not isinstance(address, str):
        with socket.create_connection(address, 1):
            time.sleep(_FORWARDING_SECONDS)
            is_forwarding = bool(_outgoing_connections(process) - before)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        while not (is_forwarding or asking.done()):
            is_forwarding = bool(_outgoing_connections(process) - before)
        asking.result()
    return is_forwarding or bool(_outgoing_connections(process) - before)


def _outgoing_connections(process: Any) -> set[Any]:
    connections = process.net_connections("tcp")
    own_ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    return {
        each.laddr
        for each in connections
        if each.raddr and own_ports.isdisjoint({each.laddr.port, each.raddr.port})
    }
