"""The key of one request to each kind of model. It runs under any release.

A replay names the key that it misses, and calls nothing, so no server is behind the URL.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

from inspect_ai.model import GenerateConfig, get_model
from lighteval.models.dummy.dummy_model import DummyModelConfig
from lighteval.models.endpoints.litellm_model import LiteLLMModelConfig
from lighteval.models.transformers.transformers_model import (
    TransformersModel,
    TransformersModelConfig,
)
from transformers import AutoModelForCausalLM

import evalcache
from evalcache import Model, Request, Store
from tests.support import harness, inspect_runs, lm_eval_runs

URL = "http://127.0.0.1:9/v1"
SETTINGS = {
    "temperature": 0.5, "api_key": "k", "token": True, "timeout": 3, "verbose": False,
    "batch_size": 2, "proxy": None, "base_url": f"https://user:pw@127.0.0.1/v1?key=k&mode={URL}",
    "model_loading_kwargs": {"token": "k", "cache_dir": "c", "device_map": "auto", "a": 1},
    "headers": {"Authorization": "Bearer k", "x-tenant": "a"}, "eos_token": "</s>",
}  # fmt: skip


def python_api(model, **fields):
    Store().get_or_compute(model, [Request("q", **fields)], None)


def python_api_with_weights(_):
    Path("weights.bin").write_bytes(b"weights")
    python_api(Model("m", weights="weights.bin"))


def lighteval(model, **options):
    harness.make_pipeline(model, harness.task({"test": ["q"]}), **options).evaluate()


def lm_eval(model, **settings):
    rows = lm_eval_runs.task(["q"], generation_kwargs={"until": ["\n"], **settings})
    lm_eval_runs.simple_evaluate(model, rows)


def lm_eval_api(name, **arguments):
    lm_eval(lm_eval_runs.chat_api(URL, **arguments) | {"model": name})


def inspect(name, **options):
    model = get_model(name, memoize=False, **options)
    inspect_runs.run(model, inspect_runs.task(["q"]))


def lighteval_changed_in_memory(folder):
    model = TransformersModel(harness.local_model(folder))
    next(model.model.parameters()).data += 1
    model.tokenizer.padding_side = "right"
    lighteval(model)


class Declaring(harness.Echo):
    def cache_key(self):
        return {"revision": "a", "system": ["Be brief."]}


def lm_eval_network(folder):
    from lm_eval.models.huggingface import HFLM

    lm_eval(HFLM(AutoModelForCausalLM.from_pretrained(folder), tokenizer=str(folder)))


# These depend on the harness's version and on nothing else that is installed.
FIXED = {
    "api": lambda _: python_api(Model("m", version="1"), task="t", split=None, choices=("a",)),
    "api settings": lambda _: python_api(Model("m", config=SETTINGS)),
    "api params": lambda _: python_api(
        Model("m"), params={"stop": ("\n",), "eos_token": "</s>", "timeout": 3, "url": URL}
    ),
    "api weights": python_api_with_weights,
    "lighteval dummy": lambda _: lighteval(DummyModelConfig()),
    "lighteval litellm": lambda _: lighteval(
        LiteLLMModelConfig(model_name="openai/m", base_url=URL, api_key="k", max_model_length=99)
    ),
    "lm-eval dummy": lambda _: lm_eval({"model": "dummy"}),
    "lm-eval chat": lambda _: lm_eval(
        lm_eval_runs.chat_api(URL, num_concurrent=2, timeout=5, header={"x-a": "b"}),
        extra_headers={"x-tenant": "a", "Authorization": "k"},
        api_key="k",
        eos_token="</s>",
    ),
    "lm-eval openai": lambda _: lm_eval_api("openai-chat-completions"),
    "lm-eval anthropic": lambda _: lm_eval_api("anthropic-chat"),
    "inspect openai": lambda _: inspect("openai/gpt-4o", base_url=URL, api_key="k"),
    "inspect openai-api": lambda _: inspect(
        "openai-api/local/m",
        base_url=URL,
        api_key="k",
        config=GenerateConfig(temperature=0, extra_headers={"x-a": "b"}, extra_body={"top_k": 1}),
        default_headers={"x-b": "c"},
        client_timeout=5,
    ),
    "inspect mockllm": lambda _: inspect("mockllm/m"),
}
# These take a checkpoint, whose bytes depend on the version of transformers that saved it.
LOCAL = {
    "api module": lambda at: python_api(
        Model("m", weights=AutoModelForCausalLM.from_pretrained(at))
    ),
    "lighteval transformers": lambda at: lighteval(
        harness.local_model(at, model_loading_kwargs={"local_files_only": True, "token": "k"})
    ),
    "lighteval network": lambda at: lighteval(
        TransformersModelConfig(model_name=str(at), batch_size=1),
        network=AutoModelForCausalLM.from_pretrained(at),
    ),
    "lighteval changed in memory": lighteval_changed_in_memory,
    "lighteval custom": lambda _: lighteval(Declaring()),
    "lm-eval hf": lambda at: lm_eval(lm_eval_runs.hf(at, batch_size=2)),
    "lm-eval network": lm_eval_network,
    "lm-eval completions": lambda at: lm_eval_runs.simple_evaluate(
        {"model": "local-completions", "model_args": {"base_url": URL, "model": str(at)}},
        lm_eval_runs.task(["q"], "multiple_choice"),
    ),
    "inspect hf": lambda at: inspect("hf/local", model_path=str(at), device="cpu", batch_size=2),
}


def key_of(ask, checkpoint=None):
    harness.ASKED.clear()
    with (
        mock.patch.dict(os.environ, OPENAI_API_KEY="k", ANTHROPIC_API_KEY="k"),
        evalcache.session(replay=True) as session,
        contextlib.suppress(evalcache.ReplayMissError),
    ):
        ask(checkpoint)
    return session.report["explanations"][0]["key"]


if __name__ == "__main__":
    checkpoint, output = sys.argv[1:]
    keys = {name: key_of(ask, checkpoint) for name, ask in (FIXED | LOCAL).items()}
    Path(output).write_text(json.dumps(keys, indent=2) + "\n")
