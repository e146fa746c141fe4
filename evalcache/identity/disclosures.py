"""Asks a model server what it serves: which weights, and with which settings.

vLLM, llama.cpp, SGLang, ollama and TGI each report that on routes of their own, and each has a
reader here. Of any other server, only its list of models and its start time are read.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from evalcache.canonical import digest
from evalcache.identity.server_options import keyed_options
from evalcache.identity.servers import Server, ServerQueryFailed

# A reader raises one of these when another kind of server has something else at the same path.
_WRONG_SHAPE = (LookupError, TypeError, AttributeError, ValueError)
# The chat templates of llama.cpp and ollama ask for the date with these words.
_PRINTS_DATE = re.compile(r"strftime_now|\bdatetime\b|date_string|currentDate|yesterdayDate")
# llama.cpp's router loads a model in order to describe it.
_LOADING_SECONDS = 300
# These fields of an entry in /v1/models say nothing about the model's weights or settings.
_GENERIC_LISTING_FIELDS = (
    "created", "created_at", "id", "object", "owned_by", "permission", "state", "status",
)  # fmt: skip
# SGLang reports these beside its settings. They describe one start of it, or its weights.
_SGLANG_STATE = (
    "internal_states", "lora_paths", "max_req_input_len", "max_total_num_tokens", "model_path",
    "random_seed", "status", "tokenizer_path", "version",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Disclosure:
    """What a server reports about itself. With every field at its default, it reported nothing."""

    # The program's name, or None if it is not one that we know.
    kind: str | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Whether `settings` holds all that could change an answer.
    has_all_settings: bool = False
    # The path or Hub name of each part of the model, by its role, such as "weights" or "adapter".
    paths: dict[str, str] = dataclasses.field(default_factory=dict)
    # The server's own digest of its weights, if it gives one.
    digest: str | None = None
    # Whether its chat template puts today's date into the prompt.
    prints_date: bool = False
    # When its process started, in Unix time.
    started: float | None = None
    # A random text that is new at each start, for a server that gives no start time.
    instance: str | None = None
    # For a server of an unknown kind: whether it has a list of models, as real engines do.
    lists_models: bool = False


def disclose(server: Server, kind: str | None = None) -> Disclosure:
    """Ask a server what it serves. Raise ServerQueryFailed if it does not say so just now.

    `kind` is the kind that it was before, if that is known, which can save some requests.
    """
    if kind in _READERS_BY_KIND and (found := _try_reader(_READERS_BY_KIND[kind], server)):
        return found
    models: dict[str, Any] = {}
    lists_models = False
    with contextlib.suppress(*_WRONG_SHAPE):
        models = {model["id"]: model for model in server.ask("/v1/models")["data"]}
        lists_models = True
    first: dict[str, Any] = next(iter(models.values()), {})
    entry = models.get(server.model, first)
    if read := _READERS_BY_OWNER.get(str(entry.get("owned_by"))):
        if found := _try_reader(read, server, entry, models):
            return found
        # This kind of server has more to report. To treat it as unknown would give it another key.
        raise ServerQueryFailed(200)
    for read in _READERS_BY_KIND.values():
        if found := _try_reader(read, server):
            return found
    # Being listed is not keyed, as some servers list a model only while it is loaded.
    fields = models.get(server.model, {})
    listed = {name: value for name, value in fields.items() if name not in _GENERIC_LISTING_FIELDS}
    return Disclosure(
        settings={"listing": digest("listing", listed)[:32]} if listed else {},
        started=_start_time(str(server.ask("/metrics"))),
        lists_models=lists_models,
    )


def ollama_context_length(server: Server) -> int | None:
    """Return the context length with which ollama last ran the model, or None if it does not say.

    ollama reports that only for a model that is loaded, so call this just after a probe.
    """
    with contextlib.suppress(*_WRONG_SHAPE):
        names = {server.model.lower(), f"{server.model.lower()}:latest"}
        for model in server.ask("/api/ps")["models"]:
            if model["name"].lower() in names:
                return int(model["context_length"])
    return None


def _try_reader(read: Callable[..., Disclosure | None], *arguments: Any) -> Disclosure | None:
    with contextlib.suppress(*_WRONG_SHAPE):
        return read(*arguments)
    return None


def _start_time(metrics: str) -> float | None:
    found = re.search(r"^process_start_time_seconds\S* ([\d.e+]+)$", metrics, re.MULTILINE)
    return float(found[1]) if found else None


def _read_vllm(server: Server, entry: Any, models: Mapping[str, Any]) -> Disclosure:
    # The entry of a LoRA adapter names its base model as its parent.
    base = models.get(entry.get("parent")) or entry
    metrics = str(server.ask("/metrics"))
    cache = re.search(r'^vllm:cache_config_info\S*[{,]cache_dtype="(\w+)"', metrics, re.MULTILINE)
    paths = {"weights": base["root"]}
    if entry is not base:
        paths["adapter"] = entry["root"]
    return Disclosure(
        "vLLM",
        {"context_length": base.get("max_model_len"), "kv_cache_dtype": cache and cache[1]},
        paths=paths,
        started=_start_time(metrics),
    )


def _read_llama_cpp(server: Server, entry: Any, models: Mapping[str, Any]) -> Disclosure:
    props, query = server.ask("/props"), ""
    if props["default_generation_settings"].get("params", {}) is None:
        # A router describes one of its models only when it is asked about that one.
        query = f"?model={quote(server.model, safe='')}"
        props = server.ask(f"/props{query}", timeout=_LOADING_SECONDS)
    defaults = props["default_generation_settings"]
    adapters = server.ask(f"/lora-adapters{query}")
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


def _read_sglang(server: Server, entry: Any, models: Mapping[str, Any]) -> Disclosure:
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
    if entry.get("parent"):
        paths["adapter"] = entry["root"]
    options = keyed_options({k: v for k, v in info.items() if k not in _SGLANG_STATE})
    return Disclosure(
        "SGLang",
        {"settings": digest("settings", sorted(options.items()))[:32]},
        has_all_settings=has_all_settings,
        paths=paths,
        started=_start_time(str(server.ask("/metrics"))),
    )


def _read_ollama(server: Server) -> Disclosure | None:
    if not isinstance(server.ask("/api/tags")["models"], list):
        return None
    # The digest in the list covers the path of ollama's folder, so it differs between machines.
    shown = server.ask("/api/show", {"model": server.model})
    modelfile = shown.get("modelfile", "")
    blobs = re.findall(r"^(?:FROM|ADAPTER) .*sha256.([0-9a-f]{64})$", modelfile, re.MULTILINE)
    if not blobs:  # A cloud model runs elsewhere, and a missing one may yet be created.
        raise ServerQueryFailed(404)
    prompts = [shown.get(name) for name in ("template", "system", "messages", "renderer", "parser")]
    settings = {
        "chat_template": digest("template", prompts),
        "parameters": digest("parameters", sorted(shown.get("parameters", "").splitlines())),
    }
    return Disclosure(
        "ollama",
        settings,
        has_all_settings=True,
        digest="+".join(blobs),
        prints_date=bool(_PRINTS_DATE.search(str(prompts))),
    )


def _read_tgi(server: Server) -> Disclosure | None:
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


# These servers give their name as `owned_by` in /v1/models. A reader takes the server, the entry of
# the run's model in that list, and all the entries by their ids.
_READERS_BY_OWNER: dict[str, Callable[..., Disclosure | None]] = {
    "vllm": _read_vllm,
    "llamacpp": _read_llama_cpp,
    "sglang": _read_sglang,
}
# These are recognised by trying their own routes. A reader takes only the server.
_READERS_BY_KIND: dict[str | None, Callable[..., Disclosure | None]] = {
    "ollama": _read_ollama,
    "TGI": _read_tgi,
}
