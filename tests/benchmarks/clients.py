"""Calls through the `openai` SDK and through the proxy, against a server that takes no time."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
import time

from evalcache.hooks.sessions import current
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


def in_turns(asks, asked, size):
    """The seconds of each side. They take short turns, so the machine's drift cancels."""
    seconds = [0] * len(asks)
    for start in range(0, len(asked), size):
        for side, ask in enumerate(asks):
            began = time.perf_counter()
            ask(asked[start : start + size])
            seconds[side] += time.perf_counter() - began
    return seconds


def sdk(url, is_async, transport=None):
    """A function that sends a list of bodies, one after another."""
    import httpx2
    import openai

    options = {"base_url": url, "api_key": "dummy"}
    if transport:
        client = httpx2.AsyncClient if is_async else httpx2.Client
        options["http_client"] = client(transport=transport)
    create = (openai.AsyncOpenAI if is_async else openai.OpenAI)(**options).chat.completions.create
    loop = asyncio.new_event_loop()

    async def ask_in_a_loop(asked):
        for body in asked:
            assert (await create(**body)).choices

    def ask(asked):
        if is_async:
            loop.run_until_complete(ask_in_a_loop(asked))
        else:
            assert all(create(**body).choices for body in asked)

    return ask


def with_sdk(url, is_async, is_warm):
    """Seconds for a call under evalcache, its session's start and end included, and without."""
    import httpx2

    if is_warm:
        other = httpx2.MockTransport(lambda _: httpx2.Response(200, content=REPLY, headers=HEADERS))
    else:  # A copy of the class, from before the session patches it.
        real = httpx2.AsyncHTTPTransport if is_async else httpx2.HTTPTransport
        other = type("Uncached", real.__bases__, dict(vars(real)))()
    cached, peer = sdk(url, is_async), sdk(url, is_async, other)
    (first, *rest), seconds = bodies(CALLS), []

    def ask_and_store(asked):
        cached(asked)
        current().flush()  # Or the writer's thread would work in the other side's turn.

    def prepare():
        in_turns([cached, peer], [first], 1)
        # A turn of misses lasts about as long as the writer would wait.
        asks, size = ([cached, peer], 50) if is_warm else ([ask_and_store, peer], 300)
        return lambda: seconds.extend(in_turns(asks, rest, size))

    both = timed_in_session(prepare, f"sdk-{is_async}", time.perf_counter)
    return (both - seconds[1]) / CALLS, seconds[1] / CALLS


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


def rates(url):
    """Calls a second from one aiohttp client: to the proxy, and to this URL."""
    import aiohttp

    first, *rest = (json.dumps(body).encode() for body in bodies(PROXIED))

    async def ask(base, asked):
        for body in asked:
            async with client.post(f"{base}/chat/completions", data=body, headers=HEADERS) as reply:
                assert await reply.read() == REPLY

    async def ask_all(base, asked):
        waiting = iter(asked)
        await asyncio.gather(*(ask(base, waiting) for _ in range(AT_ONCE)))

    loop = asyncio.new_event_loop()
    client = aiohttp.ClientSession(loop=loop)
    asks = [
        lambda asked, base=base: loop.run_until_complete(ask_all(base, asked))
        for base in (os.environ["OPENAI_BASE_URL"], url)
    ]
    in_turns(asks, [first], 1)
    seconds = in_turns(asks, rest, 1000)
    loop.run_until_complete(client.close())
    return [PROXIED / each for each in seconds]


def compared(seconds, floor, name):
    return f"{seconds / floor:.2f}x: {seconds * 1e6:,.0f} µs, {name} {floor * 1e6:,.0f} µs"


def run():
    with bare_server() as url:
        for is_async, name in ((True, "async SDK"), (False, "SDK")):
            miss, uncached = in_new_process(with_sdk, url, is_async, False)
            hit, memory = in_new_process(with_sdk, url, is_async, True)
            result = compared(hit, memory, "a reply in memory")
            yield f"A hit through the {name}", result, "1.5x at most", hit <= 1.5 * memory
            result = compared(miss, uncached, "uncached")
            yield f"A miss through the {name}", result, "2x at most", miss <= 2 * uncached
        hit = [in_new_process(with_litellm, url) for _ in ("cold", "warm")][1]
        yield "A hit in LiteLLM's disk cache", compared(hit, memory, "a reply in memory")

        # Without our stubs, the client stands for one in another language.
        command = [EVALCACHE, "run", "--store", "proxied", "--proxy", f"OPENAI_BASE_URL={url}"]
        bare_python = ["--", "env", "-u", "EVALCACHE_RUN"]
        in_new_process(rates, url, prefix=[*command, *bare_python])
        ours, bare = in_new_process(rates, url, prefix=[*command, "--max-misses=0", *bare_python])
        result = f"{ours / bare:.2f}x: {ours:,.0f} a second, a bare server {bare:,.0f}"
        yield f"Hits through `--proxy`, {AT_ONCE} at a time", result, "0.5x", ours >= bare / 2
