"""The training texts that lie nearest to each eval item in an embedding model's space."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs.parts import Reader
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.words import words_of
from evalcache.terminal import byte_progress

KEPT = 8
_BATCH = 2048
_FEWEST_WORDS = 3
# An item this long may be a passage with a question at its end, which is then reworded alone.
_PASSAGE_WORDS = 60
_SHORTEST_WINDOW, _LONGEST_WINDOW = 24, 160
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n\s*")
_NARROW = 0.4
_UNRELATED_TEXTS = (
    "The ferry leaves the harbour at dawn.", "def add(a, b): return a + b",
    "How long should lentils simmer?", "Inflation eroded the value of their pensions.",
    "Which enzyme copies DNA?", "She scored twice in the final.",
    "Prove that the square root of 2 is irrational.", "My password no longer works.",
    "The treaty ended a war of thirty years.", "Tune the violin before the concert.",
    "A bakery sells 48 rolls a day. How many in a week?", "The court dismissed the appeal.",
)  # fmt: skip

Embed = Callable[[Sequence[str]], Any]


class View(NamedTuple):
    item: int
    text: str
    is_ending: bool


class Passage(NamedTuple):
    text: str
    # Its place as a file and a row.
    place: tuple[str, int]


class Nearby(NamedTuple):
    cosine: float
    passage: Passage
    vector: Any


def load_model(name: str) -> Embed:
    try:
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging
    except ImportError as error:
        raise EvalcacheError(
            "--paraphrase needs the extra `semantic`. Run: pip install sentence-transformers"
        ) from error
    logging.disable_progress_bar()
    try:
        model = SentenceTransformer(name)
    except Exception as error:  # The Hub's client raises its HTTP library's errors too.
        raise EvalcacheError(
            f"Cannot load the embedding model {name} ({type(error).__name__}). Name a Hub model "
            "or a folder with: --paraphrase-model MODEL"
        ) from error

    def embed(texts: Sequence[str]) -> Any:
        valid = [text.encode(errors="replace").decode() for text in texts]
        return model.encode(valid, normalize_embeddings=True, show_progress_bar=False)

    # Some models, such as E5, put all texts in a narrow cone. Without its axis, their cosines
    # spread like those of the model that the weights were fitted to.
    unrelated = embed(_UNRELATED_TEXTS)
    axis = unrelated.mean(axis=0)
    if axis @ axis < _NARROW:
        return embed

    def centred(texts: Sequence[str]) -> Any:
        vectors = embed(texts) - axis
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return centred


def views_of(texts: Sequence[str], items: Iterable[int]) -> list[View]:
    views = []
    for item in items:
        text = texts[item].strip()
        ending = text.rpartition("\n")[2]
        if len(words_of(text)) >= _FEWEST_WORDS:
            views.append(View(item, text, is_ending=False))
        is_prose = ending[:1].isupper() and len(ending.split()) > _FEWEST_WORDS
        if is_prose and len(text.split()) > max(_PASSAGE_WORDS, 2 * len(ending.split())):
            views.append(View(item, ending, is_ending=True))
    return views


def window_size(views: Sequence[View]) -> int:
    usual = statistics.median(len(view.text.split()) for view in views)
    return int(min(max(usual, _SHORTEST_WINDOW), _LONGEST_WINDOW))


def passages(
    reader: Reader, sources: Collection[Source], window: int, doing: str
) -> Iterator[Passage]:
    """Each field or message of each row, and if it is long, also its windows."""
    with byte_progress(doing, sum(source.stamp.size for source in sources)) as advance:
        for source in sources:
            done = 0
            for block in reader.blocks(source):
                parts = reader.parts(dataclasses.replace(block, overlap=b""))
                rows = done + np.repeat(np.arange(len(parts.bounds) - 1), np.diff(parts.bounds))
                for text, row in zip(parts.texts, rows.tolist(), strict=True):
                    if len(words_of(text[:200])) >= _FEWEST_WORDS and not _is_one_word(text):
                        yield from (Passage(t, (source.path, row)) for t in windows(text, window))
                done += len(parts.bounds) - 1
                advance(block.size)


def _is_one_word(text: str) -> bool:
    """As a URL or an id is."""
    return text.isascii() and not text.split(maxsplit=1)[1:]


def windows(text: str, size: int) -> Iterator[str]:
    """Whole sentences up to about that many words. Each window overlaps the last by half."""
    yield text[: 20 * _LONGEST_WINDOW].strip()
    if len(text.split()) <= 3 * size:
        return
    sentences = [
        words[start : start + size]
        for words in map(str.split, _SENTENCE_END.split(text))
        for start in range(0, len(words), size)
    ]
    ends = np.cumsum([len(words) for words in sentences])
    first = 0
    while first < len(sentences):
        before = ends[first] - len(sentences[first])
        last = int(ends.searchsorted(before + size))
        yield " ".join(word for words in sentences[first : last + 1] for word in words)
        if last >= len(sentences) - 1:
            break
        first = max(first + 1, int(ends.searchsorted(before + size // 2, "right")))


class Neighbours:
    """For each view, its nearest passages so far, each from another row and of another text."""

    def __init__(self, views: Sequence[View], embed: Embed) -> None:
        self._embed = embed
        self.vectors = embed([view.text for view in views])
        self.nearest: list[list[Nearby]] = [[] for _ in views]
        self._floors = np.full(len(views), -np.inf)

    def read(self, found: Iterable[Passage]) -> None:
        batch: dict[str, Passage] = {}
        for passage in found:
            batch.setdefault(passage.text, passage)
            if len(batch) == _BATCH:
                self._add(list(batch.values()))
                batch = {}
        if batch:
            self._add(list(batch.values()))

    def _add(self, batch: list[Passage]) -> None:
        vectors = self._embed([passage.text for passage in batch])
        cosines = self.vectors @ vectors.T
        for view in np.flatnonzero(cosines.max(axis=1) > self._floors).tolist():
            own = cosines[view]
            closer = np.flatnonzero(own > self._floors[view])
            for at in closer[np.argsort(-own[closer], kind="stable")].tolist():
                if own[at] <= self._floors[view]:
                    break
                self._offer(view, Nearby(float(own[at]), batch[at], vectors[at].copy()))

    def _offer(self, view: int, new: Nearby) -> None:
        kept = self.nearest[view]
        is_twin = [
            n.passage.text == new.passage.text or n.passage.place == new.passage.place for n in kept
        ]
        if all(new.cosine > twin.cosine + 1e-5 for twin in itertools.compress(kept, is_twin)):
            others = [each for each, twin in zip(kept, is_twin, strict=True) if not twin]
            kept[:] = sorted([*others, new], key=lambda each: -each.cosine)[:KEPT]
            self._floors[view] = kept[-1].cosine if len(kept) == KEPT else -np.inf
