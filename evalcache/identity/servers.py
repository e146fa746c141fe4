"""Asks a model server what it serves."""

import dataclasses
import http.client
import ipaddress
import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from evalcache.canonical import digest
from evalcache.identity.secrets import without_secrets

_TIMEOUT_SECONDS = 10
_LARGEST_REPLY = 16 << 20
_LOCAL_ENDINGS = (".local", ".localdomain", ".internal", ".svc", ".lan", ".cluster")
_API_PATH = re.compile(r"(/v1|/api)?(/chat/completions|/completions|/generate|/chat)?/?$")


class Unreachable(Exception):
    """Nothing answers at a server's address, or it is not ready."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: Any) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class Server:
    root: str
    # The name under which the run asks for its model.
    model: str
    authorization: str | None = dataclasses.field(default=None, repr=False, compare=False)

    # Whether it has disclosed something before. Then a refusal does not mean that it has nothing.
    is_known: bool = dataclasses.field(default=False, compare=False)

    @staticmethod
    def at(url: str, model: str, authorization: str | None) -> "Server | None":
        """None for a hosted API, which is sent nothing that the run did not send."""
        try:
            parts = urlsplit(without_secrets(url))
            host, port = parts.hostname or "", parts.port
        except ValueError:
            return None
        try:
            is_near = not ipaddress.ip_address(host).is_global
        except ValueError:
            is_near = "." not in host or host.endswith(_LOCAL_ENDINGS)
        if parts.scheme not in ("http", "https") or not (is_near or port not in (None, 80, 443)):
            return None
        root = f"{parts.scheme}://{parts.netloc}{_API_PATH.sub('', parts.path, count=1)}"
        return Server(root, model, authorization)

    def ask(self, path: str, body: Any = None, timeout: float = _TIMEOUT_SECONDS) -> Any:
        """Its JSON, else its text, or an empty dict if it has no such thing."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": self.authorization} if self.authorization else {}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.root + path, data, headers)
        is_loopback = re.match(r"https?://(127\.|localhost\b|\[::1])", self.root)
        proxies = urllib.request.ProxyHandler({} if is_loopback else None)
        try:
            with urllib.request.build_opener(proxies, _NoRedirects).open(
                request, None, timeout
            ) as reply:
                text = reply.read(_LARGEST_REPLY).decode(errors="replace")
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (502, 503, 504) or (error.code == 401 and self.is_known):
                raise Unreachable from error
            return {}
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Unreachable from error
        try:
            return json.loads(text)
        except ValueError:
            return text


@dataclasses.dataclass(frozen=True)
class Disclosure:
    kind: str
    # What changes its answers.
    settings: dict[str, Any]
    # The names of its weights, by their role. A digest of them, if it gives one.
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    digest: str | None = None
    # When it started, and whatever else is new at each start.
    started: float | None = None
    instance: Any = None


def disclosure(server: Server, kind: str | None = None) -> Disclosure | None:
    """None if it is of no kind that we know. Give the `kind` that it was, to ask less."""
    for name in sorted(_KINDS, key=lambda name: name != kind):
        try:
            if found := _KINDS[name](server):
                return found
        except (LookupError, TypeError, AttributeError, ValueError):
            continue  # Another server has something else at that path.
    return None


def _listed(server: Server) -> Disclosure | None:
    models = {model["id"]: model for model in server.ask("/v1/models")["data"]}
    own = models.get(server.model) or (next(iter(models.values())) if models else {})
    read = {"vllm": _vllm, "llamacpp": _llama_cpp, "sglang": _sglang}.get(own.get("owned_by", ""))
    return read(server, own, models) if read else None


def _vllm(server: Server, own: Any, models: Any) -> Disclosure:
    base, metrics = models.get(own.get("parent")) or own, str(server.ask("/metrics"))
    started = re.search(r"^process_start_time_seconds\S* (\S+)", metrics, re.MULTILINE)
    cache = re.search(r'^vllm:cache_config_info\S*[{,]cache_dtype="(\w+)"', metrics, re.MULTILINE)
    return Disclosure(
        "vLLM",
        {"context_length": base.get("max_model_len"), "kv_cache_dtype": cache and cache[1]},
        {"weights": base["root"]} | ({} if own is base else {"adapter": own["root"]}),
        started=float(started[1]) if started else None,
    )


def _llama_cpp(server: Server, own: Any, models: Any) -> Disclosure:
    props, adapters = server.ask("/props"), server.ask("/lora-adapters")
    adapters = adapters if isinstance(adapters, list) else []
    defaults = props["default_generation_settings"]
    settings = {
        "context_length": defaults.get("n_ctx"),
        "chat_template": digest(
            "template", [props.get(f"chat_template{end}") for end in ("", "_tool_use")]
        ),
        "adapter_scales": [adapter["scale"] for adapter in adapters],
        "size": (own.get("meta") or {}).get("size"),
        **{f"default.{k}": v for k, v in defaults.get("params", {}).items() if k != "lora"},
    }
    paths = {f"adapter.{n}": adapter["path"] for n, adapter in enumerate(adapters)}
    paths["weights"] = props["model_path"]
    return Disclosure("llama.cpp", settings, paths, instance=props.get("media_marker"))


def _sglang(server: Server, own: Any, models: Any) -> Disclosure:
    info = server.ask("/get_server_info") | server.ask("/get_model_info")
    names = (
        "chat_template", "context_length", "dtype", "json_model_override_args", "kv_cache_dtype",
        "lora_paths", "preferred_sampling_params", "quantization", "reasoning_parser", "revision",
        "sampling_defaults", "tool_call_parser", "weight_version",
    )  # fmt: skip
    paths = {
        "weights": info["model_path"],
        "tokenizer": info.get("tokenizer_path") or info["model_path"],
    }
    settings = {name: info.get(name) for name in names}
    return Disclosure("SGLang", settings, paths, instance=info.get("random_seed"))


def _ollama(server: Server) -> Disclosure | None:
    names = {server.model.lower(), f"{server.model.lower()}:latest"}
    models = [
        model for model in server.ask("/api/tags")["models"] if model["name"].lower() in names
    ]
    if not models or models[0].get("remote_host"):  # A cloud model is hosted.
        return None
    # The listed digest covers the path of ollama's folder too, so it differs between machines.
    shown = server.ask("/api/show", {"model": server.model})
    blobs = re.findall(r"^(?:FROM|ADAPTER) .*sha256.([0-9a-f]{64})$", shown["modelfile"], re.M)
    names_of_prompts = ("template", "system", "messages", "renderer", "parser")
    settings = {
        "chat_template": digest("template", [shown.get(name) for name in names_of_prompts]),
        "parameters": digest("parameters", sorted(shown.get("parameters", "").splitlines())),
    }
    return Disclosure("ollama", settings, digest="+".join(blobs) or models[0]["digest"])


def _tgi(server: Server) -> Disclosure | None:
    info = server.ask("/info")
    names = ("model_dtype", "max_input_tokens", "max_total_tokens")
    if (
        "text-generation" not in str(info.get("router", "text-generation"))
        or "max_total_tokens" not in info
    ):
        return None
    paths = {} if info.get("model_sha") else {"weights": info["model_id"]}
    return Disclosure("TGI", {name: info.get(name) for name in names}, paths, info.get("model_sha"))


_KINDS: dict[str, Callable[[Server], Disclosure | None]] = {
    "listed": _listed,
    "ollama": _ollama,
    "TGI": _tgi,
}
