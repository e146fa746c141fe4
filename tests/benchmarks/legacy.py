"""Auditing a large stock cache against its docs, in a process of its own."""

import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.measuring import measure_process, prompts
from tests.support.commands import ROOT

AUDIT = """
import json, sys, time
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from lighteval.tasks.prompt_manager import PromptManager
from lighteval.tasks.requests import Doc
from evalcache.adapters.lighteval.evidence import PromptBuilder
from evalcache.legacy import audit, stock
from tests.benchmarks.legacy import load_tokenizer

tokenizer = load_tokenizer()
with open("queries.jsonl") as lines:
    docs = [Doc(json.loads(q), [], 0, id=str(n), generation_size=1) for n, q in enumerate(lines)]
[file] = stock.find_files(Path("audited").absolute())
start = time.process_time()
task = audit.Task(PromptBuilder(PromptManager(), tokenizer), docs, None)
assert audit.report(file, audit.read(file, task), task)["verdicts"]["right"] == len(docs)
print(time.process_time() - start)
"""


def load_tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")


def write_cache(rows):
    """In stock's form, with about 350 tokens to a row."""
    queries, tokenizer = [prompt[:630] for prompt in prompts(rows)], load_tokenizer()
    Path("queries.jsonl").write_text("".join(json.dumps(query) + "\n" for query in queries))
    path = Path("audited/model", "0" * 16, "t|0", "0" * 16, "GENERATIVE.parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    tables = []
    for start in range(0, rows, 1000):
        encoded = tokenizer(queries[start : start + 1000])["input_ids"]
        samples = [{"input_tokens": tokens, "text": ["A"], "logprobs": []} for tokens in encoded]
        tables.append(
            pa.table({"sample_id": list(map(str, range(start, start + 1000))), "sample": samples})
        )
    pq.write_table(pa.concat_tables(tables), path)


def run():
    results = []
    for rows in (10_000, 100_000):
        write_cache(rows)
        _, megabytes, seconds = measure_process(sys.executable, "-c", AUDIT, ROOT)
        results.append((float(seconds), megabytes))
    (small, _), (large, megabytes) = results
    yield "Audit 100,000 rows against their docs", f"{megabytes:.0f} MB", "1 GB", megabytes < 1024
    result = f"{large / small:.1f}x: {large:.0f} s of CPU"
    yield "The same, against 10,000 rows", result, "12x the time", large / small <= 12
