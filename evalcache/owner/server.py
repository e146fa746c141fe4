"""The owner's end of the Unix socket. Each connection has a thread, which answers in turn."""

import contextlib
import multiprocessing.util
import os
import pickle
import resource
import shutil
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalcache.errors import EvalcacheError
from evalcache.hooks.link import GREETING, Callback, CallbackRequest, Channel, Outcome

# macOS allows a socket's path 104 bytes, and our own part of it takes 25.
_LONGEST_TEMPORARY_FOLDER = 75
_CLOSING_SECONDS = 30
_PAUSE_SECONDS = 0.005

Answer = Callable[[str, Any, Callback | None], Any]


class Server:
    """The socket, which listens from the moment that it is made. Clients wait until `start`."""

    def __init__(self) -> None:
        try:
            home = tempfile.gettempdir()
            home = home if len(os.fsencode(home)) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
            # Only the user can enter this folder, and so only the user can open the socket.
            self._folder = tempfile.mkdtemp(prefix="evalcache-", dir=home)
            self.address = f"{self._folder}/owner"
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.settimeout(None)
            self._listener.bind(self.address)
            Path(self.address).chmod(0o600)
            self._listener.listen(1024)
        except OSError as error:
            raise EvalcacheError(
                f"Cannot make the run's socket in the temporary folder: {error.strerror or error}. "
                "Name another folder in TMPDIR."
            ) from error
        self._threads: dict[Channel, threading.Thread] = {}
        self._starting = threading.Lock()
        self._is_closed = False
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_files = sys.maxsize if limit == resource.RLIM_INFINITY else limit
        # Unlike atexit, this also runs in a pool's worker, and does not run in a fork.
        multiprocessing.util.Finalize(None, self.close, exitpriority=-1)
        os.register_at_fork(after_in_child=self._close_in_fork)

    def start(self, answer: Answer) -> None:
        """Begin to give each message to `answer`. A second call does nothing."""
        if self._starting.acquire(blocking=False):
            threading.Thread(
                target=self._accept, args=[answer], name="evalcache", daemon=True
            ).start()

    def close(self) -> None:
        """Answer the messages that have come. Whoever sends another finds the run ended."""
        self._is_closed = True
        shutil.rmtree(self._folder, ignore_errors=True)
        threads = dict(self._threads)
        for connection in (self._listener, *(channel.socket for channel in threads)):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in threads.values():
            with contextlib.suppress(RuntimeError):  # It has not started yet.
                thread.join(max(0, deadline - time.monotonic()))

    def _accept(self, answer: Answer) -> None:
        while not self._is_closed:
            if len(self._threads) >= self._most_files // 2:  # The rest are for the store.
                time.sleep(_PAUSE_SECONDS)
                continue
            try:
                channel = Channel(self._listener.accept()[0])
            except OSError:  # With too many files open, the client waits until some are closed.
                time.sleep(_PAUSE_SECONDS)
                continue
            thread = threading.Thread(target=self._serve, args=[channel, answer], daemon=True)
            self._threads[channel] = thread
            if self._is_closed:
                channel.socket.shutdown(socket.SHUT_RD)
            try:
                thread.start()
            except RuntimeError:  # No more threads can start, so the client must not wait for one.
                del self._threads[channel]
                channel.close()

    def _serve(self, channel: Channel, answer: Answer) -> None:
        callback = RemoteCallback(channel, self._is_crowded)
        try:
            with contextlib.suppress(OSError):
                if channel.greet() == GREETING:
                    while True:
                        value, error = _result(channel.receive_bytes(), answer, callback)
                        channel.send(Outcome(value, error, self._is_crowded()))
        finally:
            del self._threads[channel]
            channel.close()

    def _is_crowded(self) -> bool:
        """Return whether connections take a quarter of the files that this process may open."""
        if len(self._threads) >= self._most_files // 4:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with contextlib.suppress(ValueError, OSError):  # The limit can go no higher.
                resource.setrlimit(resource.RLIMIT_NOFILE, (2 * self._most_files, hard))
                self._most_files *= 2
        return len(self._threads) >= self._most_files // 4

    def _close_in_fork(self) -> None:
        """If a fork kept the socket open, a killed owner's children would wait for it for ever."""
        self._listener.close()
        for channel in list(self._threads):
            channel.close_in_fork()
        self._threads = {}


class RemoteCallback:
    """Calls the function that the process at the other end has sent along with its message."""

    def __init__(self, channel: Channel, is_crowded: Callable[[], bool]) -> None:
        self._channel, self.is_crowded = channel, is_crowded
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        """Return None if that process has gone."""
        with self._lock, contextlib.suppress(OSError, ValueError):
            self._channel.send(CallbackRequest(arguments))
            return self._channel.receive()
        return None

    def wait_until_gone(self) -> None:
        """Wait until the process closes its end, without taking any of its replies."""
        with contextlib.suppress(OSError):
            while self._channel.socket.recv(1, socket.MSG_PEEK):
                with self._lock:  # That was the reply to a call, which its caller will take.
                    pass


def _result(frame: bytes, answer: Answer, callback: Callback) -> tuple[Any, Exception | None]:
    try:
        run_id, message = pickle.loads(frame)
        return answer(run_id, message, callback), None
    except EvalcacheError as error:
        return None, error
    except Exception as error:  # The asker must not wait for ever, and may lack the error's class.
        traceback.print_exc()
        return None, EvalcacheError(f"The run's owner failed: {error!r}")
