"""What checkpoints and weight digests cost with a real model."""

import logging
import time
from pathlib import Path

from huggingface_hub import hf_hub_download
from lighteval.models.transformers.transformers_model import TransformersModel

import evalcache
from evalcache.identity.files import FileDigests
from tests.benchmarks.measuring import prompts, timed
from tests.support.harness import doc, local_model

NAME = "distilbert/distilgpt2"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def run():
    logging.disable(logging.WARNING)
    docs = [doc(prompt[: 40 + n % 40], generation_size=2) for n, prompt in enumerate(prompts(768))]
    times = {0: [], None: []}
    for attempt in range(2):
        for every, seconds in times.items():

            def evaluate(store=f"model-{attempt}-{every}", every=every, seconds=seconds):
                with evalcache.session(store=store, checkpoint_every=every):
                    model = TransformersModel(local_model(NAME, batch_size=16))
                    seconds.append(timed(lambda: model.greedy_until(docs), time.perf_counter))

            timed(evaluate)
    whole, chunked = min(times[0]), min(times[None])
    result = f"{chunked / whole - 1:+.1%}: {chunked:.2f} s, one call {whole:.2f} s"
    yield "Checkpoints, with distilgpt2", result, "3% slower", chunked < 1.03 * whole

    weights = Path(hf_hub_download(NAME, "model.safetensors"))
    read = []
    for _ in range(2):
        before = bytes_read()
        FileDigests(Path("notes")).of_path(weights)
        read.append(bytes_read() - before)
    result = f"{read[1]:,} bytes read; the first time {read[0]:,}"
    yield "Second digest of a checkpoint", result, "no weight bytes", read[1] < 4096
