"""The stub for urllib. Its calls are not cached, but one of them may change a server's model."""

from typing import Any

from evalcache.hooks.computing import Caller, caller
from evalcache.hooks.exchange import other_post
from evalcache.hooks.sessions import current


def do_open(real: Any, handler: Any, connect: Any, request: Any, **options: Any) -> Any:
    run = None if caller() is Caller.EVALCACHE else current()
    with other_post(run, request.full_url, request.data or b""):
        return real(connect, request, **options)
