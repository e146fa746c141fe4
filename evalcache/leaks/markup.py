"""Takes HTML and JSON's escapes out of a text. Both sides get the same treatment."""

import html
import re

# A run of backslashes counts as one, so that LaTeX reads the same inside a JSON string.
# Patterns that open with a fixed character are searched for many times as fast.
_BACKSLASHES = r"\\(?<!\\\\)\\*"
_BLANK_ESCAPE = re.compile(rf"{_BACKSLASHES}[nrt]")
_CODE_ESCAPES = re.compile(rf"{_BACKSLASHES}u[0-9a-fA-F]{{4}}(?:\\+u[0-9a-fA-F]{{4}})*")
_ENTITY = re.compile(r"&(?:amp;)*(#?\w{1,32};)")
_VALUE = r"""\\*"[^"]*"|'[^']*'"""
# An attribute needs a value, as `a<b and c>d` is no tag.
_TAG = re.compile(rf"""</?([A-Za-z][\w:-]*)((?:\s+[\w:-]+=(?:{_VALUE}|[^\s"'<>\\]+))*)\s*\\*/?>""")
_INLINE = frozenset(["a", "b", "code", "em", "font", "i", "mark", "small", "span", "strong", "u"])
_SPACES_IN_PROSE = 7


def unmarked(text: str) -> str:
    if "\\" in text:
        text = _BLANK_ESCAPE.sub(" ", text)
        text = _CODE_ESCAPES.sub(_characters, text) if "\\" in text else text
    if "&" in text:
        text = _ENTITY.sub(lambda found: html.unescape(f"&{found[1]}"), text)
    return _TAG.sub(_in_place_of_tag, text) if "<" in text else text


def _characters(escapes: re.Match[str]) -> str:
    return bytes.fromhex(re.sub(r"[\\u]", "", escapes[0])).decode("utf-16-be", "replace")


def _in_place_of_tag(tag: re.Match[str]) -> str:
    """A page may hold a whole question in an attribute, such as its description."""
    if tag[2].count(" ") > _SPACES_IN_PROSE:
        values = re.findall(_VALUE, tag[2])
        if prose := [value for value in values if _is_prose(value)]:
            return f" {' '.join(prose)} "
    return "" if tag[1].lower() in _INLINE else " "


def _is_prose(value: str) -> bool:
    """Lists of classes and styles are mostly hyphenated."""
    return value.count(" ") >= max(_SPACES_IN_PROSE, 3 * value.count("-"))
