"""Takes HTML and JSON's escapes out of a text. Both sides get the same treatment."""

import html
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# A run of backslashes counts as one, so that LaTeX reads the same inside a JSON string.
# Patterns that open with a fixed character are searched for many times as fast.
_BACKSLASHES = r"\\(?<!\\\\)\\*"
_BLANK_ESCAPE = re.compile(rf"{_BACKSLASHES}[nrt]")
# Before a small letter it may as well be LaTeX, as in `\neq`.
_NEWLINE_ESCAPE = re.compile(rf"{_BACKSLASHES}n(?![a-z])")
_CODE_ESCAPES = re.compile(rf"{_BACKSLASHES}u[0-9a-fA-F]{{4}}(?:\\+u[0-9a-fA-F]{{4}})*")
_ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,32};)")
_VALUE = r"""\\*"[^"]*"|'[^']*'"""
# An attribute needs a value, as `a<b and c>d` is no tag.
TAG = re.compile(rf"""</?([A-Za-z][\w:-]*)((?:\s+[\w:-]+=(?:{_VALUE}|[^\s"'<>\\]+))*)\s*\\*/?>""")
INLINE = frozenset(["a", "b", "code", "em", "font", "i", "mark", "small", "span", "strong", "u"])
# The elements that lay out running text, with those of MathML and those that a site defines.
is_formatting = re.compile(
    "|".join(INLINE)
    + "|abbr|article|big|blockquote|body|br|center|cite|d[dlt]|del|div|fig.*|h[1-6r]"
    "|head|html|img|ins|kbd|label|li|link|main|meta|[ou]l|p|pre|q|s|script|section|style|su[bp]"
    "|t(?:able|body|[dhrt]|head|ime|itle)|var|annotation|math|m[inos]|m(?:frac|row|style)|.*[:-].*",
    re.IGNORECASE,
).fullmatch
_SPACES_IN_PROSE = 7

Replace = Callable[[re.Match[str]], str]
Substitute = Callable[[re.Pattern[str], Replace, str], str]


def unmarked(text: str, substitute: Substitute = re.Pattern.sub) -> str:
    text = _without_escapes(text, substitute)
    return substitute(TAG, _in_place_of_tag, text) if "<" in text else text


def unescaped(text: str) -> str:
    """The text with its tags and line breaks, as it was before it was escaped."""
    return _without_escapes(_NEWLINE_ESCAPE.sub("\n", text), re.Pattern.sub)


def traced(text: str) -> tuple[str, NDArray[np.intp]]:
    """The unmarked text, and the place in `text` of each of its characters and of its end."""
    origins = np.arange(len(text) + 1)

    def substitute(pattern: re.Pattern[str], replace: Replace, old: str) -> str:
        nonlocal origins
        is_kept = np.ones(len(origins), bool)

        def noting(found: re.Match[str]) -> str:
            new = replace(found)  # No replacement is longer than what it replaces.
            is_kept[found.start() + len(new) : found.end()] = False
            return new

        result = pattern.sub(noting, old)
        origins = origins[is_kept]
        return result

    return unmarked(text, substitute), origins


def _without_escapes(text: str, substitute: Substitute) -> str:
    if "\\" in text:
        text = substitute(_BLANK_ESCAPE, lambda _: " ", text)
        text = substitute(_CODE_ESCAPES, _characters, text) if "\\" in text else text
    if "&" in text:
        text = substitute(_ENTITY, lambda found: html.unescape(f"&{found[1]}"), text)
    return text


def _characters(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub(r"[\\u]", "", escapes[0])).decode("utf-16-be", "replace")


def _in_place_of_tag(tag: re.Match[str]) -> str:
    """The attributes of any other element, such as an SVG path, are what an item is about."""
    if tag[2] and not is_formatting(tag[1]):
        return tag[0]
    # A page may hold a whole question in an attribute, such as its description.
    if tag[2].count(" ") > _SPACES_IN_PROSE:
        parts = re.split(f"({_VALUE})", tag[0])
        kept = [p if n % 2 and _is_prose(p) else " " * len(p) for n, p in enumerate(parts)]
        if any(map(str.strip, kept)):
            return "".join(kept)
    return "" if tag[1].lower() in INLINE else " "


def _is_prose(value: str) -> bool:
    """Lists of classes and styles are mostly hyphenated."""
    return value.count(" ") >= max(_SPACES_IN_PROSE, 3 * value.count("-"))
