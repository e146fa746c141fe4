"""The vision and inference-provider backends."""

import asyncio
from pathlib import Path

import pytest
import torch
from huggingface_hub import AsyncInferenceClient
from lighteval.models.endpoints import inference_providers_model as providers
from lighteval.models.transformers.vlm_transformers_model import VLMTransformersModelConfig
from PIL import Image

from tests.support.harness import doc, evaluate, task


@pytest.fixture
def vision_checkpoint(tiny_checkpoint):
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_checkpoint, pad_token="<eos>")
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    small = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **small),
        text_config=hf.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **small),
        image_token_index=len(tokenizer) - 1,
        vision_feature_layer=-1,
    )
    folder = Path("llava").absolute()
    torch.manual_seed(0)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size=8, crop_size=8),
        tokenizer,
        patch_size=4,
        num_additional_image_tokens=1,
        vision_feature_select_strategy="default",
        chat_template="<image>{{ messages[-1].content[0].text }}",
    ).save_pretrained(folder)
    return folder


def test_a_vision_model_hits_until_a_pixel_changes(vision_checkpoint):
    def run(shade, **options):
        image = Image.new("RGB", (8, 8))
        image.putpixel((0, 0), (shade, 0, 0))
        rows = task(
            {"test": ["what?"]}, prompt_function=lambda row, _: doc(row["q"], images=[image])
        )
        return evaluate(
            VLMTransformersModelConfig(model_name=str(vision_checkpoint)), rows, **options
        )

    off, cold, warm = run(0, off=True), run(0), run(0)
    assert off.responses == cold.responses == warm.responses
    assert (cold.counts, warm.counts, run(1).counts) == ((0, 1), (1, 0), (0, 1))


def test_an_inference_provider_works_in_chunks(api_server, tiny_checkpoint, monkeypatch, caplog):
    client = AsyncInferenceClient(base_url=api_server.url, api_key="dummy")
    monkeypatch.setattr(providers, "AsyncInferenceClient", lambda **options: client)
    config = providers.InferenceProvidersModelConfig(model_name=str(tiny_checkpoint), provider="p")
    api_server.failures["c"] = None
    cold = evaluate(config, task({"test": ["a", "b", "c"]}), checkpoint_every=1)
    assert (cold.report["stored"], cold.report["failed"]) == (2, 1)
    assert "Error in API call" not in caplog.text
    monkeypatch.setattr(providers.asyncio, "sleep", lambda seconds, real=asyncio.sleep: real(0))
    api_server.failures["e"] = 500
    given_up = evaluate(config, task({"test": ["d", "e"]}, "u"))
    assert (given_up.report["stored"], given_up.report["failed"]) == (1, 1)
    api_server.failures.clear()
    warm = evaluate(config, task({"test": ["a", "b", "c"]}))
    assert (warm.scores["em"], warm.counts) == (1, (2, 1))
