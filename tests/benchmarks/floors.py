"""The work that no cache of this format can avoid, done by its libraries alone."""

import dataclasses
import gc
import itertools
import math
import operator
import os
import time
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from blake3 import blake3

from evalcache.engine.allocation import gc_paused
from tests.benchmarks.measuring import ROWS, prompts, response_fields, timed, token_rows

CHUNK = 256
pack, unpack = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
to_json = msgspec.json.Encoder().encode
AS_A_SEGMENT = {
    "compression": {"payload": "zstd", "request": "zstd"},
    "row_group_size": 128,
    "write_page_checksum": True,
    "write_statistics": False,
    "use_dictionary": False,
}


def run_of_a_harness(is_cold):
    """What the keys, the format and the checks ask for, each in one flat pass.

    It imports lighteval, like the run beside it, as that makes later pages of memory dearer.
    """
    from lighteval.models.model_output import ModelResponse

    from tests.support.harness import doc

    docs = list(map(doc, prompts(ROWS)))
    responses = [ModelResponse(**response_fields(row)) for row in token_rows(ROWS)]
    names = [field.name for field in dataclasses.fields(docs[0])]
    fields_of, plain = operator.attrgetter(*names), {type(None), bool, int, str, list, dict}
    Path("floor").mkdir(exist_ok=True)
    folder, got = os.open("floor", os.O_RDONLY), []
    pa.array([])  # It imports pandas.

    def encoded(asked):
        assert plain.issuperset(map(type, itertools.chain(*asked)))
        return [pack(dict(zip(names, values, strict=True))) for values in asked]

    def write():
        for start in range(0, ROWS, CHUNK):
            requests = encoded(asked := list(map(fields_of, docs[start : start + CHUNK])))
            copies = list(itertools.starmap(type(docs[0]), asked))
            answers = list(map(vars, responses[start : start + CHUNK]))
            assert plain.issuperset(map(type, itertools.chain(*map(dict.values, answers))))
            assert all(type(sum(answer["input_tokens"])) is int for answer in answers)
            payloads = list(map(pack, answers))
            columns = {
                "key": [blake3(request).digest() for request in requests],
                "sum": [blake3(payload).digest() for payload in payloads],
                "clue": [zlib.crc32(each.query.encode()) for each in copies],
                "payload": payloads,
                "request": requests,
            }
            with (path := Path("floor/part")).open("wb") as file:
                pq.write_table(pa.table(columns), file, **AS_A_SEGMENT)
                file.flush()
                os.fsync(file.fileno())
            path.rename(f"floor/{start}")
            os.fsync(folder)

    def read():
        found = {}
        for path in Path("floor").iterdir():
            table = pq.ParquetFile(path).read(["key", "sum", "payload"], use_threads=False)
            for key, sum_, payload in zip(*table.to_pydict().values(), strict=True):
                assert blake3(payload).digest() == sum_
                found[key] = payload
        for request in encoded(list(map(fields_of, docs))):
            got.append(ModelResponse(**unpack(found[blake3(request).digest()])))

    def work():
        with gc_paused():
            (write if is_cold else read)()
        gc.collect(0)  # It is due, and would come with the next object.

    seconds = timed(work)
    assert is_cold or got == responses
    return seconds


def decoding(count):
    """Wall time to make the responses from bytes that are in memory already."""
    payloads = [pack(response_fields(row)) for row in token_rows(count)]
    with gc_paused():
        return timed(lambda: list(map(unpack, payloads)), time.perf_counter)


def fetching(bucket, prefix):
    """Wall time to import boto3, list and fetch the segments, and decode their responses."""

    def work():
        import boto3
        from botocore.config import Config

        client = boto3.client("s3", config=Config(max_pool_connections=32))

        def fetch(item):
            data = client.get_object(Bucket=bucket, Key=item["Key"])["Body"].read()
            table = pq.ParquetFile(pa.BufferReader(data)).read(["payload"], use_threads=False)
            return list(map(unpack, table[0].to_pylist()))

        listed = client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]
        with ThreadPoolExecutor(32) as pool:
            parts = list(pool.map(fetch, [i for i in listed if i["Key"].endswith(".parquet")]))
        assert sum(map(len, parts)) == ROWS
        return parts

    with gc_paused():
        return timed(work, time.perf_counter)


def exporting(store):
    """Wall time, on all cores, to read the rows, hash them, and write them as JSON."""

    def work():
        with ProcessPoolExecutor() as pool:
            return sum(pool.map(_as_json, Path(store).rglob("*.parquet")))

    return timed(work, time.perf_counter)


def _as_json(path):
    table = pq.ParquetFile(path).read(["key", "checksum", "payload", "request"], use_threads=False)
    with Path(f"floor-{os.getpid()}.jsonl").open("ab") as file:
        for key, _, payload, request in zip(*table.to_pydict().values(), strict=True):
            blake3(payload).digest()
            blake3(request).digest()
            record, response = unpack(request), unpack(payload)
            assert math.isfinite(sum(response["input_tokens"]))  # msgspec would write NaN as null.
            sample = blake3(pack(record["query"])).hexdigest()
            file.write(to_json([key.hex(), sample, record, response]))
    return len(table)
