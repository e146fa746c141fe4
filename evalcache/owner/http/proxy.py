"""A proxy on loopback, for clients in any language. It forwards only where it is told to."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import re
import secrets
import socket
import threading
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from evalcache.errors import EvalcacheError
from evalcache.hooks.computing import own_call
from evalcache.hooks.exchange import (
    SEEN,
    Exchange,
    Outgoing,
    begin_async,
    needs_body,
)
from evalcache.hooks.fetch import Connection
from evalcache.hooks.messages import Reply
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import current

USUAL_ADDRESSES = {
    "OPENAI_BASE_URL": "https://api.openai.com/v1",
    "OPENAI_API_BASE": "https://api.openai.com/v1",
    "ANTHROPIC_BASE_URL": "https://api.anthropic.com",
    "GOOGLE_GEMINI_BASE_URL": "https://generativelanguage.googleapis.com",
    "CO_API_URL": "https://api.cohere.com",
    "OLLAMA_HOST": "http://127.0.0.1:11434",
}
_is_of_one_connection = functools.lru_cache(maxsize=256)(
    re.compile(
        r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|host|expect",
        re.IGNORECASE,
    ).fullmatch
)


@dataclasses.dataclass(frozen=True)
class Proxy:
    """The proxy's socket, and where it forwards to."""

    listener: socket.socket
    # The proxy's URL for each variable, and the address behind each of those.
    variables: dict[str, str]
    upstreams: dict[str, str]


def open_proxy(options: Sequence[str]) -> Proxy:
    """Bind the proxy's socket, given each NAME or NAME=URL of --proxy."""
    addresses = dict(map(_address, options))
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    own = f"http://127.0.0.1:{listener.getsockname()[1]}"
    variables = {name: f"{own}/{secrets.token_hex(16)}" for name in addresses}
    return Proxy(listener, variables, {variables[name]: url for name, url in addresses.items()})


def environment(proxy: Proxy) -> dict[str, str]:
    """Return the command's variables. They exempt loopback from any proxy of the user's."""
    variables = {**os.environ, **proxy.variables}
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        for name in ("no_proxy", "NO_PROXY"):
            exempt = os.environ.get(name) or os.environ.get(name.swapcase())
            variables[name] = ",".join(filter(None, [exempt, "127.0.0.1"]))
    return variables


@contextlib.contextmanager
def serving(proxy: Proxy, run: Run) -> Iterator[None]:
    """Answer the proxy's requests in a thread, until the block ends."""
    loop, stop = asyncio.new_event_loop(), asyncio.Event()
    thread = threading.Thread(target=loop.run_until_complete, args=[_serve(proxy, run, stop)])
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()
        loop.close()


def _address(option: str) -> tuple[str, str]:
    name, _, given = (part.strip() for part in option.partition("="))
    if not re.fullmatch(r"[A-Za-z_]\w*", name):  # It is not repeated, as it may hold a password.
        raise EvalcacheError("--proxy takes a variable, as in: --proxy OPENAI_BASE_URL[=URL]")
    url = given or os.environ.get(name, "").strip() or USUAL_ADDRESSES.get(name)
    if not url:
        raise EvalcacheError(f"{name} is not set. Say where to forward to: --proxy {name}=URL")
    if name == "OLLAMA_HOST" and "://" not in url:
        url = f"http://{url}" if ":" in url else f"http://{url}:11434"
    with contextlib.suppress(ValueError):
        if (parsed := URL(url)).scheme in ("http", "https") and parsed.host and not parsed.query:
            url = str(parsed).rstrip("/")
            return name, run.behind_proxies(url) if (run := current()) else url
    raise EvalcacheError(f"The address for {name} must be an http or https URL, with no query.")


async def _serve(proxy: Proxy, run: Run, stop: asyncio.Event) -> None:
    upstreams = {url.rpartition("/")[2]: address for url, address in proxy.upstreams.items()}

    @functools.lru_cache(maxsize=256)
    def upstream_of(path: str) -> str | None:
        match = re.fullmatch(r"/(\w+)((/[^?]*)?(\?.*)?)", path, re.DOTALL)
        steps = re.split(r"[/\\]", unquote(match[3] or "")) if match else []
        if not match or match[1] not in upstreams or ".." in steps:
            return None
        return upstreams[match[1]] + match[2]

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        url = upstream_of(request.raw_path)
        if not url:
            return web.Response(status=404)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")  # curl waits for this.
        return await _forward(run, client, request, url)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),  # The command's own client decides how long to wait.
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
        trust_env=True,
    ) as client:
        server = web.Server(
            handle, handler_cancellation=True, access_log=None, auto_decompress=False
        )
        runner = web.ServerRunner(server, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, proxy.listener, backlog=1024).start()
        await stop.wait()
        await runner.cleanup()


async def _forward(
    run: Run, client: aiohttp.ClientSession, request: web.BaseRequest, url: str
) -> web.StreamResponse:
    headers = _end_to_end(request.headers.items())
    body: bytes | aiohttp.StreamReader | None = request.content if request.body_exists else None
    exchange = Exchange()
    if not headers.pop(SEEN, None):
        if needs_body(run, request.method, url):
            body = await request.content.read()
        content = b"" if body is None else body if isinstance(body, bytes) else None
        call = Outgoing(request.method, url, headers.items(), content, Connection())
        exchange = await begin_async(run, call, asyncio.to_thread, at_proxy=True)
        headers.update(exchange.added_headers)
    if exchange.reply:
        return await _send(request, exchange.reply)
    with exchange:
        try:
            with own_call():
                upstream = await client.request(
                    request.method,
                    URL(url, encoded=True),
                    headers=headers,
                    data=body,
                    allow_redirects=False,
                )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            message = f"evalcache's proxy got no reply from the server: {type(error).__name__}"
            response = web.json_response({"error": {"message": message}}, status=502)
            exchange.head(response.status, response.headers)
            exchange.record_whole(str(response.text).encode())
            return response
        async with upstream:
            return await _pass_on(request, upstream, exchange)


async def _pass_on(
    request: web.BaseRequest, upstream: aiohttp.ClientResponse, exchange: Exchange
) -> web.StreamResponse:
    exchange.head(upstream.status, upstream.headers)
    response = web.StreamResponse(
        status=upstream.status, headers=_end_to_end(upstream.headers.items())
    )
    try:
        await response.prepare(request)
        async for part in upstream.content.iter_any():
            exchange.feed(part)
            if upstream.content.at_eof():  # Before the client can have it all, and ask again.
                exchange.end(is_cut=False)
            await response.write(part)
    except (aiohttp.ClientError, OSError) as error:
        exchange.end(error=error)
        if request.transport:  # The client must see that the reply broke off.
            request.transport.close()
    exchange.end(is_cut=False)
    return response


async def _send(request: web.BaseRequest, reply: Reply) -> web.StreamResponse:
    if len(reply.pieces) == 1 and not reply.error:
        return web.Response(status=reply.status, headers=reply.headers, body=reply.pieces[0])
    response = web.StreamResponse(status=reply.status, headers=reply.headers)
    with contextlib.suppress(OSError):  # The client may stop reading when it has enough.
        await response.prepare(request)
        for piece in reply.pieces:
            await response.write(piece)
    if reply.error and request.transport:
        request.transport.close()
    return response


def _end_to_end(headers: Iterable[tuple[str, str]]) -> CIMultiDict[str]:
    return CIMultiDict([header for header in headers if not _is_of_one_connection(header[0])])
