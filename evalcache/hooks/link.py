"""The Unix socket between a process and an owner in another process.

Each side first sends its version on one line. After that come frames, each of which is a length and
a pickle. Only the user can open the socket, so both sides trust what they read.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from evalcache import __version__
from evalcache.errors import EvalcacheError

GREETING = f"evalcache {__version__}\n".encode()
_IDLE_CONNECTIONS = 8
# More replies than this could fill the socket, and then both sides would wait.
_MOST_UNREAD = 100

# A function that the owner may call in the asking process, before it replies.
Callback = Callable[..., Any]


class Outcome(NamedTuple):
    """The owner's reply to a message: its value, or the error to raise."""

    value: Any
    error: BaseException | None
    # Whether the owner is short of file descriptors, so that no connection may lie idle.
    is_crowded: bool


class CallbackRequest(NamedTuple):
    """The owner's request to call the function that came with the message."""

    arguments: tuple[Any, ...]


class NotDelivered(Exception):
    """No owner has got the message."""


class NoReply(Exception):
    """The owner went away after it may have got the message."""


class NotYet(Exception):
    """The reply takes longer than the asker can wait."""

    def __init__(self, finish: Callable[[], Any] | None) -> None:
        # This waits for the reply. It is None if the message has not been sent.
        self.finish = finish


class Channel:
    """One end of a connection, which sends and receives whole frames."""

    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(None)  # The program may have set a default for all sockets.
        self.socket = connection
        self._reader = connection.makefile("rb")

    def greet(self) -> bytes:
        """Send our version, and return the other side's."""
        self.socket.sendall(GREETING)
        return self._reader.readline(100)

    def send(self, value: Any) -> None:
        data = pickle.dumps(value, protocol=5)
        header = len(data).to_bytes(8, "big")
        # One write is quicker for a small frame, but to join a large one would copy it.
        for part in [header + data] if len(data) < 1 << 16 else [header, data]:
            self.socket.sendall(part)

    def is_readable(self, seconds: float) -> bool:
        waiting = select.poll()
        waiting.register(self.socket, select.POLLIN)
        return bool(waiting.poll(seconds * 1000))

    def receive(self) -> Any:
        return pickle.loads(self.receive_bytes())

    def receive_bytes(self) -> bytes:
        header = self._reader.read(8)
        data = self._reader.read(size := int.from_bytes(header, "big"))
        if len(header) < 8 or len(data) < size:
            raise ConnectionResetError
        return data

    def close_in_fork(self) -> None:
        """Drop the descriptor without the reader's lock, which a thread of the parent may hold."""
        if (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


class Link:
    """The connections to one owner. Each carries one question at a time."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._idle: list[Channel] = []
        # The connection of `tell`, and how many of the owner's replies on it are unread.
        self._telling: Channel | None = None
        self._unread = 0
        self._lock = threading.RLock()

    def tell(self, message: Any) -> None:
        """Send a message, and do not wait until the owner has dealt with it."""
        with self._lock:
            if self._unread >= _MOST_UNREAD:
                self.wait_until_heard()
            channel, self._telling = self._telling or self._take(), None
            with _closed_on_error(channel, NotDelivered):
                channel.send(message)
            self._telling, self._unread = channel, self._unread + 1

    def wait_until_heard(self) -> None:
        """Wait until the owner has dealt with all that it was told."""
        with self._lock:
            (channel, unread), self._telling, self._unread = (self._telling, self._unread), None, 0
            if channel:
                with _closed_on_error(channel, NoReply):
                    for _ in range(unread):
                        channel.receive_bytes()
                self._telling = channel

    def ask(self, question: Any, callback: Callback | None, patience: float | None = None) -> Any:
        """Return the owner's reply. With `patience`, raise NotYet rather than wait any longer."""
        if patience and not self._idle:
            raise NotYet(None)  # A new connection may have to wait for an owner that is loading.
        channel = self._take()
        with _closed_on_error(channel, NotDelivered):
            channel.send(question)
            is_late = patience and not channel.is_readable(patience)
        if is_late:
            raise NotYet(lambda: self._receive(channel, callback))
        return self._receive(channel, callback)

    def _receive(self, channel: Channel, callback: Callback | None) -> Any:
        with _closed_on_error(channel, NoReply):
            while isinstance(frame := channel.receive(), CallbackRequest):
                channel.send(callback(*frame.arguments) if callback else None)
        value, error, is_crowded = frame
        if len(self._idle) < _IDLE_CONNECTIONS and not is_crowded:
            self._idle.append(channel)
        else:
            channel.close()
        if error:
            raise error
        return value

    def forget_connections(self) -> None:
        """Let go of those that a fork has copied, as the parent still uses them."""
        if self._telling:
            self._telling.close_in_fork()
        self._telling, self._unread, self._lock = None, 0, threading.RLock()
        while self._idle:
            self._idle.pop().close()

    def _take(self) -> Channel:
        try:
            return self._idle.pop()
        except IndexError:
            channel = Channel(socket.socket(socket.AF_UNIX))
        try:
            channel.socket.connect(self._address)
            greeting = channel.greet()
        except OSError as error:
            channel.close()
            raise NotDelivered from error
        if greeting == GREETING:
            return channel
        channel.close()
        if not greeting:
            raise NotDelivered
        raise EvalcacheError(
            f"This process has loaded evalcache {__version__}, but its run belongs to "
            f"{greeting.decode(errors='replace').strip()}. Leave PYTHONPATH as the run sets it, "
            "or install the same version in both places."
        )


@contextlib.contextmanager
def _closed_on_error(channel: Channel, if_owner_is_gone: type[Exception]) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # After Ctrl-C, the next question would get this one's reply.
        channel.close()
        if isinstance(error, ConnectionError):
            raise if_owner_is_gone from error
        raise
