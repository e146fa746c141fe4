"""How far the batch size, which is not keyed, moves a log-likelihood."""

import contextlib
import io
import logging

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from tests.benchmarks.measuring import prompts

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def run():
    logging.disable(logging.WARNING)
    pairs = [(text[: 40 + 12 * n], " " + text[-20:]) for n, text in enumerate(prompts(16))]
    asked = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    for dtype in ("float32", "bfloat16"):
        with contextlib.redirect_stderr(io.StringIO()):
            alone, batched = (
                HFLM(NAME, device="cpu", dtype=dtype, batch_size=size).loglikelihood(asked)
                for size in (1, 16)
            )
        moves = sorted(abs(a[0] - b[0]) for a, b in zip(alone, batched, strict=True))
        result = f"median {moves[len(moves) // 2]:.2g}, most {moves[-1]:.2g}"
        yield f"Log-likelihoods at batch size 1 and 16, {dtype}", result
