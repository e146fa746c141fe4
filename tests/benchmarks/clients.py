"""Calls through the `openai` SDK and through the proxy, against a server that takes no time."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

from tests.benchmarks.measuring import in_new_process, prompts, timed_in_session
from tests.support.commands import EVALCACHE, environment
from tests.support.model_server import chat

CALLS, PROXIED, AT_ONCE = 3000, 20_000, 64
USAGE = {"prompt_tokens": 350, "completion_tokens": 3, "total_tokens": 353}
REPLY = json.dumps(chat({"model": "m"}, ["The answer is A."], "stop") | {"usage": USAGE}).encode()
HEADERS = {"content-type": "application/json"}


def bodies(count):
    """The first is sent before the clock starts, as clients import much for it."""
    turns = ([{"role": "user", "content": prompt}] for prompt in prompts(count + 1))
    return [{"model": "m", "messages": messages, "temperature": 0} for messages in turns]


def serve(descriptor):
    from aiohttp import web

    async def answer(request):
        await request.read()
        return web.Response(body=REPLY, headers=HEADERS, status=200 if request.body_exists else 404)

    async def forever():
        runner = web.ServerRunner(web.Server(answer, access_log=None))
        await runner.setup()
        await web.SockSite(runner, socket.socket(fileno=descriptor)).start()
        await asyncio.Event().wait()

    asyncio.run(forever())


@contextlib.contextmanager
def bare_server():
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        script = f"from {__name__} import serve; serve({listener.fileno()})"
        options = {"pass_fds": [listener.fileno()], "env": environment()}
        with subprocess.Popen([sys.executable, "-c", script], **options) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            finally:
                process.kill()


def with_sdk(url, way, is_async):
    """Seconds for a call. `way` is "memory", "uncached" or the name of a store."""
    import httpx2
    import openai

    options = {"base_url": url, "api_key": "dummy"}
    if way == "memory":
        ready = httpx2.MockTransport(lambda _: httpx2.Response(200, content=REPLY, headers=HEADERS))
        options["http_client"] = (httpx2.AsyncClient if is_async else httpx2.Client)(
            transport=ready
        )
    create = (openai.AsyncOpenAI if is_async else openai.OpenAI)(**options).chat.completions.create
    loop, (first, *rest) = asyncio.new_event_loop(), bodies(CALLS)

    async def ask_in_a_loop(asked):
        for body in asked:
            assert (await create(**body)).choices

    def ask(asked):
        if is_async:
            loop.run_until_complete(ask_in_a_loop(asked))
        else:
            assert all(create(**body).choices for body in asked)

    def prepare():
        ask([first])
        return lambda: ask(rest)

    store = None if way in ("memory", "uncached") else way
    return timed_in_session(prepare, store, time.perf_counter) / CALLS


def with_litellm(url):
    import litellm

    litellm.cache = litellm.Cache(type="disk", disk_cache_dir="litellm-cache")
    first, *rest = (body | {"model": "openai/m"} for body in bodies(CALLS))

    def ask(body):
        assert litellm.completion(**body, api_base=url, api_key="dummy").choices

    ask(first)
    start = time.perf_counter()
    for body in rest:
        ask(body)
    return (time.perf_counter() - start) / CALLS


def rate(url):
    """Calls a second from one aiohttp client, to this URL or else to the proxy's."""
    import aiohttp

    address = f"{url or os.environ['OPENAI_BASE_URL']}/chat/completions"
    waiting = iter([json.dumps(body).encode() for body in bodies(PROXIED)])

    async def ask(client, asked):
        for body in asked:
            async with client.post(address, data=body, headers=HEADERS) as reply:
                assert await reply.read() == REPLY

    async def ask_all():
        async with aiohttp.ClientSession() as client:
            await ask(client, [next(waiting)])
            start = time.perf_counter()
            await asyncio.gather(*(ask(client, waiting) for _ in range(AT_ONCE)))
            return PROXIED / (time.perf_counter() - start)

    return asyncio.run(ask_all())


def compared(seconds, floor, name):
    return f"{seconds / floor:.2f}x: {seconds * 1e6:,.0f} µs, {name} {floor * 1e6:,.0f} µs"


def run():
    with bare_server() as url:
        for is_async, sdk in ((True, "async SDK"), (False, "SDK")):
            ways = ("uncached", sdk, "memory", sdk)
            uncached, miss, memory, hit = (in_new_process(with_sdk, url, w, is_async) for w in ways)
            result = compared(hit, memory, "a reply in memory")
            yield f"A hit through the {sdk}", result, "1.5x at most", hit <= 1.5 * memory
            result = compared(miss, uncached, "uncached")
            yield f"A miss through the {sdk}", result, "2x at most", miss <= 2 * uncached
        hit = [in_new_process(with_litellm, url) for _ in ("cold", "warm")][1]
        yield "A hit in LiteLLM's disk cache", compared(hit, memory, "a reply in memory")

        # With --no-http, the client stands for one in another language.
        flags = ["--store", "proxied", "--no-http", "--proxy", f"OPENAI_BASE_URL={url}"]
        prefix = [EVALCACHE, "run", *flags, "--"]
        in_new_process(rate, None, prefix=prefix)
        hits = in_new_process(rate, None, prefix=[*prefix[:-1], "--max-misses", "0", "--"])
        bare = in_new_process(rate, url)
        result = f"{hits / bare:.2f}x: {hits:,.0f} a second, a bare server {bare:,.0f}"
        yield f"Hits through `--proxy`, {AT_ONCE} at a time", result, "0.5x", hits >= bare / 2
