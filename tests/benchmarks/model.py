"""What checkpoints and weight digests cost with a real model."""

import contextlib
import io
import logging
import time
from pathlib import Path
from unittest import mock

from huggingface_hub import hf_hub_download
from lighteval.models.transformers.transformers_model import TransformersModel
from transformers import GenerationMixin

import evalcache
from evalcache.identity.files import FileDigests
from tests.benchmarks.measuring import prompts, timed
from tests.support.harness import doc, local_model

NAME = "distilbert/distilgpt2"


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def measure(docs, every):
    """The whole time over the time in the network, and the tokens that the network was given.

    Two runs' seconds cannot be compared to 3% on a machine that drifts. This ratio can.
    """
    real, seconds, tokens = GenerationMixin.generate, [], []

    def generate(network, **inputs):
        start = time.perf_counter()
        output = real(network, **inputs)
        seconds.append(time.perf_counter() - start)
        tokens.append(inputs["input_ids"].numel())
        return output

    with (
        contextlib.redirect_stderr(io.StringIO()),
        evalcache.session(store=f"model-{every}", checkpoint_every=every, model_version="timed"),
        mock.patch.object(GenerationMixin, "generate", generate),
    ):
        model = TransformersModel(local_model(NAME, batch_size=16))
        model.greedy_until([doc("warm up", generation_size=2)])
        del seconds[:], tokens[:]
        total = timed(lambda: model.greedy_until(docs), time.perf_counter)
    return total / sum(seconds), sum(tokens)


def run():
    logging.disable(logging.WARNING)
    docs = [doc(prompt[: 40 + n % 40], generation_size=2) for n, prompt in enumerate(prompts(768))]
    (whole, whole_tokens), (chunked, chunked_tokens) = (measure(docs, every) for every in (0, None))
    overhead = chunked / whole * chunked_tokens / whole_tokens - 1
    result = f"{overhead:+.1%}: {chunked_tokens:,} padded tokens, one call {whole_tokens:,}"
    yield "Checkpoints, with distilgpt2", result, "3% slower", overhead < 0.03

    weights = Path(hf_hub_download(NAME, "model.safetensors"))
    read = []
    for _ in range(2):
        before = bytes_read()
        FileDigests(Path("notes")).of_path(weights)
        read.append(bytes_read() - before)
    result = f"{read[1]:,} bytes read; the first time {read[0]:,}"
    yield "Second digest of a checkpoint", result, "no weight bytes", read[1] < 4096
