"""Removes HTML and JSON's escapes from a text, so that a copy on a web page matches its item."""

import html
import re
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# A run of backslashes counts as one, so that LaTeX reads the same inside a JSON string.
# The lookbehind comes second, as `re` is far quicker if a pattern opens with a fixed character.
_BACKSLASHES = r"\\(?<!\\\\)\\*"
_BLANK_ESCAPE = re.compile(rf"{_BACKSLASHES}[nrt]")
# Before a small letter, `\n` may be LaTeX and no line break, as in `\neq`.
_NEWLINE_ESCAPE = re.compile(rf"{_BACKSLASHES}n(?![a-z])")
_CODE_ESCAPES = re.compile(rf"{_BACKSLASHES}u[0-9a-fA-F]{{4}}(?:\\+u[0-9a-fA-F]{{4}})*")
_ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,32};)")
_VALUE = r"""\\*"[^"]*"|'[^']*'"""
# An attribute needs a value, as `a<b and c>d` is no tag.
TAG = re.compile(rf"""</?([A-Za-z][\w:-]*)((?:\s+[\w:-]+=(?:{_VALUE}|[^\s"'<>\\]+))*)\s*\\*/?>""")
# These elements may stand inside a word, so removing them leaves no space.
INLINE_TAGS = frozenset(
    ["a", "b", "code", "em", "font", "i", "mark", "small", "span", "strong", "u"]
)
# This matches the names of elements that only lay out text, including MathML's and custom ones.
is_formatting = re.compile(
    "|".join(INLINE_TAGS)
    + "|abbr|article|big|blockquote|body|br|center|cite|d[dlt]|del|div|fig.*|h[1-6r]"
    "|head|html|img|ins|kbd|label|li|link|main|meta|[ou]l|p|pre|q|s|script|section|style|su[bp]"
    "|t(?:able|body|[dhrt]|head|ime|itle)|var|annotation|math|m[inos]|m(?:frac|row|style)|.*[:-].*",
    re.IGNORECASE,
).fullmatch
_SPACES_IN_PROSE = 7

Replace = Callable[[re.Match[str]], str]
# A function like `re.Pattern.sub`. It is replaced in order to track offsets.
Substitute = Callable[[re.Pattern[str], Replace, str], str]


def strip_markup(text: str, substitute: Substitute = re.Pattern.sub) -> str:
    """Return the text with its escapes and entities decoded, and its tags removed."""
    text = _without_escapes(text, substitute)
    return substitute(TAG, _tag_replacement, text) if "<" in text else text


def decode_escapes(text: str) -> str:
    """Return the text with its escapes and entities decoded. Tags and line breaks stay."""
    return _without_escapes(_NEWLINE_ESCAPE.sub("\n", text), re.Pattern.sub)


def strip_markup_with_offsets(text: str) -> tuple[str, NDArray[np.intp]]:
    """Return the text without markup, and the offset in `text` of each character and of its end."""
    origins = np.arange(len(text) + 1)

    def substitute(pattern: re.Pattern[str], replace: Replace, old: str) -> str:
        nonlocal origins
        is_kept = np.ones(len(origins), bool)

        def replace_and_track(found: re.Match[str]) -> str:
            new = replace(found)  # No replacement is longer than what it replaces.
            is_kept[found.start() + len(new) : found.end()] = False
            return new

        result = pattern.sub(replace_and_track, old)
        origins = origins[is_kept]
        return result

    return strip_markup(text, substitute), origins


def _without_escapes(text: str, substitute: Substitute) -> str:
    if "\\" in text:
        text = substitute(_BLANK_ESCAPE, lambda _: " ", text)
        text = substitute(_CODE_ESCAPES, _decode_unicode_escapes, text)
    if "&" in text:
        text = substitute(_ENTITY, lambda found: html.unescape(f"&{found[1]}"), text)
    return text


def _decode_unicode_escapes(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub(r"[\\u]", "", escapes[0])).decode("utf-16-be", "replace")


def _tag_replacement(tag: re.Match[str]) -> str:
    """Return what replaces a tag: usually nothing or a space.

    A tag with attributes stays unless it only formats text. An item may be about an SVG path.
    """
    if tag[2] and not is_formatting(tag[1]):
        return tag[0]
    # A page may hold a whole question in an attribute, such as its description.
    if tag[2].count(" ") > _SPACES_IN_PROSE:
        parts = re.split(f"({_VALUE})", tag[0])
        kept = [p if n % 2 and _is_prose(p) else " " * len(p) for n, p in enumerate(parts)]
        if any(map(str.strip, kept)):
            return "".join(kept)
    return "" if tag[1].lower() in INLINE_TAGS else " "


def _is_prose(value: str) -> bool:
    """Tell a sentence from a list of classes or styles, which is mostly hyphenated."""
    return value.count(" ") >= max(_SPACES_IN_PROSE, 3 * value.count("-"))
