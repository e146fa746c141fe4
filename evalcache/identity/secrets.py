"""Decides which settings and options are credentials, and so are left out of keys.

A setting that is known to be a credential is dropped, so that a new API key still hits. All else is
keyed, in the form that this file gives it, so a change here changes keys. What a store may show of
the rest is up to `readable`, and `hooks/credentials` masks a credential's value wherever it occurs.
"""

import contextlib
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

from evalcache.canonical import Described, describe, digest
from evalcache.hooks import credentials
from evalcache.identity.values import are_numbers

# Names that mean a credential anywhere.
_CREDENTIAL = re.compile(
    r"(.*_)?((hf|hub|api|bearer|security|ad)_token|client_secret|apikey"
    r"|(api|access|subscription)_key(_id)?)"
)
# Those that do among a call's options, and those that do among a client's own settings or in its
# headers. Elsewhere they may be what the model is asked about.
_OPTION = re.compile(r"(.*_)?((access|auth|authorization|session|refresh)_token|authorization)")
_SETTING = re.compile(
    r"token|secret|auth|cookie|proxies|(https?_|all_|no_)?proxy|(basic|inference_server)_auth"
    r"|(.*_)?(credentials?|password|passwd|(secret|private)_key)"
)
_HEADER = re.compile(r".*_(auth|secret|cookie)")
_OF_A_CLIENT = re.compile(r"|tools|mcp_servers|env|env_vars")
_HEADERS = re.compile(r"(.*_)?headers?")
_ADDRESS = re.compile(r"(.*_)?(urls?|uri|api_base|endpoint|host|proxy)")
_MAY_BE_SECRET = re.compile(
    r"key|token|sig|header|proxy|(.*_)?(secret|password|passwd|credentials?|auth|cookies?|signature"
    r"|authorization|(api|secret|private)_keys?|(access|auth|session|refresh)_tokens?)"
)
# How providers write their keys, and what a random one looks like.
_ISSUED = re.compile(
    r"(?<![\w-])((sk-|Bearer )[\w.~+/=-]{6,}|(hf_|gsk_|ghp_|xai-)[A-Za-z0-9]{30,}|AIza[\w-]{30,})"
)
_RANDOM = re.compile(r"(?=.*\d)[\w.~+/=-]{20,}")
_URL = re.compile(r"([a-z][a-z0-9+.-]*://)(\S*)", re.IGNORECASE)
# A password may hold any character. One that begins like a port cannot be told from a path. With
# none, the part before an @ is a user only on the web: elsewhere it may be a bucket or a model.
_USER = re.compile(r"[^/?#]*:[^/?#]*@|[^/?#:@\[]*:(?!\d*[/?#]).*?@")
_WEB_USER = re.compile(r"[^/?#]*@")
_DOUBTFUL_USER = re.compile(r"://[^/?#\s]*:[^\n]{0,200}@|https?://([^/?#\s]*|[^/?#.\s]*[/?#]\S*)@")

_SCHEMA_TYPE = re.compile(r"\[|(str|int|num|float|bool|obj|dict|arr|list|null)", re.IGNORECASE)
_DROPPED = object()
# A longer text is taken for a prompt, so it is not searched for a provider's API key.
_LONGEST_SECRET = 500


def is_secret(name: object, value: object, *, parent: str = "", is_setting: bool = False) -> bool:
    """Return whether a value is a credential, and if so have it masked from now on.

    `parent` names what holds the value, or is empty at the top. `is_setting` says that it is a
    client's own setting, and no option of a call.
    """
    is_credential = _is_credential(name, value, parent, is_setting)
    if is_credential and isinstance(value, str) and "prox" not in _words(name):
        credentials.learn(value)
    return is_credential


def _is_credential(name: object, value: object, parent: str, is_setting: bool) -> bool:
    words, in_headers = _words(name), bool(parent and _HEADERS.fullmatch(parent))
    is_text = value is None or isinstance(value, str | bytes)  # Not a schema's property, say.
    is_number = isinstance(value, int | float) and not (
        type(value) is bool and words.endswith("token")
    )
    if not (is_text or (is_setting and not is_number)):
        return False
    patterns = [_CREDENTIAL]
    if in_headers or is_setting or _OF_A_CLIENT.fullmatch(parent):
        patterns.append(_OPTION)
    if in_headers or is_setting:
        patterns.append(_SETTING)
    if in_headers:
        patterns.append(_HEADER)
    is_issued = isinstance(value, str) and _ISSUED.fullmatch(value)
    return any(pattern.fullmatch(words) for pattern in patterns) or bool(
        is_issued and (words.endswith(("_key", "_token")) or _MAY_BE_SECRET.fullmatch(words))
    )


def cleaned_setting(value: Any, name: str = "setting") -> Any:
    """Return a model's setting as it is keyed."""

    def drop(parent: str, member: str, held: Any) -> Any:
        return _drop(
            parent,
            member,
            held,
            is_address=True,
            is_own=not member or bool(_ADDRESS.fullmatch(member)),
        )

    return _rewritten(value, drop, _words(name))


