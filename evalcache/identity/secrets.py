"""Keeps credentials out of keys, stores and reports.

One rule holds for configs, params, URLs and headers. What is known to be a credential is dropped.
All else is keyed, and if it may be secret, the store gets only its digest.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from evalcache.canonical import Described, digest

_CREDENTIAL = re.compile(
    r"(.*_)?((hf|hub|api|access|auth|bearer|session|security|refresh|ad)_token|client_secret"
    r"|apikey|(api|access|secret|private|subscription)_key(_id)?|authorization)"
)
# Credentials among a client's own settings. Elsewhere they may be what the model is asked about.
_SETTING = re.compile(
    r"token|secret|password|passwd|auth|cookie|proxies|(https?_|all_|no_)?proxy"
    r"|(.*_)?credentials?|inference_server_auth"
)
_MAY_BE_SECRET = re.compile(r"key|token|(.*_)?(secret|password|passwd|credentials?|auth|cookie)")
# How providers write their keys, and what a random one looks like.
_ISSUED = re.compile(r"(sk-|Bearer )\S{6,}|(hf_|gsk_|ghp_|xai-)[A-Za-z0-9]{30,}|AIza[\w-]{30,}")
_RANDOM = re.compile(r"(?=.*\d)[\w.~+/=-]{20,}")
_URL = re.compile(r"([a-z][a-z0-9+.-]*://)(\S*)", re.IGNORECASE)
# A password may hold any character. One that begins like a port cannot be told from a path.
_USER = re.compile(r"[^/?#]*@|[^/?#:@\[]*:(?!\d*[/?#]).*?@")
_DOUBTFUL_USER = re.compile(r"[^/?#]*:.*@|[^/?#.]*[/?#].*@")

# A model's text is stored readably only under these names. Elsewhere it may be a secret that we
# cannot recognise.
_READABLE = {
    "attn_implementation", "backend", "base_model", "cache_implementation", "dtype", "harness",
    "kv_cache_dtype", "load_format", "model_name", "model_version", "name", "processor",
    "provider", "quantization", "response_format", "source", "stop_tokens", "subfolder",
    "system_prompt", "tokenizer", "version", "weights",
}  # fmt: skip
_DROPPED = object()


def is_secret(name: object, value: object, *, is_setting: bool = False) -> bool:
    """`is_setting` says that the name is one of a client's own settings, not nested in one."""
    words = _words(name)
    if is_setting and (_CREDENTIAL.fullmatch(words) or _SETTING.fullmatch(words)):
        return True
    if value is None or isinstance(value, str):  # A schema's property may have such a name too.
        is_issued = value and _ISSUED.fullmatch(value) and _may_be_secret(words, value, issued=True)
        return bool(_CREDENTIAL.fullmatch(words) or is_issued)
    return False


def without_secrets(value: Any, name: str = "", *, is_setting: bool = True) -> Any:
    """A model's setting, as it is keyed."""
    if isinstance(value, str):
        return _bare_url(value, is_setting=is_setting)
    if type(value) in (list, tuple) and all(isinstance(member, str) for member in value):
        return type(value)(_bare_url(member, is_setting=is_setting) for member in value)
    return _rewritten(value, _drop, _words(name))


def without_credentials(params: Any) -> Any:
    """A request's options, as they are keyed and stored. They are the same object if clean."""
    return _rewritten(_rewritten(params, _drop), _hide)


def fit_to_store(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A model's keyed fields as a store may hold them, to say later what changed."""
    return {
        name: without_credentials(value) if name.rpartition(".")[2] in _READABLE else _masked(value)
        for name, value in fields.items()
    }


def _rewritten(value: Any, rule: Callable[[str, str, Any], Any], name: str = "") -> Any:
    """Apply a rule to each member, given its parent's name and its own."""
    if isinstance(value, Mapping):
        ruled = ((key, rule(name, _words(key), member)) for key, member in value.items())
        kept = {k: _rewritten(v, rule, _words(k)) for k, v in ruled if v is not _DROPPED}
        is_same = len(kept) == len(value) and all(kept[key] is value[key] for key in kept)
        return value if is_same else kept
    if type(value) in (list, tuple):
        members = [_rewritten(member, rule, name) for member in value]
        return (
            value
            if all(a is b for a, b in zip(members, value, strict=True))
            else type(value)(members)
        )
    if dataclasses.is_dataclass(type(value)) or hasattr(type(value), "model_fields"):
        cleaned = _rewritten(fields := getattr(value, "__dict__", {}), rule, name)
        return value if cleaned is fields else Described(type(value).__qualname__, cleaned)
    return rule("", "", value) if isinstance(value, str) and "://" in value[:32] else value


def _drop(parent: str, name: str, value: Any) -> Any:
    if isinstance(value, str):
        if is_secret(name, value) or (parent.endswith(("header", "headers")) and name == "cookie"):
            return _DROPPED
        return _bare_url(value, is_setting=name in ("base_url", "api_base"))
    return value


def _hide(parent: str, name: str, value: Any) -> Any:
    if name.endswith("headers") and not _is_schema(value):  # Any header may be a secret.
        return _masked(value) if value else _DROPPED
    if not isinstance(value, str):
        return (
            _masked(value) if name in ("auth", "credentials") and not _is_schema(value) else value
        )
    url = _URL.fullmatch(value)
    parameters = [part.partition("=") for part in re.split("[?&]", url[2])[1:]] if url else []
    is_doubtful = url and _DOUBTFUL_USER.match(url[2])
    hides = any(
        _may_be_secret(_words(key), text) for key, _, text in [(name, "", value), *parameters]
    )
    return _masked(value) if is_doubtful or hides else value


def _may_be_secret(name: str, text: str, *, issued: bool = False) -> bool:
    # A bare `*_token` or `*_key` is not enough: `eos_token` and `answer_key` are no secrets.
    if name.endswith(("_token", "_key")) and (issued or _RANDOM.fullmatch(text)):
        return True
    return bool(_MAY_BE_SECRET.fullmatch(name))


def _is_schema(value: Any) -> bool:
    return isinstance(value, Mapping) and "type" in value


def _bare_url(text: str, *, is_setting: bool) -> str:
    if not (url := _URL.fullmatch(text)):
        return text
    rest = url[2][user.end() :] if (user := _USER.match(url[2])) else url[2]
    rest, hash_mark, fragment = rest.partition("#")
    path, _, query = rest.partition("?")
    parameters = [(part, *part.partition("=")[::2]) for part in query.split("&")]
    known = ("sig", "signature", *(["key"] if is_setting else []))
    kept = [
        part
        for part, name, value in parameters
        if not (name.lower() in known or is_secret(name, value, is_setting=is_setting))
    ]
    if not user and len(kept) == len(parameters):
        return text
    return url[1] + "?".join(filter(None, [path, "&".join(kept)])) + hash_mark + fragment


def _masked(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list):
        return [_masked(member) for member in value]
    mask = "#" + digest("masked", value)[:16]
    if isinstance(value, str) and _URL.fullmatch(value) and not re.search(r"[@\[\]]", value):
        url = urlsplit(value)
        return f"{url.scheme}://{url.netloc}/{mask}"
    return mask


def _words(name: object) -> str:
    return _snake_case(name) if isinstance(name, str) else ""


@functools.lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("-", "_")
