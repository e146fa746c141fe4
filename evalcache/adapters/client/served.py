"""Asks the run's owner who answers at a model's server."""

import dataclasses
import os
from collections.abc import Callable

from evalcache.hooks import courier, messages
from evalcache.hooks.run import Run
from evalcache.identity.servers import Server
from evalcache.keys import ModelIdentity


def as_served(
    run: Run,
    model: ModelIdentity,
    server: Server,
    small_call: Callable[[], str | None] | None,
    *,
    is_named: bool = False,
    max_age: float = 0,
) -> ModelIdentity:
    """Add the evidence about a server to the identity of its client.

    `small_call` asks for a few tokens, and returns the model that the reply names.
    """
    if run.off or model.doubt:
        return model
    connection = courier.for_owner(run, server.root, server.connection)
    server = dataclasses.replace(server, connection=connection)
    asked = messages.Identify(model, server, os.getpid(), is_named, max_age, bool(small_call))
    return run.ask(asked, small_call)


def accepts(run: Run, model: ModelIdentity, snapshot: str) -> bool:
    """Return whether a reply that names `snapshot` may be stored as this model's."""
    return not model.served or run.ask(messages.Accepts(model, snapshot))
