"""Hides whatever may be a secret in a command, before the command is recorded.

No response is keyed by a command, so it costs little to hide too much. Each step is one pass over
the text, as a word may be a whole script.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from evalcache.hooks import credentials

HIDDEN = "***"

# A name, and what parts it from a value: in a flag, an assignment, a header or escaped JSON.
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(\\*["']?\]?\s*[=:]\s*|(?:\s|\\\r?\n)+)?""")
_SCHEME = r"(?:(?i:bearer|basic|token|key) +)?"
_WORD = r"""[^\s,&;"']+"""
# A value is in quotes or brackets, or is a list that ends before the next `name=`.
_VALUE = re.compile(
    rf"""\\*"[^"]*"?|'[^']*'?|\([^)]*\)?|{_SCHEME}{_WORD}(?:,(?![\w.-]+=){_WORD})*"""
)
_USER_FLAGS = ("user", "login", "proxy-user")
_MORE_SECRET_NAMES = re.compile(
    r"(^|[_-])(headers?|proxy|signature|pwd|bearer|license)$|^code$", re.I
)
# These are the model's tokens, and no credentials.
_MODEL_TOKENS = re.compile(
    r"(^|[_.-])((bos|eos|pad|end|stop)[_-]tokens?(_ids?)?|token[_-]limit"
    r"|(max|min|num|new|special|reasoning|thinking|batched|output)[_-]([a-z]+[_-])?tokens)$",
    re.IGNORECASE,
)
# A flag of one letter does not say what it takes. These are Python's, the shell's, curl's and
# the harnesses', and what follows them is checked like any other text.
_KNOWN_LETTERS = frozenset("cdefimnoMSTWX")
_ISSUED_PREFIX = re.compile(r"(sk|pk|xai|pplx|nvapi)-|(hf|gsk|ghp|github_pat|r8)_(?=\w{20})|AIza")
_LOGIN_IN_URL = re.compile(r"://[^/@,]*@")
# curl and mysql also take a value with no space after its flag.
_JOINED_VALUE = re.compile(r"(?<!\S)(-[kpu])(?=\S*[^\sa-z])\S{4,}")
_TOKEN = re.compile(r"[\w+-]+")
_SHORTEST_RANDOM = 16


def command_without_secrets(words: Sequence[str]) -> list[str]:
    """Return the words, with `***` for each value that may be a secret."""
    cleaned, flag = [], ""
    for word in words:
        is_value = flag and not word.startswith("--") and _may_be_secret(flag, word)
        cleaned.append(HIDDEN if is_value else _without_secrets(word))
        if re.fullmatch(r"--?[\w-]+", word.strip()) and not is_value:
            flag = word.strip()
        elif not flag.endswith("keys"):  # Only such a flag takes several values.
            flag = ""
    return cleaned


def _without_secrets(text: str) -> str:
    text = credentials.PLACEHOLDER.sub(HIDDEN, credentials.mask(text))
    text = _JOINED_VALUE.sub(rf"\1{HIDDEN}", text)
    text = re.sub(r"\S+", lambda word: _without_login(word[0]), text)
    return _TOKEN.sub(lambda token: HIDDEN if _looks_random(token[0]) else token[0], _named(text))


def _named(text: str) -> str:
    """Hide each value whose name says that it may be a secret."""
    parts, done, at = [], 0, 0
    while found := _NAME.search(text, at):
        name, separator, at = found[1], found[2], found.end()
        has_value = separator and (name.startswith("-") or separator.strip(" \t\r\n\\"))
        if not (has_value or (separator and name.lower() == "bearer")):
            continue
        # The value is read only in part here, or a word of many colons would be read many times.
        start = _VALUE.match(text, at, at + 256)
        if start and not start[0].startswith("--") and _may_be_secret(name, start[0]):
            parts += [text[done:at], HIDDEN]
            done = at = (_VALUE.match(text, at) or start).end()
    return "".join([*parts, text[done:]])


def _may_be_secret(name: str, value: str) -> bool:
    bare = name.lstrip("-")
    if re.fullmatch(r"-[A-Za-z]{1,3}", name):  # Of several joined flags, the last takes the value.
        is_number_or_flag = re.fullmatch(r"[\d.]{1,6}|-\w", value)
        return not (bare[-1] in _KNOWN_LETTERS or is_number_or_flag or _is_file(value))
    if _MODEL_TOKENS.search(bare[-100:]):
        return False
    is_login = name.startswith("--") and bare in _USER_FLAGS
    return is_login or credentials.is_credential_name(bare) or bool(_MORE_SECRET_NAMES.search(bare))


def _is_file(value: str) -> bool:
    try:
        return Path(value).exists()
    except (OSError, ValueError):
        return False


def _without_login(word: str) -> str:
    """Hide the user and password in a URL, or in `user:password@host`."""
    before, at_sign, host = word.rpartition("@")
    start, scheme_end, login = before.partition("://")
    # In `url=http://host,model=org/name@main`, the @ belongs to a later setting.
    is_later_setting = re.search(r",\w+=", login)
    if scheme_end and not is_later_setting and (":" in login or "/" not in login):
        return f"{start}://{HIDDEN}@{host}"
    if at_sign and is_later_setting:
        return _LOGIN_IN_URL.sub(f"://{HIDDEN}@", word)
    setting, equals, login = before.rpartition("=")
    return f"{setting}{equals}{HIDDEN}@{host}" if ":" in login else word


def _looks_random(token: str) -> bool:
    """Return whether a word is like a generated key, and not like the name of a model or a task."""
    if _ISSUED_PREFIX.match(token) and len(token) > 8:
        return True
    if len(token) < _SHORTEST_RANDOM:
        return False
    # A name such as Meta-Llama-3-8B-Instruct is cut into short words, each mostly of one kind.
    pieces = re.split(r"[_+-]", token)
    changes = [len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", piece)) - 1 for piece in pieces if piece]
    has_digit = any(map(str.isdigit, token))
    return max(map(len, pieces)) >= 24 or sum(changes) >= (5 if has_digit else 8)
