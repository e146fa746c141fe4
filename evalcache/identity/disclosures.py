"""What each kind of model server says about its weights and its settings."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from evalcache.canonical import digest
from evalcache.identity.server_options import keyed_options
from evalcache.identity.servers import LookFailed, Server

# Another kind of server may have something else at the same path.
_UNEXPECTED = (LookupError, TypeError, AttributeError, ValueError)
# How the chat templates of llama.cpp and ollama ask for the date.
_PRINTS_DATE = re.compile(r"strftime_now|\bdatetime\b|date_string|currentDate|yesterdayDate")
# llama.cpp's router loads a model in order to describe it.
_LOADING_SECONDS = 300
_IN_ANY_LISTING = (
    "created", "created_at", "id", "object", "owned_by", "permission", "state", "status",
)  # fmt: skip
# SGLang reports these beside its settings. They describe one start of it, or its weights.
_SGLANG_STATE = (
    "internal_states", "lora_paths", "max_req_input_len", "max_total_num_tokens", "model_path",
    "random_seed", "status", "tokenizer_path", "version",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Disclosure:
    # The program's name, or None if it is not one that we know.
    kind: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether `settings` holds all that could change an answer.
    has_all_settings: bool = False
    # The names of its weights, by their role, or else a digest of them.
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    digest: str | None = None
    prints_date: bool = False
    # When its process started, or something else that is new at each start.
    started: float | None = None
    instance: str | None = None
    # For a server of an unknown kind: whether it has a list of models, as real engines do.
    lists_models: bool = False


def disclose(server: Server, kind: str | None = None) -> Disclosure:
    """Ask a server what it serves. Give the `kind` that it was before, to ask less."""
    if kind in _BY_OWN_PAGES and (found := _read(_BY_OWN_PAGES[kind], server)):
        return found
    models: dict[str, Any] = {}
    lists_models = False
    with contextlib.suppress(*_UNEXPECTED):
        models = {model["id"]: model for model in server.ask("/v1/models")["data"]}
        lists_models = True
    first: dict[str, Any] = next(iter(models.values()), {})
    own = models.get(server.model, first)
    if read := _BY_OWNER.get(str(own.get("owned_by"))):
        if found := _read(read, server, own, models):
            return found
        raise LookFailed(200)  # It is a server that has more to say, and has not said it.
    for read in _BY_OWN_PAGES.values():
        if found := _read(read, server):
            return found
    # Being listed is not keyed, as some servers list a model only while it is loaded.
    listed = {k: v for k, v in models.get(server.model, {}).items() if k not in _IN_ANY_LISTING}
    return Disclosure(
        settings={"listing": digest("listing", listed)[:32]} if listed else {},
        started=_start_time(str(server.ask("/metrics"))),
        lists_models=lists_models,
    )


def ollama_context_length(server: Server) -> int | None:
    """Ask this just after a probe. ollama tells it only of a loaded model, as it was last used."""
    with contextlib.suppress(*_UNEXPECTED):
        names = {server.model.lower(), f"{server.model.lower()}:latest"}
        for model in server.ask("/api/ps")["models"]:
            if model["name"].lower() in names:
                return int(model["context_length"])
    return None


def _read(read: Callable[..., Disclosure | None], *arguments: Any) -> Disclosure | None:
    with contextlib.suppress(*_UNEXPECTED):
        return read(*arguments)
    return None


def _start_time(metrics: str) -> float | None:
    found = re.search(r"^process_start_time_seconds\S* ([\d.e+]+)$", metrics, re.MULTILINE)
    return float(found[1]) if found else None


def _vllm(server: Server, own: Any, models: Mapping[str, Any]) -> Disclosure:
    base, metrics = models.get(own.get("parent")) or own, str(server.ask("/metrics"))
    cache = re.search(r'^vllm:cache_config_info\S*[{,]cache_dtype="(\w+)"', metrics, re.MULTILINE)
    return Disclosure(
        "vLLM",
        {"context_length": base.get("max_model_len"), "kv_cache_dtype": cache and cache[1]},
        paths={"weights": base["root"]} | ({} if own is base else {"adapter": own["root"]}),
        started=_start_time(metrics),
    )


def _llama_cpp(server: Server, own: Any, models: Mapping[str, Any]) -> Disclosure:
    props, of_model = server.ask("/props"), ""
    if props["default_generation_settings"].get("params", {}) is None:
        # A router describes one of its models only when it is asked about that one.
        of_model = f"?model={quote(server.model, safe='')}"
        props = server.ask(f"/props{of_model}", timeout=_LOADING_SECONDS)
    defaults = props["default_generation_settings"]
    adapters = server.ask(f"/lora-adapters{of_model}")
    adapters = adapters if isinstance(adapters, list) else []
    templates = [props.get("chat_template"), props.get("chat_template_tool_use")]
    settings = {
        "context_length": defaults.get("n_ctx"),
        "chat_template": digest("template", templates),
        "adapter_scales": [adapter["scale"] for adapter in adapters],
        **{f"default.{k}": v for k, v in defaults.get("params", {}).items() if k != "lora"},
    }
    paths = {f"adapter.{n}": adapter["path"] for n, adapter in enumerate(adapters)}
    marker = re.fullmatch(r"<__media_\w{16,}__>", str(props.get("media_marker")))
    return Disclosure(
        "llama.cpp",
        settings,
        paths=paths | {"weights": props["model_path"]},
        prints_date=bool(_PRINTS_DATE.search(str(templates))),
        instance=marker and marker[0],
    )


def _sglang(server: Server, own: Any, models: Mapping[str, Any]) -> Disclosure:
    info = server.ask("/server_info") or server.ask("/get_server_info")
    has_all_settings = bool(info)
    info |= server.ask("/model_info") or server.ask("/get_model_info")
    paths = {"weights": info["model_path"]}
    paths["tokenizer"] = info.get("tokenizer_path") or info["model_path"]
    # A request picks an adapter with `lora_path`, or as "model:adapter". Only the list of models
    # shows those that were loaded after the start.
    picked = [*server.adapters, *server.model.split(":")[1:]]
    adapters = {name: models.get(name, {}).get("root") for name in picked}
    paths |= {f"adapter.{name}": root or name for name, root in adapters.items()}
    if own.get("parent"):
        paths["adapter"] = own["root"]
    options = keyed_options({k: v for k, v in info.items() if k not in _SGLANG_STATE})
    return Disclosure(
        "SGLang",
        {"settings": digest("settings", sorted(options.items()))[:32]},
        has_all_settings,
        paths,
        started=_start_time(str(server.ask("/metrics"))),
    )


def _ollama(server: Server) -> Disclosure | None:
    if not isinstance(server.ask("/api/tags")["models"], list):
        return None
    # The digest in the list covers the path of ollama's folder, so it differs between machines.
    shown = server.ask("/api/show", {"model": server.model})
    modelfile = shown.get("modelfile", "")
    blobs = re.findall(r"^(?:FROM|ADAPTER) .*sha256.([0-9a-f]{64})$", modelfile, re.MULTILINE)
    if not blobs:  # A cloud model runs elsewhere, and a missing one may yet be created.
        raise LookFailed(404)
    prompts = [shown.get(name) for name in ("template", "system", "messages", "renderer", "parser")]
    settings = {
        "chat_template": digest("template", prompts),
        "parameters": digest("parameters", sorted(shown.get("parameters", "").splitlines())),
    }
    prints_date = bool(_PRINTS_DATE.search(str(prompts)))
    return Disclosure("ollama", settings, True, digest="+".join(blobs), prints_date=prints_date)


def _tgi(server: Server) -> Disclosure | None:
    info = server.ask("/info")
    is_tgi = "text-generation" in str(info.get("router", "text-generation"))
    if not (is_tgi and "max_total_tokens" in info):
        return None
    return Disclosure(
        "TGI",
        {name: info.get(name) for name in ("max_input_tokens", "max_total_tokens")},
        paths={"weights": info["model_id"]},
        digest=info.get("model_sha"),
        started=_start_time(str(server.ask("/metrics"))),
    )


_BY_OWNER: dict[str, Callable[..., Disclosure | None]] = {
    "vllm": _vllm,
    "llamacpp": _llama_cpp,
    "sglang": _sglang,
}
_BY_OWN_PAGES: dict[str | None, Callable[..., Disclosure | None]] = {"ollama": _ollama, "TGI": _tgi}
