"""`make test-vllm`. These tests need vLLM, and take many minutes on a CPU."""

import os
import socket

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.checkpoints import save_tiny_model
from tests.support.real_servers import TEMPLATE


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    variables = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, os.environ.get(name, value))


@pytest.fixture
def save_llama(scratch):
    """Saves a random one-layer Llama. A `nudge` moves one weight."""

    def save(name, nudge=0.0):
        folder = save_tiny_model(scratch / name)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.chat_template = TEMPLATE
        tokenizer.save_pretrained(folder)
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2}
        tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
        torch.manual_seed(0)
        config = LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **sizes, **tokens)
        model = LlamaForCausalLM(config)
        model.lm_head.weight.data[0, 0] += nudge
        model.save_pretrained(folder)
        return folder

    return save
