"""llama-server and ollama on loopback, with a model that is small enough to build for each test."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest
import requests

from tests.support.s3_server import free_ports

WIDTH = 64
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def save_gguf(path, nudge=0.0, seed=0):
    """A random one-layer Llama. A `nudge` moves one weight, too little for any probe to see."""
    import gguf

    letters = [chr(code) for code in range(ord("a"), ord("z") + 1)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    rng, file = np.random.default_rng(seed), gguf.GGUFWriter(path, "llama")
    file.add_block_count(1)
    file.add_context_length(512)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(WIDTH)
    file.add_head_count(2)
    file.add_head_count_kv(2)
    file.add_layer_norm_rms_eps(1e-5)
    file.add_tokenizer_model("llama")
    file.add_token_list(tokens)
    file.add_token_scores([0.0] * len(tokens))
    file.add_token_types([2, 3, 3] + [6] * 256 + [1] * len(letters))
    file.add_chat_template(TEMPLATE)

    def matrix(rows):
        return rng.normal(0, 0.3, (rows, WIDTH)).astype(np.float32)

    output = matrix(len(tokens))
    output[: -len(letters)] = 0  # So that it speaks in letters.
    output[-1, 0] += nudge
    tensors = {"token_embd": matrix(len(tokens)), "output": output * 2}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = matrix(WIDTH)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        tensors[name] = np.ones(WIDTH, np.float32)
    for name, tensor in tensors.items():
        file.add_tensor(f"{name}.weight", tensor)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


@contextlib.contextmanager
def started(command, port, ready, patience=120, **variables):
    """Yields the server's root, once our own process listens there and is ready."""
    if not shutil.which(command[0]):
        pytest.skip(f"no `{command[0]}` on PATH")
    root, deadline = f"http://127.0.0.1:{port}", time.monotonic() + patience
    with open(f"server-{port}.log", "w+") as log:  # noqa: PTH123
        process = psutil.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | variables
        )
        try:
            while not (_listens(process, port) and requests.get(root + ready).ok):
                assert process.poll() is None and time.monotonic() < deadline, (
                    log.seek(0) or log.read()[-3000:]
                )
                time.sleep(0.05)
            yield root
        finally:
            for each in (
                [*process.children(recursive=True), process] if process.poll() is None else ()
            ):
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()


def _listens(process, port):
    with contextlib.suppress(psutil.Error):
        return any(
            c.status == psutil.CONN_LISTEN and c.laddr.port == port
            for c in process.net_connections()
        )
    return False


def llama_server(weights, port=None, *options):
    port = port or free_ports(1)[0]
    where = ["--host", "127.0.0.1", "--port", str(port)]
    command = ["llama-server", "-m", str(weights), "--alias", "m", *where, "-t", "1", "--no-warmup"]
    return started([*command, *options], port, "/health")


@contextlib.contextmanager
def ollama(weights, port=None):
    port, home = port or free_ports(1)[0], os.path.abspath("ollama")  # noqa: PTH100
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": home}
    with started(
        ["ollama", "serve"], port, "/api/version", OLLAMA_MODELS=home, **variables
    ) as root:
        create_in_ollama(root, weights)
        yield root


def create_in_ollama(root, weights):
    digest = f"sha256:{hashlib.sha256(data := weights.read_bytes()).hexdigest()}"
    requests.post(f"{root}/api/blobs/{digest}", data=data).raise_for_status()
    body = {"model": "m", "files": {"m.gguf": digest}, "stream": False}
    requests.post(f"{root}/api/create", json=body).raise_for_status()
