"""Keeps credentials out of keys, stores and reports."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from evalcache.canonical import digest

# A bare `*_token` or `*_key` is not enough: `eos_token` and `answer_key` change answers.
_SECRET_NAME = re.compile(
    r"token|(.*_)?(hf|hub|api|access|auth|bearer|session|refresh|ad)_token"
    r"|(.*_)?(apikey|(api|access|secret|private|subscription)_key(_id)?)"
    r"|(.*_)?(secret|password|passwd|credentials?|auth|authorization|cookie|proxy|proxies)"
)
_SECRET_IN_QUERY = {"key", "sig", "signature"}
_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^\s\[\]]*(\[[0-9a-f:]+\]\S*)?", re.IGNORECASE)

# Text is stored readably only under these names. Elsewhere it may be a secret that we cannot
# recognise, so the store gets its digest.
_READABLE = {
    "attn_implementation", "backend", "base_model", "cache_implementation", "dtype", "harness",
    "kv_cache_dtype", "load_format", "model_name", "model_version", "name", "processor",
    "provider", "quantization", "response_format", "source", "stop_tokens", "subfolder",
    "system_prompt", "tokenizer", "version", "weights",
}  # fmt: skip


def is_secret(name: object) -> bool:
    return isinstance(name, str) and bool(_SECRET_NAME.fullmatch(name.lower().replace("-", "_")))


def without_secrets(value: Any) -> Any:
    """The value without its secret members and without the credentials in its URLs."""
    if isinstance(value, Mapping):
        # Only text is a credential. A schema's property may be called "password" too.
        kept = {k: v for k, v in value.items() if not (is_secret(k) and isinstance(v, str))}
        return {k: without_secrets(v) for k, v in kept.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_secrets, value))
    if isinstance(value, str) and _URL.fullmatch(value):
        url = urlsplit(value)
        query = "&".join(part for part in url.query.split("&") if not _is_secret_parameter(part))
        bare = url._replace(netloc=url.netloc.rpartition("@")[2], query=query)
        return value if bare == url else urlunsplit(bare)
    return value


def without_credentials(value: Any) -> Any:
    """A request's options as a store may hold them. Any header may be a secret."""
    if type(value) in (list, tuple):
        return type(value)(map(without_credentials, value))
    if not isinstance(value, Mapping):
        return without_secrets(value)
    kept = {}
    for name, member in value.items():
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name)).lower()
        if not (is_secret(words) and isinstance(member, str)):
            cleaned = without_credentials(member)
            if not words.endswith("headers") or cleaned:
                kept[name] = _masked(cleaned) if words.endswith("headers") else cleaned
    return kept


def fit_to_store(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A model's keyed fields as a store may hold them, to say later what changed."""
    return {
        name: value if name.rpartition(".")[2] in _READABLE else _masked(value)
        for name, value in fields.items()
    }


def _is_secret_parameter(parameter: str) -> bool:
    name = parameter.partition("=")[0]
    return is_secret(name) or name.lower() in _SECRET_IN_QUERY


def _masked(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list):
        return [_masked(member) for member in value]
    mask = "#" + digest("masked", value)[:16]
    if isinstance(value, str) and _URL.fullmatch(value):
        url = urlsplit(value)
        return f"{url.scheme}://{url.netloc}/{mask}"
    return mask
