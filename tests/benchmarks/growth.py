"""How space, memory and time grow with a job: agents, images, many models and calls in flight."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.benchmarks.clients import bare_server
from tests.support.commands import EVALCACHE, environment, execute

TURN_BYTES, IMAGE_BYTES = 2300, 500_000
MB = 1e6

# The scripts import only the standard library, so that the memory is evalcache's.
PRELUDE = """
import base64, json, random, string, sys, urllib.request
url, numbers = sys.argv[1] + "/chat/completions", list(map(int, sys.argv[2:]))
def post(messages, model="m", **options):
    body = json.dumps({"model": model, "messages": messages, "temperature": 0, **options})
    return json.load(urllib.request.urlopen(url, body.encode()))["choices"][0]["message"]
"""
CONVERSATIONS = f"""
count, turns = numbers
rng = random.Random(0)
words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(30_000)]
histories = [[] for _ in range(count)]
for turn in range(turns):
    for history in histories:
        text = " ".join(rng.choices(words, k=500))[:{TURN_BYTES}]
        history.append({{"role": "user", "content": text}})
        history.append(post(history))
"""
IMAGES = f"""
for number in range(*numbers):
    data = base64.b64encode(random.Random(number).randbytes({IMAGE_BYTES * 3 // 4})).decode()
    image = {{"type": "image_url", "image_url": {{"url": "data:image/png;base64," + data}}}}
    post([{{"role": "user", "content": [{{"type": "text", "text": "What is this?"}}, image]}}])
"""
MODELS = """
for model in range(*numbers):
    for question in range(10):
        post([{"role": "user", "content": f"Question {question}"}], f"model-{model}")
"""
IN_FLIGHT = """
import asyncio, sys, time, openai
async def main():
    client = openai.AsyncOpenAI(base_url=sys.argv[1], api_key="dummy")
    async def ask(worker, count):
        for number in range(count):
            messages = [{"role": "user", "content": f"{worker} {number} {count} " * 150}]
            await client.chat.completions.create(model="m", messages=messages)
    await asyncio.gather(*(ask(worker, 1) for worker in range(64)))
    start = time.perf_counter()
    await asyncio.gather(*(ask(worker, 50) for worker in range(64)))
    print(64 * 50 / (time.perf_counter() - start))
asyncio.run(main())
"""


def measure(store, script, url, *numbers):
    """Return a run's peak megabytes, summed over its processes, and its seconds of CPU."""
    arguments = [sys.executable, "-c", PRELUDE + script, url, *map(str, numbers)]
    command = [EVALCACHE, "run", "--store", store, "--", *arguments]
    before, peak = psutil.Process().cpu_times(), 0
    with psutil.Popen(command, env=environment(PYTHONPATH=""), stderr=subprocess.PIPE) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.01)
        assert process.returncode == 0, process.stderr.read()
    after = psutil.Process().cpu_times()
    seconds = after.children_user + after.children_system
    return peak / MB, seconds - before.children_user - before.children_system


def megabytes_in(store):
    return sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file()) / MB


def conversations(url):
    measure("turns-200", CONVERSATIONS, url, 1, 200)
    peak, _ = measure("turns-400", CONVERSATIONS, url, 1, 400)
    half, whole = megabytes_in("turns-200"), megabytes_in("turns-400")
    result = f"{whole:.1f} MB, or {whole / half:.1f}x that of 200 turns; peak {peak:.0f} MB"
    is_met = whole <= 5 and whole / half <= 2.5 and peak <= 300
    yield "One conversation of 400 turns", result, "5 MB, 2.5x, 300 MB", is_met
    peak, _ = measure("interleaved", CONVERSATIONS, url, 50, 100)
    ratio = megabytes_in("interleaved") / (50 * 100 * TURN_BYTES / MB)
    yield (
        "50 conversations of 100 turns",
        f"{ratio:.1f}x their text; peak {peak:.0f} MB",
        "5x",
        ratio <= 5,
    )


def images(url):
    peak, _ = measure("images", IMAGES, url, 0, 700)
    yield "700 requests with an image each", f"peak {peak:.0f} MB", "350 MB", peak <= 350
    measure("images", IMAGES, url, 700, 800)
    full, empty = (measure(store, IMAGES, url, 800, 801)[0] for store in ("images", "no-images"))
    result = f"{full:.0f} MB; in an empty store {empty:.0f} MB"
    yield "One miss beside 800 stored images", result, "50 MB more", full - empty <= 50


def models(url):
    few, many = (measure(f"models-{count}", MODELS, url, count)[1] for count in (30, 300))
    result = f"{many:.1f} s of CPU, or {many / few:.1f}x that of 30"
    yield "300 models with 10 calls each", result, "12x", many / few <= 12


def in_flight():
    with bare_server(seconds=0.2) as url:
        script = [sys.executable, "-c", IN_FLIGHT, url]
        plain, cached = (
            float(execute(*prefix, *script, check=True).stdout)
            for prefix in ((), (EVALCACHE, "run", "--store", "in-flight", "--"))
        )
    result = f"{cached / plain:.2f} of the uncached {plain:.0f} calls a second"
    yield "64 calls in flight, each of 200 ms", result, "0.95", cached / plain >= 0.95


def run():
    with bare_server() as url:
        for group in (conversations, images, models):
            yield from group(url)
    yield from in_flight()
