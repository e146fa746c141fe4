"""Splits text into words, ignoring case, spacing, punctuation and markup.

A word is a run of letters and digits. In a script without spaces, each character is a word.
"""

import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

from evalcache.leaks.text.markup import strip_markup, strip_markup_with_offsets

# A shorter text may be a stock phrase, so it is not looked for inside longer texts.
SHORTEST_WORDS, SHORTEST_TOKENS = 8, 16
# Two texts do not share a run of this many words by chance.
LONG_WORDS = 13
# Edited copies are found by their n-grams of this many words.
NGRAM_WORDS = 5
# Scripts that are written without spaces. Each of their characters is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f"
has_unspaced_script = re.compile(f"[{_UNSPACED}]").search
_is_han = re.compile("[\u3400-\u9fff\U00020000-\U0003134f]").match
_ASCII = bytes(range(128))
_FEW_CHARACTERS = 24
SPACE = ord(" ")
# A table for `bytes.translate`. It lowers ASCII letters, and turns ASCII symbols into spaces.
WORD_BYTES = bytes(
    ord(character.lower()) if character.isalnum() else SPACE for character in _ASCII.decode()
) + bytes(range(128, 256))
_IS_IN_WORD = np.frombuffer(WORD_BYTES, np.uint8) != SPACE


class _Folding(dict[int, str]):
    """A table for `str.translate` that works out each character's plain form on first use."""

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        # Decomposed, ™ would join its word, and ≠ would leave a stray mark.
        is_symbol = unicodedata.category(chr(code))[0] in "PS"
        self[code] = " " if is_symbol else "".join(map(_fold_character, plain))
        return self[code]


def _fold_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" or "\ufe00" <= character <= "\ufe0f":  # Invisible, as a soft hyphen is.
        return ""
    if category[0] not in "LMN":
        return " "
    return f" {character} " if has_unspaced_script(character) else character


_FOLDING = _Folding({code: chr(code) for code in range(128)})


def fold_unicode(text: str) -> str:
    """Return the text with each non-ASCII character in its plain, caseless form.

    Non-ASCII symbols become spaces. ASCII is left for `WORD_BYTES` to translate.
    """
    others = text.encode(errors="surrogatepass").translate(None, _ASCII)
    kinds = set(others.decode(errors="surrogatepass"))
    if len(kinds) > _FEW_CHARACTERS:
        return text.translate(_FOLDING)
    # Most such text has only a few kinds of quote and dash, and `translate` is slow for it.
    for character in kinds:
        text = text.replace(character, _FOLDING[ord(character)])
    return text


def split_words(text: str) -> list[str]:
    """Return the words of a text, in the form in which they are compared."""
    return fold_unicode(strip_markup(text)).encode().translate(WORD_BYTES).decode().split()


class WordOffsets:
    """The offsets at which each word of a text starts and ends, in the text as it was given."""

    def __init__(self, text: str) -> None:
        self.text = text
        plain, origins = strip_markup_with_offsets(text)
        in_word = _IS_IN_WORD.take(_code_points(f" {fold_unicode(plain)} "), mode="clip")
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        if not plain.isascii():  # One character may fold to several, or to none.
            codes, sizes = _code_points(plain), np.ones(len(plain), np.intp)
            sizes[codes > 127] = [len(_FOLDING[code]) for code in codes[codes > 127].tolist()]
            unfolded = np.repeat(np.arange(len(plain)), sizes)
            edges[::2], edges[1::2] = unfolded[edges[::2]], unfolded[edges[1::2] - 1] + 1
        # A gap runs from each even entry to the next, and a word from each odd one.
        self._edges: list[int] = [0, *origins[edges].tolist(), len(text)]
        self.starts, self.ends = self._edges[1:-1:2], self._edges[2::2]

    def gaps(self, first: int = 0, last: int | None = None) -> list[str]:
        """Return the text before, between and after the words `first` up to `last`.

        A line break stands for either end of the text.
        """
        edges = self._edges[2 * first : None if last is None else 2 * last + 2]
        gaps = [self.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        if first == 0:
            gaps[0] = "\n" + gaps[0]
        if last is None or last >= len(self.starts):
            gaps[-1] += "\n"
        return gaps


def _code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")


def length_in_words(text: str) -> float:
    """Return the length of a text in words, on a scale that suits every script.

    A character of a script without spaces says less than an English word, so it counts as less.
    """
    words = split_words(text)
    if not has_unspaced_script(text):
        return len(words)
    return sum(map(_word_weight, words))


def _word_weight(word: str) -> float:
    if _is_han(word):
        return 0.7
    return 0.35 if has_unspaced_script(word) else 1
