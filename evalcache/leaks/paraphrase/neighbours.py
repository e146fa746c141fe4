"""Finds the training passages that lie nearest to each eval item in an embedding space."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.errors import EvalcacheError
from evalcache.leaks.inputs.sources import Source
from evalcache.leaks.inputs.training_texts import TrainingReader
from evalcache.leaks.text.words import split_words
from evalcache.terminal import byte_progress

# This many nearest passages are kept for each query.
NEAREST_COUNT = 8
_BATCH = 2048
_FEWEST_WORDS = 3
# An item this long may be a passage with a question at its end, which is then reworded alone.
_PASSAGE_WORDS = 60
_SHORTEST_WINDOW, _LONGEST_WINDOW = 24, 160
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n\s*")
# If the mean vector of unrelated texts has this squared length, the model's vectors are centred.
_NARROW_CONE = 0.4
_UNRELATED_TEXTS = (
    "The ferry leaves the harbour at dawn.", "def add(a, b): return a + b",
    "How long should lentils simmer?", "Inflation eroded the value of their pensions.",
    "Which enzyme copies DNA?", "She scored twice in the final.",
    "Prove that the square root of 2 is irrational.", "My password no longer works.",
    "The treaty ended a war of thirty years.", "Tune the violin before the concert.",
    "A bakery sells 48 rolls a day. How many in a week?", "The court dismissed the appeal.",
)  # fmt: skip

# A function that returns a unit vector for each text.
Embed = Callable[[Sequence[str]], Any]


class Query(NamedTuple):
    """A text to find neighbours for: an eval item, or only its closing question (`is_ending`)."""

    item: int
    text: str
    is_ending: bool


class Passage(NamedTuple):
    """A field, a message or a window of sentences from a training row."""

    text: str
    # The path of its file, and the number of its row.
    place: tuple[str, int]


class Neighbour(NamedTuple):
    """A passage near a query, with their cosine and the passage's embedding."""

    cosine: float
    passage: Passage
    vector: Any


def load_model(name: str) -> Embed:
    """Load a sentence-transformers model by its Hub name or folder."""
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
    if axis @ axis < _NARROW_CONE:
        return embed

    def centred(texts: Sequence[str]) -> Any:
        vectors = embed(texts) - axis
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return centred


def queries_for(texts: Sequence[str], items: Iterable[int]) -> list[Query]:
    """Return the queries for these items. `texts` is indexed by item number."""
    queries = []
    for item in items:
        text = texts[item].strip()
        ending = text.rpartition("\n")[2]
        if len(split_words(text)) >= _FEWEST_WORDS:
            queries.append(Query(item, text, is_ending=False))
        is_prose = ending[:1].isupper() and len(ending.split()) > _FEWEST_WORDS
        if is_prose and len(text.split()) > max(_PASSAGE_WORDS, 2 * len(ending.split())):
            queries.append(Query(item, ending, is_ending=True))
    return queries


def window_size(queries: Sequence[Query]) -> int:
    """Return the words per window of training text: the queries' median length, within limits."""
    usual = statistics.median(len(query.text.split()) for query in queries)
    return int(min(max(usual, _SHORTEST_WINDOW), _LONGEST_WINDOW))


def passages(
    reader: TrainingReader, sources: Collection[Source], window: int, activity: str
) -> Iterator[Passage]:
    """Yield each field or message of each training row, and the windows of the long ones.

    `activity` labels the progress bar.
    """
    with byte_progress(activity, sum(source.stamp.size for source in sources)) as advance:
        for source in sources:
            done = 0
            for block in reader.blocks(source):
                row_texts = reader.row_texts(dataclasses.replace(block, overlap=b""))
                rows = done + np.repeat(
                    np.arange(len(row_texts.bounds) - 1), np.diff(row_texts.bounds)
                )
                for text, row in zip(row_texts.texts, rows.tolist(), strict=True):
                    if len(split_words(text[:200])) >= _FEWEST_WORDS and not _is_one_word(text):
                        yield from (Passage(t, (source.path, row)) for t in windows(text, window))
                done += len(row_texts.bounds) - 1
                advance(block.size)


def _is_one_word(text: str) -> bool:
    """Return whether the text has no spaces, like a URL or an id."""
    return text.isascii() and not text.split(maxsplit=1)[1:]


def windows(text: str, size: int) -> Iterator[str]:
    """Yield the start of the text and, if it is long, windows of about `size` words.

    A window is made of whole sentences, and overlaps the one before by half.
    """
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


class NearestPassages:
    """Keeps each query's nearest passages, of which no two have the same row or text."""

    def __init__(self, queries: Sequence[Query], embed: Embed) -> None:
        self._embed = embed
        self.vectors = embed([query.text for query in queries])
        self.nearest: list[list[Neighbour]] = [[] for _ in queries]
        # For each query, the cosine that a passage must beat to be kept.
        self._floors = np.full(len(queries), -np.inf)

    def read(self, found: Iterable[Passage]) -> None:
        """Embed these passages in batches, and update `nearest`."""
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
        for query in np.flatnonzero(cosines.max(axis=1) > self._floors).tolist():
            own = cosines[query]
            closer = np.flatnonzero(own > self._floors[query])
            for at in closer[np.argsort(-own[closer], kind="stable")].tolist():
                if own[at] <= self._floors[query]:
                    break
                self._offer(query, Neighbour(float(own[at]), batch[at], vectors[at].copy()))

    def _offer(self, query: int, new: Neighbour) -> None:
        """Keep a neighbour, unless one with the same row or text is at least as near."""
        kept = self.nearest[query]
        is_repeat = [
            n.passage.text == new.passage.text or n.passage.place == new.passage.place for n in kept
        ]
        if all(new.cosine > repeat.cosine + 1e-5 for repeat in itertools.compress(kept, is_repeat)):
            others = [each for each, repeat in zip(kept, is_repeat, strict=True) if not repeat]
            kept[:] = sorted([*others, new], key=lambda each: -each.cosine)[:NEAREST_COUNT]
            self._floors[query] = kept[-1].cosine if len(kept) == NEAREST_COUNT else -np.inf
