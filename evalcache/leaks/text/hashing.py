"""Turns words and n-grams into arrays of 64-bit hashes, so that NumPy can do the searching."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from evalcache.leaks.text.markup import strip_markup
from evalcache.leaks.text.words import SPACE, WORD_BYTES, fold_unicode

# An array of 64-bit hashes.
Hashes = NDArray[np.uint64]
# An array of positions in another array.
Indices = NDArray[np.intp]
_FOLDED_AT_ONCE = 2000
# Entry n keeps the first n bytes of a little-endian number.
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)
# Multiplying by an odd number loses no bits. This one is 2**64 over the golden ratio.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Sequences(NamedTuple):
    """Many texts in one flat array, as word hashes or as token ids."""

    values: NDArray[np.unsignedinteger]
    # Text n is values[bounds[n] : bounds[n + 1]].
    bounds: Indices

    def select(self, numbers: Sequence[int]) -> "Sequences":
        """Return only the texts with these numbers, in this order."""
        starts, sizes = self.bounds.take(numbers), np.diff(self.bounds).take(numbers)
        return Sequences(self.values[concat_ranges(starts, sizes)], np.append(0, np.cumsum(sizes)))

    def texts(self) -> list[bytes]:
        """Return each text's values as bytes, which can be compared and used as keys."""
        data, bounds = self.values.tobytes(), (self.bounds * self.values.itemsize).tolist()
        return [data[start:end] for start, end in itertools.pairwise(bounds)]

    def text(self, number: int) -> bytes:
        """Return one text's values as bytes."""
        return self.values[self.bounds[number] : self.bounds[number + 1]].tobytes()


def hash_words(texts: Sequence[str]) -> Sequences:
    """Hash each word of these texts. The words are those that `split_words` gives."""
    encoded = _folded_bytes(texts)
    data = b" ".join([b"", *encoded, b" " * 8]).translate(WORD_BYTES)
    in_word = np.frombuffer(data, np.uint8) != SPACE
    edges = np.flatnonzero(in_word[1:] != in_word[:-1])
    starts, sizes = edges[::2] + 1, edges[1::2] - edges[::2]

    # A word is hashed by its first 8 bytes, and if it is longer by its length and last 8 too.
    # Only the rare words of over 16 bytes need a loop in Python.
    eight_bytes_at = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    values = eight_bytes_at[starts]
    values &= _MASKS.take(sizes, mode="clip")
    mix_in_place(values)
    long = np.flatnonzero(sizes > 8)
    ends = eight_bytes_at[starts[long] + sizes[long] - 8]
    values[long] = mix_in_place(mix_in_place(values[long] + sizes[long].astype(np.uint64)) ^ ends)
    for number in long[sizes[long] > 16].tolist():
        word = data[starts[number] : starts[number] + sizes[number]]
        values[number] = int.from_bytes(blake3(word).digest(8), "little")

    offsets = np.cumsum(np.fromiter(map(len, encoded), np.intp, len(encoded)) + 1)
    return Sequences(values, np.concatenate([[0], np.searchsorted(starts, offsets)]))


def _folded_bytes(texts: Sequence[str]) -> list[bytes]:
    """Return each text as UTF-8, without markup and with its non-ASCII characters folded."""
    plain = [strip_markup(t) if "<" in t or "&" in t or "\\" in t else t for t in texts]
    others = [text.replace("\0", " ") for text in itertools.filterfalse(str.isascii, plain)]
    # For a short text the call to `fold_unicode` costs the most, so those are folded together.
    step = max(1, _FOLDED_AT_ONCE * len(others) // (sum(map(len, others)) + 1))
    groups = ("\0".join(others[start : start + step]) for start in range(0, len(others), step))
    done = itertools.chain.from_iterable(
        fold_unicode(group).encode().split(b"\0") for group in groups
    )
    return [text.encode() if text.isascii() else next(done) for text in plain]


def mix_in_place(values: Hashes) -> Hashes:
    """Spread each value's bits over the whole value, in place. Different values stay different."""
    values *= _MULTIPLIER
    values ^= values >> np.uint64(32)
    return values


def combine_hashes(columns: Sequence[NDArray[np.integer]]) -> Hashes:
    """Return one hash for each row of these columns. Its top bits are the best mixed."""
    result = columns[0].astype(np.uint64, copy=False) * _MULTIPLIER
    for column in columns[1:]:
        result += column.astype(np.uint64, copy=False)
        result *= _MULTIPLIER
    return result


def ngram_hashes(values: Hashes, size: int) -> Hashes:
    """Return the hash of each run of `size` consecutive values."""
    count = max(len(values) - size + 1, 0)
    return combine_hashes([values[step : step + count] for step in range(size)])


def sorted_unique(values: NDArray[Any]) -> NDArray[Any]:
    """Return the distinct integers in order. `numpy.unique` takes several times as long."""
    ordered: NDArray[Any] = np.sort(values)
    return ordered.compress(np.diff(ordered, prepend=~ordered[:1]) != 0)


def concat_ranges(starts: Indices, sizes: Indices) -> Indices:
    """Return `range(start, start + size)` for each start and size, joined into one array."""
    ends = np.cumsum(sizes)
    places: Indices = np.repeat(starts - ends + sizes, sizes)
    return places + np.arange(len(places))
