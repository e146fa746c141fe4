"""Notices when a run posts to another route of a server, as it would to load other weights."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from evalcache.engine.computing import is_computing
from evalcache.engine.watch import disclosing_origins, posts_to
from evalcache.identity.servers import Connection, Server
from evalcache.run.state import current

# These routes only use a model. Any other may change it.
_HARMLESS = re.compile(
    r"[/:]((de)?tokenize|count_?tokens|apply-template|api/show|embed(dings?)?|rerank(ing)?|score"
    r"|classify|pooling|(stream)?generate(_stream|Content)?|completions?|infill|chat|messages|responses"
    r"|transcriptions|moderations)/?$",
    re.IGNORECASE,
)


@contextlib.contextmanager
def other_post(url: str) -> Iterator[None]:
    """Wrap a POST that may change a model. Its server is looked at again before the next hit."""
    with _noted(url) as flush:
        if flush:
            flush()
        yield


@contextlib.asynccontextmanager
async def other_post_async(
    url: str, in_thread: Callable[[Callable[[], None]], Awaitable[None]]
) -> AsyncIterator[None]:
    with _noted(url) as flush:
        if flush:
            await in_thread(flush)
        yield


def open_with_urllib(real: Any, _: Any, connect: Any, request: Any, **options: Any) -> Any:
    with other_post(request.full_url):
        return real(connect, request, **options)


@contextlib.contextmanager
def _noted(url: str) -> Iterator[Callable[[], None] | None]:
    """Yield a function to call before the POST, if answers wait to be checked and stored."""
    run = current()
    if not run or run.off or is_computing() or _HARMLESS.search(url.partition("?")[0]):
        yield None
        return
    origin = Server.at(run.behind_proxies(url), "", Connection()).origin
    try:
        yield run.flush if origin in disclosing_origins(run) else None
    finally:
        posts_to(run, origin).add()
