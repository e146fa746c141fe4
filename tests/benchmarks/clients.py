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
from tests.benchmarks.measuring import cpu_time, in_new_process, prompts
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


def serve(descriptor, seconds):
    from aiohttp import web

    async def answer(request):
        await request.content.read()
        if seconds and request.body_exists:
            await asyncio.sleep(seconds)
        return web.Response(body=REPLY, headers=HEADERS, status=200 if request.body_exists else 404)

    async def forever():
        runner = web.ServerRunner(web.Server(answer, access_log=None))
        await runner.setup()
        await web.SockSite(runner, socket.socket(fileno=descriptor)).start()
        await asyncio.Event().wait()

    asyncio.run(forever())


@contextlib.contextmanager
def bare_server(seconds=0):
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        script = f"from {__name__} import serve; serve({listener.fileno()}, {seconds})"
        options = {"pass_fds": [listener.fileno()], "env": environment()}
        with subprocess.Popen([sys.executable, "-c", script], **options) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            finally:
                process.kill()


def in_turns(asks, asked, size, clock=time.perf_counter):
    """The seconds of each side. They take short turns, so the machine's drift cancels."""
    seconds = [0] * len(asks)
    for start in range(0, len(asked), size):
        for side, ask in enumerate(asks):
            began = clock()
            ask(asked[start : start + size])
            seconds[side] += clock() - began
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
    """CPU seconds for a call under `evalcache run`, in both processes, and for one without."""
    import httpx2

    if is_warm:
        other = httpx2.MockTransport(lambda _: httpx2.Response(200, content=REPLY, headers=HEADERS))
    else:
        real = httpx2.AsyncHTTPTransport if is_async else httpx2.HTTPTransport
        unpatched = {name: getattr(it, "__wrapped__", it) for name, it in vars(real).items()}
        other = type("Uncached", real.__bases__, unpatched)()
    cached, peer = sdk(url, is_async), sdk(url, is_async, other)
    first, *rest = bodies(CALLS)

    def ask_and_store(asked):
        cached(asked)
        current().flush()  # Or the writer's thread would work in the other side's turn.

    in_turns([cached, peer], [first], 1)
    # A turn of misses lasts about as long as the writer would wait.
    asks = [cached if is_warm else ask_and_store, peer]
    return [seconds / CALLS for seconds in in_turns(asks, rest, 300, cpu_time)]


def with_litellm(url):
    import litellm

    litellm.cache = litellm.Cache(type="disk", disk_cache_dir="litellm-cache")
    first, *rest = (body | {"model": "openai/m"} for body in bodies(CALLS))

    def ask(body):
        assert litellm.completion(**body, api_base=url, api_key="dummy").choices

    ask(first)
    start = cpu_time()
    for body in rest:
        ask(body)
    return (cpu_time() - start) / CALLS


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
            prefix = [EVALCACHE, "run", "--store", f"sdk-{is_async}", "--"]
            miss, uncached = in_new_process(with_sdk, url, is_async, False, prefix=prefix)
            hit, memory = in_new_process(with_sdk, url, is_async, True, prefix=prefix)
            result = compared(hit, memory, "a reply in memory")
            yield f"A hit through the {name}", result, "2x at most", hit <= 2 * memory
            result = compared(miss, uncached, "uncached")
            yield f"A miss through the {name}", result
        hit = [in_new_process(with_litellm, url) for _ in ("cold", "warm")][1]
        yield "A hit in LiteLLM's disk cache", compared(hit, memory, "a reply in memory")

        # Without our stubs, the client stands for one in another language.
        command = [EVALCACHE, "run", "--store", "proxied", "--proxy", f"OPENAI_BASE_URL={url}"]
        bare_python = ["--", "env", "-u", "EVALCACHE_RUN"]
        in_new_process(rates, url, prefix=[*command, *bare_python])
        ours, bare = in_new_process(rates, url, prefix=[*command, "--max-misses=0", *bare_python])
        result = f"{ours / bare:.2f}x: {ours:,.0f} a second, a bare server {bare:,.0f}"
        yield f"Hits through `--proxy`, {AT_ONCE} at a time", result, "0.5x", ours >= bare / 2
