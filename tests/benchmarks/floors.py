"""The work that no cache of this format can avoid, done by its libraries alone."""

import os
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from evalcache.engine.allocation import gc_paused
from tests.benchmarks.measuring import ROWS, prompts, response_fields, timed, token_rows

CHUNK = 256
pack, unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode


def run_of_a_harness(is_cold):
    """Keys, checksums and a synced file for each chunk. No types are checked, and none counted."""
    queries, responses = prompts(ROWS), list(map(response_fields, token_rows(ROWS)))
    Path("floor").mkdir(exist_ok=True)
    pa.array([])  # It imports pandas.

    def write():
        for start in range(0, ROWS, CHUNK):
            requests = [pack({"query": query}) for query in queries[start : start + CHUNK]]
            keys = [blake3(request).digest() for request in requests]
            payloads = list(map(pack, responses[start : start + CHUNK]))
            sums = [blake3(payload).digest() for payload in payloads]
            table = pa.table([keys, sums, payloads, requests], ["key", "sum", "payload", "request"])
            with Path(f"floor/{start}").open("wb") as file:
                pq.write_table(table, file, compression="zstd", use_dictionary=False)
                os.fsync(file.fileno())

    def read():
        found = {}
        for path in Path("floor").iterdir():
            table = pq.ParquetFile(path).read(["key", "sum", "payload"], use_threads=False)
            for key, sum_, payload in zip(*table.to_pydict().values(), strict=True):
                assert blake3(payload).digest() == sum_
                found[key] = payload
        return [unpack(found[blake3(pack({"query": query})).digest()]) for query in queries]

    with gc_paused():
        return timed(write if is_cold else read)


def responses_to_json(count):
    payloads = [pack(response_fields(row)) for row in token_rows(1000)]
    to_json = msgspec.json.Encoder().encode
    return timed(lambda: sum(len(to_json(unpack(payloads[n % 1000]))) for n in range(count)))
