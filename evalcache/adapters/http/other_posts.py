"""Notices when a run posts to another route of a server, as it would to load other weights."""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

from evalcache.canonical import digest
from evalcache.engine.computing import is_computing
from evalcache.engine.watch import disclosing_origins, posts_to
from evalcache.identity.secrets import without_secrets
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
def other_post(url: str, body: Any) -> Iterator[None]:
    """Wrap a POST that may change a model. Its server is looked at again before the next hit."""
    with _noted(url, body) as flush:
        if flush:
            flush()
        yield


@contextlib.asynccontextmanager
async def other_post_async(
    url: str, body: Any, in_thread: Callable[[Callable[[], None]], Awaitable[None]]
) -> AsyncIterator[None]:
    with _noted(url, body) as flush:
        if flush:
            await in_thread(flush)
        yield


def open_with_urllib(real: Any, _: Any, connect: Any, request: Any, **options: Any) -> Any:
    with other_post(request.full_url, request.data or b""):
        return real(connect, request, **options)


@contextlib.contextmanager
def _noted(url: str, body: Any) -> Iterator[Callable[[], None] | None]:
    """Yield a function to call before the POST, if answers wait to be checked and stored."""
    run = current()
    if not run or run.off or is_computing() or _HARMLESS.search(url.partition("?")[0]):
        yield None
        return
    url = run.behind_proxies(url)
    origin = Server.at(url, "", Connection()).origin
    try:
        yield run.flush if origin in disclosing_origins(run) else None
    finally:
        # A body that we cannot read may be another in every run.
        sent = [without_secrets(url), body if isinstance(body, bytes | str) else run.id]
        posts_to(run, origin).append(digest("post", sent)[:16].encode())
