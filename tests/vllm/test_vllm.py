"""Real vLLM: as a server, in lm-eval, in Inspect and in lighteval."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import requests

import evalcache
from evalcache import Store
from tests.support.commands import BIN, EVALCACHE, counts, environment, run_ok
from tests.support.commands import evalcache as cli
from tests.support.real_servers import started
from tests.support.s3_server import free_ports

ENGINE = "enforce_eager=True,max_model_len=128,dtype=bfloat16"
TASK = """
task: words
dataset_path: json
dataset_kwargs: {{data_files: {{test: words.jsonl}}}}
test_split: test
output_type: generate_until
doc_to_text: word
doc_to_target: word
repeats: {repeats}
generation_kwargs:
  {{until: ["</s>"], max_gen_toks: {size}, temperature: {temperature}, do_sample: {sampled}}}
"""
INSPECT_TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def words():
    return Task([Sample("one word")])
"""


def serve(folder, port=None):
    port = port or free_ports(1)[0]
    where = ["--served-model-name", "m", "--host", "127.0.0.1", "--port", str(port)]
    options = ["--enforce-eager", "--max-model-len", "128", "--dtype", "bfloat16"]
    return started(
        [str(BIN / "vllm"), "serve", str(folder), *where, *options], port, "/health", 900
    )


def ask(root, **options):
    body = {"model": "m", "prompt": "abc", "max_tokens": 8, "temperature": 0}
    with evalcache.session(**options) as session:
        reply = requests.post(f"{root}/v1/completions", json=body).json()
    return (
        reply["choices"][0]["text"],
        counts(session.report),
        session.report["models"][0]["verified"],
    )


def test_vllm_serve_is_known_by_its_files(save_llama):
    first, second = save_llama("first"), save_llama("second", nudge=0.01)
    with serve(first) as root:
        text = ask(root, off=True)[0]
        assert [ask(root) for _ in range(2)] == [(text, (0, 1), True), (text, (1, 0), True)]
    with serve(first) as root:
        assert ask(root) == (text, (1, 0), True)
        shutil.copy(second / "model.safetensors", first)
        assert ask(root)[1:] == ((0, 1), False)
    with serve(first, int(root.rpartition(":")[2])) as root:
        assert ask(root)[1:] == ((0, 1), True)


def lm_eval_command(folder, rows=4, repeats=1, temperature=0, size=8):
    Path("words.jsonl").write_text(
        "\n".join(json.dumps({"word": f"word {n}"}) for n in range(rows))
    )
    Path("words.yaml").write_text(
        TASK.format(repeats=repeats, temperature=temperature, sampled=bool(temperature), size=size)
    )
    shutil.rmtree("out", ignore_errors=True)
    model = ["--model", "vllm", "--model_args", f"pretrained={folder},{ENGINE}"]
    return ["lm_eval", *model, "--tasks", "words.yaml", "--log_samples", "--output_path", "out"]


def samples():
    [file] = Path("out").rglob("samples_*.jsonl")
    return [json.loads(line)["resps"][0] for line in file.read_text().split("\n") if line]


def test_lm_eval_resumes_after_a_kill_equals_off_and_starts_no_engine_when_warm(save_llama):
    command = lm_eval_command(folder := save_llama("model"), rows=40, size=48)
    every = ["--checkpoint-every", "1"]
    run_ok(*command, flags=["--off", *every])
    off = samples()
    with psutil.Popen(
        [EVALCACHE, "run", *every, "--", *command], env=environment(), stderr=subprocess.DEVNULL
    ) as doomed:
        while doomed.poll() is None and not list(Path("store").rglob("*.parquet")):
            time.sleep(0.01)
        for each in [doomed, *doomed.children(recursive=True)]:
            each.kill()
    kept = len(Store().to_dataframe())
    assert 0 < kept < 40
    resumed = run_ok(*lm_eval_command(folder, rows=40, size=48), flags=every)
    assert (counts(resumed), samples()) == ((kept, 40 - kept), off)
    warm = cli("run", "--", *lm_eval_command(folder, rows=40, size=48))
    assert ("40 hits" in warm.stderr, samples()) == (True, off)
    assert "EngineCore" not in warm.stdout + warm.stderr


def test_lm_eval_s_added_repeats_are_new_samples(save_llama):
    folder = save_llama("model")
    for repeats in (1, 2):
        report = run_ok(*lm_eval_command(folder, repeats=repeats, temperature=1))
    assert (counts(report), [len(set(row)) for row in samples()]) == ((4, 4), [2] * 4)


def test_inspect_s_added_epochs_are_new_samples_and_a_warm_run_starts_no_server(save_llama):
    folder = save_llama("model")
    Path("task.py").write_text(INSPECT_TASK)
    arguments = [word for each in f"{ENGINE},host=127.0.0.1".split(",") for word in ("-M", each)]
    command = ["inspect", "eval", "task.py", "--model", f"vllm/{folder}", *arguments]
    command += ["--temperature", "1", "--max-tokens", "8", "--display", "none", "--epochs"]
    assert [counts(run_ok(*command, epochs)) for epochs in (1, 2)] == [(0, 1), (1, 1)]
    assert len(set(Store().to_dataframe().text)) == 2
    assert counts(run_ok(*command, 2, env={"VLLM_CPU_KVCACHE_SPACE": "no number"})) == (2, 0)


def test_lighteval_equals_off_and_its_added_samples_are_new(save_llama):
    pytest.importorskip("lighteval", reason="lighteval needs an environment with vLLM 0.10")
    from lighteval.models.model_input import GenerationParameters
    from lighteval.models.vllm.vllm_model import VLLMModelConfig

    from tests.support import harness

    folder = save_llama("model")

    def answers(rows, temperature, **options):
        parameters = GenerationParameters(temperature=temperature, max_new_tokens=8)
        config = VLLMModelConfig(
            model_name=str(folder), max_model_length=128, generation_parameters=parameters
        )
        outcome = harness.evaluate(config, harness.task({"test": rows}), **options)
        return [text for _, [text] in outcome.answers], outcome.counts

    off, cold, warm = (answers(["one", "two"], 0, off=is_off) for is_off in (True, False, False))
    assert (off[0], cold, warm[1]) == (warm[0], (off[0], (0, 2)), (2, 0))
    answers(["one"], 1)
    more, counted = answers(["one", "one"], 1)
    assert (len(set(more)), counted) == (2, (1, 1))
