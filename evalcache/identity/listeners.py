"""The process on this machine that listens at a server's address."""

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
from typing import Any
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


# Whether each listener that this process has met is a server, by its id.
_verdicts: dict[str, bool] = {}


@dataclasses.dataclass(frozen=True)
class Listener:
    """A listening socket, with the processes that hold it."""

    process: Any
    # The pid and file descriptor of each holder, and the socket's inode where the OS gives it.
    holders: tuple[tuple[int, int], ...]
    inode: int | None
    # The id changes if a worker is replaced, or a process closes its socket and opens another.
    id: str
    # False for a forwarder, whose life says nothing of the server's.
    is_server: bool

    def is_alive(self) -> bool:
        if self.inode is None:
            return all(psutil.pid_exists(pid) for pid, _ in self.holders)
        return all(_inode(*holder) == self.inode for holder in self.holders)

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


def find_listener(server: Server, ask: Callable[[], object]) -> Listener | None:
    """Return None if the address is another machine's, or the process is not ours to see.

    `ask` sends the server a request. A forwarder gives itself away while it passes that on.
    """
    with contextlib.suppress(psutil.Error, OSError, ValueError):
        address: Any = server.connection.unix_socket
        if not (address or server.connection.proxy):
            address = _local_address(server)
        kind = "unix" if isinstance(address, str) else "tcp"
        sockets = _listening_at(address, psutil.net_connections(kind)) if address else []
        if not (pid := next((each.pid for each in sockets if each.pid), None)):
            return None
        holders = _holders(psutil.Process(pid), address, kind)
        process, descriptor = holders[0]
        inode = _inode(process.pid, descriptor)
        name = digest("process", [inode, *(process_id(each) for each, _ in holders)])
        if name not in _verdicts:
            _verdicts[name] = _is_server(process, address, ask)
        held = tuple((each.pid, descriptor) for each, descriptor in holders)
        return Listener(process, held, inode, name, _verdicts[name])
    return None


def _listening_at(address: Any, sockets: list[Any], pid: int | None = None) -> list[Any]:
    """`pid` is the process that holds these sockets, where they do not name it themselves."""
    if isinstance(address, str):
        # An accepted connection has the listener's path too, and psutil gives neither a status.
        rows = map(bytes.split, Path("/proc/net/unix").read_bytes().splitlines())
        inodes = {int(row[6]) for row in rows if row[3:4] == [_LISTENING_FLAG]}
        named = [each for each in sockets if each.laddr == address]
        return [each for each in named if _inode(pid or each.pid, each.fd) in inodes]
    wanted = {(host, address[1]) for host in (address[0], "0.0.0.0", "::")}
    return [each for each in sockets if each.status == psutil.CONN_LISTEN and each.laddr in wanted]


def _holders(process: Any, address: Any, kind: str) -> list[tuple[Any, int]]:
    """Return the process that opened the socket and then its workers, each with its descriptor."""

    def descriptors(holder: Any) -> list[int]:
        with contextlib.suppress(psutil.Error):
            sockets = _listening_at(address, holder.net_connections(kind), holder.pid)
            return [each.fd for each in sockets][:1]
        return []

    while (parent := process.parent()) and descriptors(parent):
        process = parent
    # If the run descends from the server, its own forks hold the socket too, and come and go.
    is_ours = process in (own := psutil.Process(), *own.parents())
    family = [process] if is_ours else [process, *process.children()]
    holders = [(each, descriptor) for each in family for descriptor in descriptors(each)]
    if not holders:
        raise psutil.NoSuchProcess(process.pid)
    return holders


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


def _is_server(process: Any, address: Any, ask: Callable[[], object]) -> bool:
    program = Path(process.exe().removesuffix(" (deleted)")).name
    if not _PYTHON.fullmatch(program):
        return program in _NATIVE_SERVERS
    if any(_PYTHON_GATEWAY.fullmatch(Path(word).name) for word in process.cmdline()[:3]):
        return False
    # A tunnel connects onwards as soon as a client connects, and a proxy when it gets a request.
    before, is_forwarding = _outgoing(process), False
    if not isinstance(address, str):
        with socket.create_connection(address, 1):
            time.sleep(_FORWARDING_SECONDS)
            is_forwarding = bool(_outgoing(process) - before)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        while not (is_forwarding or asking.done()):
            is_forwarding = bool(_outgoing(process) - before)
        asking.result()
    return not (is_forwarding or _outgoing(process) - before)


def _outgoing(process: Any) -> set[Any]:
    connections = process.net_connections("tcp")
    own_ports = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    return {
        each.laddr
        for each in connections
        if each.raddr and own_ports.isdisjoint({each.laddr.port, each.raddr.port})
    }