def cleaned_options(params: Any) -> Any:
    """Return a request's options as they are keyed. They are the same object if they are clean."""

    def drop(parent: str, name: str, value: Any) -> Any:
        is_address = bool(_ADDRESS.fullmatch(name or parent))
        return _drop(
            parent, name, value, is_address=is_address, is_own=name in ("base_url", "api_base")
        )

    return _rewritten(_rewritten(params, drop), _hide)


def _rewritten(value: Any, rule: Callable[[str, str, Any], Any], name: str = "") -> Any:
    """Apply a rule to each member, given its parent's name and its own."""
    if isinstance(value, str):
        return rule(name, "", value)
    if isinstance(value, Mapping):
        ruled = ((key, rule(name, _words(key), member)) for key, member in value.items())
        kept = {
            k: v if isinstance(v, str) else _rewritten(v, rule, _words(k) or "-")
            for k, v in ruled
            if v is not _DROPPED
        }
        is_same = len(kept) == len(value) and all(kept[key] is value[key] for key in kept)
        return value if is_same else kept
    if type(value) in (list, tuple) and not are_numbers(value):
        members = [_rewritten(member, rule, name) for member in value]
        return value if all(map(operator.is_, members, value)) else type(value)(members)
    if dataclasses.is_dataclass(type(value)) or hasattr(type(value), "model_fields"):
        described = value if isinstance(value, Described) else describe(value)
        cleaned = _rewritten(described.value, rule, name)
        return value if cleaned is described.value else Described(described.kind, cleaned)
    return value


def _drop(parent: str, name: str, value: Any, *, is_address: bool, is_own: bool) -> Any:
    if value is not None and name and is_secret(name, value, parent=parent):
        return _DROPPED
    return _bare_url(value, is_own=is_own) if is_address and isinstance(value, str) else value


def _hide(parent: str, name: str, value: Any) -> Any:
    """Key by its digest an option whose name or form says that it may be a secret."""
    is_schema = isinstance(value, Mapping) and _SCHEMA_TYPE.match(str(value.get("type")))
    if is_schema or isinstance(value, int | float):
        return value
    if name.endswith("headers"):  # Any header may be a secret.
        return digested(value) if value else _DROPPED
    if not isinstance(value, str):
        is_secret_name = name not in ("key", "token") and _MAY_BE_SECRET.fullmatch(name)
        return digested(value) if is_secret_name else value
    if _may_be_secret(name, value) or (len(value) < _LONGEST_SECRET and _ISSUED.search(value)):
        return digested(value)
    if "://" not in value[:32]:
        return value
    parameters = [part.partition("=") for part in re.split("[?&#]", value.split()[0])[1:]]
    hides = any(_may_be_secret(_words(key), text) for key, _, text in parameters)
    return digested(value) if hides or _DOUBTFUL_USER.search(value[:_LONGEST_SECRET]) else value


def _may_be_secret(name: str, text: str) -> bool:
    # A bare `*_token` or `*_key` is not enough: `eos_token` and `answer_key` are no secrets.
    is_random = name.endswith(("_token", "_key")) and _RANDOM.fullmatch(text)
    return bool(is_random or _MAY_BE_SECRET.fullmatch(name) or _CREDENTIAL.fullmatch(name))


def _bare_url(text: str, *, is_own: bool) -> str:
    """`is_own` means the address of the API itself, whose `key` is a credential."""
    if not (url := _URL.fullmatch(text)):
        return text
    user = _USER.match(url[2]) or (url[1].lower().startswith("http") and _WEB_USER.match(url[2]))
    rest, hash_mark, fragment = url[2][user.end() if user else 0 :].partition("#")
    path, _, query = rest.partition("?")
    parameters = [(part, *part.partition("=")[::2]) for part in query.split("&")]
    known = ("sig", "signature", "key") if is_own else ()
    kept = [
        part
        for part, name, value in parameters
        if not (name.lower() in known or is_secret(name, value, is_setting=is_own))
    ]
    if not user and len(kept) == len(parameters):
        return text
    return url[1] + "?".join(filter(None, [path, "&".join(kept)])) + hash_mark + fragment


def digested(value: Any) -> Any:
    """Return a digest in place of a text. A URL keeps its host, and a number stays as it is."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, list):
        return [digested(member) for member in value]
    mask = "#" + digest("masked", value)[:16]
    if isinstance(value, str) and _URL.fullmatch(value) and not re.search(r"[@\[\]]", value):
        with contextlib.suppress(ValueError):
            url = urlsplit(value)
            return f"{url.scheme}://{url.netloc}/{mask}"
    return mask


def _words(name: object) -> str:
    return _snake_case(name) if isinstance(name, str) else ""


@functools.lru_cache(maxsize=4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().replace("-", "_")
