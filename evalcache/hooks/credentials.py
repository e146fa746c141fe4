"""The credentials that this process holds, and the placeholders that stand for them in a store.

A credential is found by its value, wherever that turns up: a tool may print one into a prompt, and
a model may repeat it. The values come from the environment, from the headers of calls and from the
settings of models. Each process tells its run's owner those that it knows.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import json
import os
import re
import threading
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

PLACEHOLDER_START = "evalcache-secret-"
PLACEHOLDER = re.compile(PLACEHOLDER_START + "[0-9a-f]{16}")
_PLACEHOLDER_IN_BYTES = re.compile(PLACEHOLDER.pattern.encode())

_SURE_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|(api|access|private|account)[_-]?(key|token)|credential"
    r"|(^|[_.-])(pass|pw|pat|creds|auth|authorization|cookies?|sig)$|[_.-]pwd$",
    re.IGNORECASE,
)
# SORT_KEY and EOS_TOKEN have such names too, so their values must look generated.
_LIKELY_NAME = re.compile(r"(key|token)s?($|[_.-])", re.IGNORECASE)
_NAME_OF_A_PLACE = re.compile(r"_(file|path|dir|sock|url|uri|endpoint|name|type)$", re.IGNORECASE)
# Such a variable holds a credential among other things.
_NAME_OF_A_HOLDER = re.compile(r"HEADERS?$|DSN$|WEBHOOK|CONNECTION_STRING", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"://(?:[^\s/:@]*:([^\s@]+)|([^\s/:@]{16,}))@")
_SETTING_IN_TEXT = re.compile(r"(?:^|[;&?,\s])(\w+)=([^;&,\s]+)")
_LONG_WORD = re.compile(r"[\w+-]{16,}")
# Anything shorter occurs in ordinary text by chance, and so does a plain word or number.
_SHORTEST, _SHORTEST_PLAIN = 8, 16
# Some clients sign a new token for every call. Of the values from headers and settings, this many
# of the first are kept, as a run's lasting keys are among them, and as many of the latest.
_KEPT_AT_EACH_END = 256


class Known(NamedTuple):
    """What one process knows, as it tells the owner."""

    # For each value, the variable that holds all of it, or "".
    variable_by_value: dict[str, str]
    # The values that have been masked.
    masked: frozenset[str]


_lock = threading.RLock()
_environment: object = None
_of_environment: dict[str, str] = {}
_learned: dict[str, str] = {}
_known = Known({}, frozenset())


def known() -> Known:
    """Return all that this process knows. It is the same object until there is news."""
    global _environment, _of_environment
    # To decode the whole environment for each request would double the time of keying it.
    raw = os.environ._data  # type: ignore[attr-defined]
    if raw != _environment:
        with _lock:
            _environment = raw.copy()
            _of_environment = dict(_in_environment())
            _update()
    return _known


def learn(value: str) -> None:
    """Note a credential from a header or a setting, which may begin with a scheme like `Bearer`."""
    scheme, _, last = value.strip().rpartition(" ")
    is_signature = scheme.startswith("AWS")  # It is new in each call.
    if is_signature or last in _known.variable_by_value:
        return
    found = [last, *_generated_words(value)]
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            found.append(base64.b64decode(last).decode().partition(":")[2])
    if new := [
        each for each in found if _is_distinctive(each) and each not in _known.variable_by_value
    ]:
        merge(Known(dict.fromkeys(new, ""), frozenset()))


def merge(theirs: Known) -> None:
    """Add what another process of the run knows."""
    with _lock:
        _learned.update(
            {k: v for k, v in theirs.variable_by_value.items() if v or k not in _learned}
        )
        unnamed = [each for each, name in _learned.items() if not name]
        for value in unnamed[_KEPT_AT_EACH_END:-_KEPT_AT_EACH_END]:
            del _learned[value]
        _update(theirs.masked)


def occur_in(data: bytes) -> bool:
    """Return whether these bytes hold a credential, in any spelling that `mask` knows."""
    return any(
        encoded in data and encoded in _PLACEHOLDER_IN_BYTES.sub(b" ", data)
        for value in known().variable_by_value
        for encoded in _encoded(value)
    )


def mask(text: str) -> str:
    """Replace each credential by its placeholder."""
    # One credential may hold another, so the longest goes first.
    for value in sorted(known().variable_by_value, key=len, reverse=True):
        for spelling in _spellings(value):
            if spelling in text and (masked := _mask_one(spelling, text)) != text:
                text = masked
                _note_masked(value)
    return text


def spans_in(text: str) -> Iterator[tuple[int, int]]:
    """Yield where each credential starts and ends in a text."""
    for value in known().variable_by_value:
        for spelling in _spellings(value):
            if spelling in text:
                yield from (found.span() for found in re.finditer(re.escape(spelling), text))


def unmask(text: str) -> str:
    """Put back the credentials that this process holds. Other placeholders stay."""
    if PLACEHOLDER_START not in text:
        return text
    for value in known().variable_by_value:
        for spelling in _spellings(value):
            if placeholder(spelling) in text:
                text = text.replace(placeholder(spelling), spelling)
                _note_masked(value)
    return text


@functools.lru_cache(maxsize=2048)
def placeholder(value: str) -> str:
    """Return what stands for a value. The hash is slow, as the value may be a weak password."""
    data = value.encode(errors="surrogatepass")
    return PLACEHOLDER_START + hashlib.pbkdf2_hmac("sha256", data, b"evalcache", 20_000).hex()[:16]


def masked_variables() -> dict[str, str]:
    """Return the placeholder of each variable whose value has turned up in a request or a reply."""
    variables, masked = known()
    return {variables[each]: placeholder(each) for each in sorted(masked) if variables.get(each)}


def is_credential_name(name: str) -> bool:
    """Return whether a variable, a header or a flag of this name may hold a credential."""
    is_named_so = _SURE_NAME.search(name) or _LIKELY_NAME.search(name)
    return bool(is_named_so) and not _NAME_OF_A_PLACE.search(name)


def _mask_one(spelling: str, text: str) -> str:
    """Leave placeholders whole, though a password such as `secret-1` may be part of one."""
    either = f"({PLACEHOLDER.pattern})|{re.escape(spelling)}"
    return re.sub(either, lambda found: found[1] or placeholder(spelling), text)


def _in_environment() -> Iterator[tuple[str, str]]:
    """Yield each credential, with its variable's name if it is all of that one's value."""
    for name, text in os.environ.copy().items():
        if name == "EVALCACHE_RUN":
            continue
        parts = [password or token for password, token in _LOGIN_IN_URL.findall(text)]
        parts += list(map(unquote, parts))
        parts += [v for k, v in _SETTING_IN_TEXT.findall(text) if _is_credential(k, v)]
        is_whole = _is_credential(name, text.strip())
        if is_whole or _NAME_OF_A_HOLDER.search(name):
            parts += _generated_words(text)
        yield from ((part, "") for part in parts if _is_distinctive(part))
        if is_whole:
            yield text.strip(), name


def _is_credential(name: str, value: str) -> bool:
    if not (is_credential_name(name) and _is_distinctive(value)):
        return False
    looks_generated = len(value) >= 20 or any(map(str.isdigit, value))
    return bool(_SURE_NAME.search(name)) or (looks_generated and not value.startswith("<"))


def _generated_words(text: str) -> list[str]:
    """Return the keys in a list, a cookie, a piece of JSON or a PEM file."""
    words = _LONG_WORD.findall(text.replace("\\n", " "))
    return [word for word in words if any(map(str.isdigit, word)) and not word.isdigit()]


def _is_distinctive(value: str) -> bool:
    is_plain = value.isdigit() or (value.isalpha() and (value.islower() or value.isupper()))
    if len(value) < (_SHORTEST_PLAIN if is_plain else _SHORTEST) or PLACEHOLDER_START in value:
        return False
    return not (value.startswith("/") and os.path.exists(value))


@functools.lru_cache(maxsize=1024)
def _spellings(value: str) -> tuple[str, ...]:
    """Return the value as it is, inside a JSON string, and inside a URL."""
    in_json = json.dumps(value)[1:-1]
    in_url = quote(value, safe="", errors="surrogatepass")
    return tuple(dict.fromkeys([value, in_json, in_json.replace("/", "\\/"), in_url]))


@functools.lru_cache(maxsize=1024)
def _encoded(value: str) -> list[bytes]:
    return [each.encode(errors="surrogatepass") for each in _spellings(value)]


def _note_masked(value: str) -> None:
    if value not in _known.masked:
        with _lock:
            _update(frozenset([value]))


def _update(masked: frozenset[str] = frozenset()) -> None:
    global _known
    now = Known({**_learned, **_of_environment}, _known.masked | masked)
    if now != _known:
        _known = now


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
