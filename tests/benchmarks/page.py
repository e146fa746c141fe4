"""`report` on three runs of MMLU's size: writing the page, opening it, and searching it."""

import json
import random
import time
from pathlib import Path

import evalcache
from evalcache import Model, Request, Store
from tests.benchmarks.measuring import ROWS, measure_process, prompts
from tests.support.browser import chromium
from tests.support.commands import EVALCACHE

TAGS = ("first", "second", "third")


def record_with_scores(tag, queries):
    """Record a run with three wrong answers in ten, and log it as lm-eval does."""
    rng = random.Random(tag)
    right = {query: rng.random() < 0.7 for query in queries}
    with evalcache.session(tag=tag):
        Store().get_or_compute(
            Model(tag),
            [Request(query, task="t") for query in queries],
            lambda some: [r.query[:100] + ("" if right[r.query] else tag) for r in some],
        )
    with Path(f"{tag}.jsonl").open("w") as file:
        for number, query in enumerate(queries):
            row = {"doc_id": number, "doc": {"q": query}, "arguments": [[query]]}
            print(json.dumps(row | {"metrics": ["acc"], "acc": int(right[query])}), file=file)


def run():
    queries = prompts(ROWS)
    for tag in TAGS:
        record_with_scores(tag, queries)
    scores = [f"{tag}.jsonl" for tag in TAGS]
    page = Path("page.html").resolve()
    command = [EVALCACHE, "report", *TAGS, "--out", page, "--scores", *scores]
    seconds, megabytes, _ = measure_process(*command)
    result = f"{seconds:.1f} s, {megabytes:.0f} MB; a file of {page.stat().st_size / 1e6:.0f} MB"
    yield "`report`, three runs of 14,000 questions", result

    openings, searches = [], []
    with chromium() as browser:
        for _ in range(3):
            tab = browser.new_page()
            start = time.perf_counter()
            tab.goto(f"{page.as_uri()}#view=answers")
            tab.locator(".row").first.wait_for()
            openings.append(time.perf_counter() - start)
            assert tab.locator("output").inner_text() == "14,000 of 14,000"
            start = time.perf_counter()
            tab.get_by_label("Search").fill(queries[0][:30])
            searches.append(time.perf_counter() - start)
            tab.close()
    yield "Opening that page in Chromium", f"{min(openings):.2f} s", "2 s", min(openings) < 2
    yield "A search of it", f"{min(searches):.2f} s"
