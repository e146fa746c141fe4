"""Sends the owner's questions to a server from this process, with the client's own certificates.

A TLS context cannot be passed to another process. So a thread here waits for the owner's questions,
for as long as the process lives.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from urllib.parse import urlsplit

from evalcache.errors import EvalcacheError
from evalcache.hooks import messages
from evalcache.hooks.fetch import Connection, Fetched, Question, fetch
from evalcache.hooks.run import Run

# How the latest call reached each host.
_connections: dict[str, Connection] = {}
# For each owner's address, an event that is set once that owner knows of this process's thread.
_offers: dict[str, threading.Event] = {}


def for_owner(run: Run, url: str, connection: Connection) -> Connection:
    """Return a connection that the run's owner can use to reach the server of a URL."""
    if run.is_owned_here:
        return connection
    is_context = not isinstance(connection.verify, (bool, str))
    if not url.startswith("https") or not (is_context or connection.proxy is None):
        return dataclasses.replace(connection, verify=True) if is_context else connection
    _connections[_host(url)] = connection
    offer = threading.Event()
    if _offers.setdefault(run.address, offer) is offer:
        try:
            threading.Thread(target=_serve, args=(run, offer), daemon=True).start()
        except RuntimeError:  # Python is shutting down.
            offer.set()
    _offers[run.address].wait()
    # If this process has ended by the time of a question, the owner tries the usual authorities.
    verify = True if is_context else connection.verify
    return dataclasses.replace(connection, verify=verify, courier=os.getpid())


def _serve(run: Run, offer: threading.Event) -> None:
    def deliver(question: Question | None) -> Fetched | None:
        offer.set()
        return question and fetch(_connections[_host(question.url)], question)

    try:
        with contextlib.suppress(EvalcacheError):
            run.ask(messages.OfferCourier(os.getpid()), deliver)
    finally:
        offer.set()


@functools.lru_cache(maxsize=256)
def _host(url: str) -> str:
    """Return the host and port, without any password."""
    return urlsplit(url).netloc.rpartition("@")[2].lower()


os.register_at_fork(after_in_child=_offers.clear)
