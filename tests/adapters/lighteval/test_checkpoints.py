"""How misses are cut into chunks, and how a stopped run resumes from them."""

import contextlib

import pytest
from lighteval.models.abstract_model import ModelConfig
from lighteval.models.endpoints.litellm_model import LiteLLMModelConfig
from lighteval.models.transformers import transformers_model
from lighteval.models.vllm.vllm_model import VLLMModelConfig

from evalcache.adapters.lighteval import backends
from tests.support.harness import ASKED, Echo, call, doc, evaluate, local_model, take_asked, task


def call_sizes(model, docs, **options):
    ASKED.clear()
    call(model, docs, **options)
    return list(map(len, ASKED))


@pytest.mark.parametrize(("every", "sizes"), [(None, [256, 44]), (0, [300]), (200, [200, 100])])
def test_chunk_sizes(every, sizes):
    assert call_sizes(Echo(), [doc(str(n)) for n in range(300)], checkpoint_every=every) == sizes


def test_chunks_hold_like_lengths_and_keep_repeats_together():
    call_sizes(Echo(), [doc(q) for q in ("a", "ccc", "bb", "dddd", "ccc")], checkpoint_every=2)
    assert ASKED == [["ccc", "dddd", "ccc"], ["a", "bb"]]


def test_a_seeded_sampler_is_not_chunked_by_default():
    config = ModelConfig(model_name="m", generation_parameters={"temperature": 1, "seed": 0})
    assert call_sizes(Echo(config), [doc(str(n)) for n in range(300)]) == [300]


def test_default_sizes_suit_the_backend():
    sizes = [
        backends.chunk_size(backends.LITELLM, LiteLLMModelConfig(model_name="m")),
        backends.chunk_size(
            backends.LITELLM, LiteLLMModelConfig(model_name="m", concurrent_requests=99)
        ),
        backends.chunk_size(backends.TRANSFORMERS, local_model("m", batch_size=24)),
        backends.chunk_size(backends.VLLM, VLLMModelConfig(model_name="m")),
        backends.chunk_size(backends.VLLM, VLLMModelConfig(model_name="m", data_parallel_size=2)),
    ]
    assert sizes == [64, 396, 264, 4096, 0]


@pytest.mark.parametrize("interruption", [RuntimeError, KeyboardInterrupt])
def test_a_run_that_stops_in_its_third_chunk_resumes_and_says_so(interruption, capsys):
    stops = [interruption]

    class Fragile(Echo):
        def greedy_until(self, docs):
            if len(ASKED) == 2 and stops:
                raise stops.pop()
            return super().greedy_until(docs)

    ASKED.clear()
    rows = task({"test": list("abcdefg")})
    with contextlib.suppress(interruption):
        evaluate(Fragile, rows, checkpoint_every=2)
    resumed = evaluate(Fragile, rows, checkpoint_every=2)
    assert (resumed.scores["em"], resumed.counts) == (1, (4, 3))
    assert take_asked() == list("abcdefg")
    assert "reusing 4 responses, computing 3" in capsys.readouterr().err


def test_transformers_probes_once_draws_one_bar_and_answers_as_in_one_call(
    tiny_checkpoint, monkeypatch, capsys
):
    probes, probe = [], transformers_model.find_executable_batch_size
    monkeypatch.setattr(transformers_model, "STARTING_BATCH_SIZE", 2)
    monkeypatch.setattr(
        transformers_model, "find_executable_batch_size", lambda **k: probes.append(k) or probe(**k)
    )
    config = local_model(tiny_checkpoint, batch_size=None)
    rows = task({"test": ["x" * length for length in range(1, 9)]})
    chunked = evaluate(config, rows, checkpoint_every=2, model_version="patched")
    shown = capsys.readouterr().err
    assert len(probes) == 1
    assert "8 of 8 done" in shown
    assert "Greedy generation" not in shown
    assert chunked.responses == evaluate(config, rows, off=True, checkpoint_every=0).responses
