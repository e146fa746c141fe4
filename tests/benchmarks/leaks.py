"""The speed and memory of `evalcache leaks`, on one core."""

import json
import random
import re
import time
from pathlib import Path

import numpy as np

from evalcache.leaks.gate import check
from evalcache.leaks.options import Options
from tests.benchmarks.measuring import best_of, measure_process, versus
from tests.support.commands import EVALCACHE
from tests.support.corpora import WORDS, token_documents, write_rows, write_shards

GRAM = 13
# Word frequencies fall off as in real text, so that short n-grams recur.
_WEIGHTS = np.cumsum(1 / np.arange(1, len(WORDS) + 1)).tolist()
_VOCABULARY = random.Random(0).sample(WORDS, len(WORDS))


def texts(count, words, seed):
    rng = random.Random(seed)
    for _ in range(count):
        text = " ".join(rng.choices(_VOCABULARY, cum_weights=_WEIGHTS, k=words)).capitalize()
        yield f"\u201c{text}\u201d" if rng.random() < 0.3 else f"{text}."


def plain_scan(train, items):
    def grams(text):
        words = re.findall(r"\w+", text.lower())
        return zip(*(words[start:] for start in range(GRAM)), strict=False)

    wanted = {gram for item in items for gram in grams(item)}
    with Path(train).open() as file:
        return sum(not wanted.isdisjoint(grams(json.loads(line)["text"])) for line in file)


def gate(train, evals, leaked):
    assert check(Options([train], [evals], jobs=1))["evals"][0]["blocking"] == leaked


def peak_memory(train, evals):
    command = [EVALCACHE, "leaks", "--train", train, "--eval", evals, "--fail-on", "none"]
    return measure_process(*command)[1]


def run():
    items, rows = list(texts(10_000, 50, seed=0)), list(texts(40_000, 380, seed=1))
    for number in range(100):
        rows[number * 400] += f" {items[number]}"
    evals, train = write_rows("items.jsonl", items), write_rows("corpus.jsonl", rows)
    size = Path(train).stat().st_size / 1e6
    ours = best_of(3, lambda _: gate(train, evals, 100), time.process_time)
    plain = best_of(1, lambda _: plain_scan(train, items), time.process_time)
    yield "`leaks` on documents", f"{size / ours:.0f} MB/s", "30 MB/s", size / ours >= 30
    yield "The same, against a 13-gram set", versus(ours, plain, "plain"), "5x", plain >= 5 * ours

    short = [{"id": n, "text": text} for n, text in enumerate(texts(400_000, 15, seed=2))]
    chats = [
        {
            "messages": [
                {"role": "user", "content": t[:200]},
                {"role": "assistant", "content": t[200:]},
            ]
        }
        for t in texts(50_000, 150, seed=3)
    ]
    for name, other in (("rows of 15 words", short), ("chats", chats)):
        size = Path(write_rows("other.jsonl", other)).stat().st_size / 1e6
        ours = best_of(3, lambda _: gate("other.jsonl", evals, 0), time.process_time)
        yield f"`leaks` on {name}", f"{size / ours:.0f} MB/s", "30 MB/s", size / ours >= 30

    small = write_rows("tenth.jsonl", rows[: len(rows) // 10])
    Path("tenfold.jsonl").write_bytes(Path(train).read_bytes() * 10)
    peaks = [peak_memory(path, evals) for path in (small, train, "tenfold.jsonl")]
    result = ", ".join(f"{peak:.0f} MB" for peak in peaks)
    yield "`leaks` memory at 0.01, 0.1 and 1 GB", result, "flat", peaks[2] < 1.1 * peaks[1]
    Path("tenfold.jsonl").unlink()

    documents = token_documents(250_000, longest=2000)
    write_shards("val", documents[:5000])
    write_shards("train", documents[4000:], 5)
    size = sum(path.stat().st_size for path in Path().glob("train_*.bin")) / 1e6
    ours = best_of(3, lambda _: gate("train_*.bin", "val_*.bin", 1000), time.process_time)
    yield "`leaks` on token shards", f"{size / ours:.0f} MB/s", "300 MB/s", size / ours >= 300
