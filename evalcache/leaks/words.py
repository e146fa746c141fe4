"""Text as an array with one number for each word, whatever its case, spacing and punctuation."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from evalcache.leaks.markup import traced, unmarked

Hashes = NDArray[np.uint64]
Places = NDArray[np.intp]

# Shorter texts are stock phrases, and are not looked for inside longer ones.
SHORTEST_WORDS, SHORTEST_TOKENS = 8, 16
# A run of this many words is not shared by chance. Edited copies are found by shorter ones.
LONG_WORDS, GRAM = 13, 5
# Scripts that are written without spaces. Each of their characters is a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003134f"
has_unspaced = re.compile(f"[{_UNSPACED}]").search
_is_han = re.compile("[\u3400-\u9fff\U00020000-\U0003134f]").match
_ASCII = bytes(range(128))
_FEW_CHARACTERS = 24
_FOLDED_AT_ONCE = 2000
_SPACE = ord(" ")
_BYTES = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalnum() else _SPACE
    for byte in range(256)
)
_IS_IN_WORD = np.frombuffer(_BYTES, np.uint8) != _SPACE
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
_ODD = np.uint64(0x9E3779B97F4A7C15)


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        # Decomposed, ™ would join its word, and ≠ would leave a stray mark.
        is_symbol = unicodedata.category(chr(code))[0] in "PS"
        self[code] = " " if is_symbol else "".join(map(_character, plain))
        return self[code]


def _character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf" or "\ufe00" <= character <= "\ufe0f":  # Invisible, as a soft hyphen is.
        return ""
    if category[0] not in "LMN":
        return " "
    return f" {character} " if has_unspaced(character) else character


_FOLDING = _Folding({code: chr(code) for code in range(128)})


class Symbols(NamedTuple):
    """Texts end to end, as words or as tokens."""

    values: NDArray[np.unsignedinteger]
    # Text n is values[bounds[n] : bounds[n + 1]].
    bounds: Places

    def only(self, numbers: Sequence[int]) -> "Symbols":
        starts, sizes = self.bounds.take(numbers), np.diff(self.bounds).take(numbers)
        return Symbols(self.values[ranges(starts, sizes)], np.append(0, np.cumsum(sizes)))

    def texts(self) -> list[bytes]:
        data, bounds = self.values.tobytes(), (self.bounds * self.values.itemsize).tolist()
        return [data[start:end] for start, end in itertools.pairwise(bounds)]

    def text(self, number: int) -> bytes:
        return self.values[self.bounds[number] : self.bounds[number + 1]].tobytes()


def folded(text: str) -> str:
    """Most text that is not ASCII has only a few quotes and dashes, and replacing is quickest."""
    others = text.encode(errors="surrogatepass").translate(None, _ASCII)
    kinds = set(others.decode(errors="surrogatepass"))
    if len(kinds) > _FEW_CHARACTERS:
        return text.translate(_FOLDING)
    for character in kinds:
        text = text.replace(character, _FOLDING[ord(character)])
    return text


def words_of(text: str) -> list[str]:
    return folded(unmarked(text)).encode().translate(_BYTES).decode().split()


class Located:
    """Where each word of a text starts and ends, in the text as it was given."""

    def __init__(self, text: str) -> None:
        self.text = text
        plain, origins = traced(text)
        in_word = _IS_IN_WORD.take(_code_points(f" {folded(plain)} "), mode="clip")
        edges = np.flatnonzero(in_word[1:] != in_word[:-1])
        if not plain.isascii():  # One character may fold to several, or to none.
            codes, sizes = _code_points(plain), np.ones(len(plain), np.intp)
            sizes[codes > 127] = [len(_FOLDING[code]) for code in codes[codes > 127].tolist()]
            unfolded = np.repeat(np.arange(len(plain)), sizes)
            edges[::2], edges[1::2] = unfolded[edges[::2]], unfolded[edges[1::2] - 1] + 1
        # A gap runs from each even place of this to the next.
        self._edges: list[int] = [0, *origins[edges].tolist(), len(text)]
        self.starts, self.ends = self._edges[1:-1:2], self._edges[2::2]

    def gaps(self, first: int = 0, last: int | None = None) -> list[str]:
        """What stands before, between and after the words of this slice.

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
    """Where each character is a word to us, it takes more of them to say as much."""
    words = words_of(text)
    if not has_unspaced(text):
        return len(words)
    return sum(0.7 if _is_han(w) else 0.35 if has_unspaced(w) else 1 for w in words)


def _encoded(texts: Sequence[str]) -> list[bytes]:
    plain = [unmarked(t) if "<" in t or "&" in t or "\\" in t else t for t in texts]
    others = [text.replace("\0", " ") for text in itertools.filterfalse(str.isascii, plain)]
    # A call costs more than a short text does, so those are folded together.
    step = max(1, _FOLDED_AT_ONCE * len(others) // (sum(map(len, others)) + 1))
    groups = ("\0".join(others[start : start + step]) for start in range(0, len(others), step))
    done = itertools.chain.from_iterable(folded(group).encode().split(b"\0") for group in groups)
    return [text.encode() if text.isascii() else next(done) for text in plain]


def to_symbols(texts: Sequence[str]) -> Symbols:
    encoded = _encoded(texts)
    data = b" ".join([b"", *encoded, b" " * 8]).translate(_BYTES)
    in_word = np.frombuffer(data, np.uint8) != _SPACE
    edges = np.flatnonzero(in_word[1:] != in_word[:-1])
    starts, sizes = edges[::2] + 1, edges[1::2] - edges[::2]

    eight_bytes_at = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    values = eight_bytes_at[starts]
    values &= _MASKS.take(sizes, mode="clip")
    mixed(values)
    long = np.flatnonzero(sizes > 8)
    ends = eight_bytes_at[starts[long] + sizes[long] - 8]
    values[long] = mixed(mixed(values[long] + sizes[long].astype(np.uint64)) ^ ends)
    for number in long[sizes[long] > 16].tolist():
        word = data[starts[number] : starts[number] + sizes[number]]
        values[number] = int.from_bytes(blake3(word).digest(8), "little")

    offsets = np.cumsum(np.fromiter(map(len, encoded), np.intp, len(encoded)) + 1)
    return Symbols(values, np.concatenate([[0], np.searchsorted(starts, offsets)]))


def mixed(values: Hashes) -> Hashes:
    """Spreads each bit over all, in place. Different values stay different."""
    values *= _ODD
    values ^= values >> np.uint64(32)
    return values


def combined(columns: Sequence[NDArray[np.integer]]) -> Hashes:
    """One hash for each row of these columns. Its top bits are the best."""
    result = columns[0].astype(np.uint64, copy=False) * _ODD
    for column in columns[1:]:
        result += column.astype(np.uint64, copy=False)
        result *= _ODD
    return result


def grams_of(values: Hashes, size: int) -> Hashes:
    """A hash of that many words from each place on."""
    count = max(len(values) - size + 1, 0)
    return combined([values[step : step + count] for step in range(size)])


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """In order. `numpy.unique` hashes integers, which takes several times as long."""
    ordered: NDArray[Any] = np.sort(values)
    return ordered.compress(np.diff(ordered, prepend=~ordered[:1]) != 0)


def ranges(starts: Places, sizes: Places) -> Places:
    """All the numbers of these ranges, end to end."""
    ends = np.cumsum(sizes)
    places: Places = np.repeat(starts - ends + sizes, sizes)
    return places + np.arange(len(places))
