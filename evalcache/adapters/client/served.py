"""Asks the run's owner which model really answers at an API client's server."""

import dataclasses
import os
from collections.abc import Callable

from evalcache.hooks import courier, messages
from evalcache.hooks.run import Run
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity


def with_server_evidence(
    run: Run,
    model: ModelIdentity,
    server: Server,
    small_call: Callable[[], str | None] | None,
    *,
    is_named: bool = False,
    max_age: float = 0,
) -> ModelIdentity:
    """Return an API client's identity, with the evidence about its server added.

    The owner may need `small_call`, which asks the model for a few tokens and returns the snapshot
    that the reply names. `is_named` says that the user has named the model's state. Evidence that
    is up to `max_age` seconds old is reused.
    """
    if run.off or model.why_uncached:
        return model
    connection = courier.for_owner(run, server.root, server.connection)
    server = dataclasses.replace(server, connection=connection)
    message = messages.Identify(model, server, os.getpid(), is_named, max_age, bool(small_call))
    return run.ask(message, small_call)


def accepts(run: Run, model: ModelIdentity, snapshot: str) -> bool:
    """Return whether a reply that names `snapshot` may be stored as this model's."""
    return not model.served or run.ask(messages.Accepts(model, snapshot))
