"""The stub for aiohttp: the innermost of a request's middlewares."""

import asyncio
import functools
import http
import inspect
from types import SimpleNamespace
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy

from evalcache.adapters.http.exchange import LARGEST_BODY, Exchange, Outgoing, Reply, begin
from evalcache.adapters.http.other_posts import other_post_async
from evalcache.adapters.http.routes import may_reach_a_model
from evalcache.identity.servers import Connection
from evalcache.run.state import current

# All of a reply is kept anyway, so its reader need not hold the server back.
_NO_FLOW_CONTROL: Any = SimpleNamespace(
    connected=True,
    _reading_paused=False,
    pause_reading=lambda: None,
    resume_reading=lambda *args, **kwargs: None,
)


def request(real: Any, session: Any, *args: Any, **kwargs: Any) -> Any:
    given = kwargs.get("middlewares")
    middlewares = (*(session._middlewares or () if given is None else given), _through_the_cache)
    return real(*args, **kwargs | {"middlewares": middlewares})


async def _through_the_cache(request: Any, send: Any) -> Any:
    run, url, body = current(), str(request.url), request.body
    if socket := getattr(request.session.connector, "path", None):
        url = url.replace("://", f"+unix://{socket}/", 1)
    content = await body.as_bytes() if isinstance(body, aiohttp.BytesPayload) else None
    content = content if body else b""
    if not (run and may_reach_a_model(request.method, url)):
        async with other_post_async(url, content, asyncio.to_thread):
            return await send(request)

    def connection() -> Connection:
        login = request.proxy_auth and {"Proxy-Authorization": request.proxy_auth.encode()}
        verify = (
            request.session.connector._ssl if request.ssl is True and not socket else request.ssl
        )
        return Connection(login or {}, str(request.proxy or ""), verify, socket)

    exchange = begin(run, Outgoing(url, request.headers, content, connection))
    if exchange is None:
        return await send(request)
    with exchange:
        if reply := exchange.quick_hit() or await asyncio.to_thread(exchange.look_up):
            return _response(request, reply)
        response = await send(request)
    exchange.head(response.status, response.headers)
    response.content = _Watched(response.content, exchange)
    return response


class _Parts(aiohttp.StreamReader):
    """Gives its parts one at a time, as a live stream does."""

    def __init__(self) -> None:
        super().__init__(_NO_FLOW_CONTROL, LARGEST_BODY, loop=asyncio.get_running_loop())

    def add(self, part: bytes) -> None:
        self.begin_http_chunk_receiving()
        self.feed_data(part)
        self.end_http_chunk_receiving()

    async def readany(self) -> bytes:
        while not (part := (await self.readchunk())[0]) and not self.at_eof():
            pass
        return part


class _Watched(_Parts):
    def __init__(self, source: aiohttp.StreamReader, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._pump = asyncio.create_task(self._read_all(source))

    async def _read_all(self, source: aiohttp.StreamReader) -> None:
        try:
            with self._exchange:
                async for part, _ in source.iter_chunks():
                    self._exchange.feed(part)
                    self.add(part)
        except Exception as error:
            super().set_exception(error)
        else:
            self._exchange.end(is_cut=False)
            self.feed_eof()

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """The client has closed the response."""
        self._pump.cancel()
        self._exchange.end()
        super().set_exception(*args, **kwargs)


def _response(request: Any, reply: Reply) -> Any:
    known = {
        "request_info": request.request_info,
        "traces": [],
        "loop": asyncio.get_running_loop(),
        "session": request.session,
        "stream_writer": SimpleNamespace(output_size=0),
    }
    arguments = {name: known.get(name) for name in _response_parameters()}
    response = request.response_class(request.method, request.original_url, **arguments)
    response.version, response.status = aiohttp.HttpVersion11, reply.status
    response.reason = http.HTTPStatus(reply.status).phrase
    response._headers = CIMultiDictProxy(CIMultiDict(reply.headers))
    response._raw_headers = tuple((k.encode(), v.encode()) for k, v in reply.headers.items())
    response.content = _Parts()
    for piece in reply.pieces:
        response.content.add(piece)
    response.content.feed_eof()
    return response


@functools.cache
def _response_parameters() -> list[str]:
    """They differ between versions."""
    parameters = inspect.signature(aiohttp.ClientResponse).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
