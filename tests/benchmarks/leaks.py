"""The speed and memory of `evalcache leaks`, and what it finds in public text."""

import csv
import gzip
import json
import random
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from evalcache.leaks.gate import check
from evalcache.leaks.options import Options
from tests.benchmarks.measuring import best_of, measure_process, timed, versus
from tests.leaks.layouts import LAYOUTS, ItemTexts, with_edits
from tests.support.commands import EVALCACHE, ROOT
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
    """Count the rows that share a 13-gram with an item, as the usual simple check does."""

    def grams(text):
        words = re.findall(r"\w+", text.lower())
        return zip(*(words[start:] for start in range(GRAM)), strict=False)

    wanted = {gram for item in items for gram in grams(item)}
    with Path(train).open() as file:
        return sum(not wanted.isdisjoint(grams(json.loads(line)["text"])) for line in file)


def gate(train, evals, leaked):
    assert check(Options([train], [evals], jobs=1))["evals"][0]["blocking"] == leaked


def peak_memory(train, evals):
    sides = ["--train", train, "--eval", evals, "--fail-on", "none"]
    return measure_process("env", f"PYTHONPATH={ROOT}", EVALCACHE, "leaks", *sides)[1]


def on_workers(rows, evals):
    Path("packed").mkdir()
    packed = gzip.compress(Path(write_rows("part.jsonl", rows[:5000])).read_bytes(), 6)
    for number in range(32):
        Path(f"packed/{number}.jsonl.gz").write_bytes(packed)
    times = {1: [], 2: []}
    for jobs in [1, 2] * 3:
        options = Options(["packed"], [evals], jobs=jobs)
        times[jobs].append(timed(lambda options=options: check(options), time.perf_counter))
    one, two = map(min, times.values())
    return "`leaks` on gzip files, two workers", versus(two, one, "one"), "1.7x", one >= 1.7 * two


def public_samples(split, files, seed):
    """Return items made of GSM8K's problems and sentences, and of banking77's queries."""
    rng, data = random.Random(seed), ROOT.parent / "shared/data"
    lines = (line for name in files for line in (data / name).read_bytes().splitlines())
    problems = [re.split(r"(?<=[.?!])\s+", json.loads(line)["text"].strip()) for line in lines]
    problems = [sentences for sentences in problems if sentences[1:]]
    asked, pool = problems[:1000], [text for each in problems[1000:] for text in each[:-1]]
    with (data / f"banking77_{split}.csv").open(newline="") as file:
        queries = [row["text"].strip() for row in csv.DictReader(file)]
    short = rng.sample([text for text in queries if 2 <= len(text.split()) <= 12], len(asked))
    words = sorted(set(re.findall("[a-z]{3,}", " ".join(pool))))
    pool = [*rng.sample(pool, len(pool)), *rng.sample(pool, len(pool))]
    return [
        ItemTexts(
            n,
            " ".join(sentences[:-1]),
            sentences[-1],
            short[n],
            rng.sample(words if n % 3 else list(map(str, range(40))), 4),
            pool[7 * n : 7 * n + 4],
            " ".join(pool[7 * n + 4 : 7 * n + 7]),
        )
        for n, sentences in enumerate(asked)
    ]


def in_layouts():
    """Yield how many copies are found, and how many other items block, in each layout."""
    ours = public_samples("test", ["gsm8k_test.jsonl", "gsm8k_train_0.jsonl"], 0)
    others = public_samples("train", ["gsm8k_train_1.jsonl"], 1)
    rng, shares = random.Random(0), defaultdict(dict)

    def share(train, measure):
        options = Options([write_rows("copies.jsonl", train)], ["layout.jsonl"], jobs=1)
        return check(options)["evals"][0][measure] / len(ours)

    for name, layout in LAYOUTS.items():
        rows, copies = zip(*map(layout, ours), strict=True)
        write_rows("layout.jsonl", rows)
        whole = [rows, [texts[0] for texts in copies]]
        shares["verbatim"][name] = min(share(train, "blocking") for train in whole)
        shares["edited"][name] = share([layout(with_edits(s, rng))[1][0] for s in ours], "leaked")
        shares["other"][name] = share([layout(s)[0] for s in others], "blocking")
    for measure, each, worst, target in [
        ("Verbatim copies that block", shares["verbatim"], min, 0.99),
        ("Edited copies that are found", shares["edited"], min, 0.9),
        ("Items that other items block", shares["other"], max, 0.005),
    ]:
        name = worst(each, key=each.get)
        result = f"{statistics.fmean(each.values()):.1%}; at worst {each[name]:.1%} ({name})"
        yield measure, result, f"{target:.1%}", worst(each[name], target) == target


def on_gsm8k():
    data = ROOT.parent / "shared/data"
    [each] = check(Options([f"{data}/gsm8k_train_*"], [f"{data}/gsm8k_test.jsonl"]))["evals"]
    result = f"{each['blocking']} block, {each['leaked']} of {each['items']:,} warn"
    is_met = not each["blocking"] and each["leaked"] < 0.005 * each["items"]
    return "GSM8K's test split against its train split", result, "0, and under 0.5%", is_met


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

    yield on_workers(rows, evals)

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

    if (ROOT.parent / "shared/data").exists():
        yield from in_layouts()
        yield on_gsm8k()
