"""Tells a rewording of an eval item from a text that merely has the same topic.

A logistic regression scores each item against its nearest training passages.
"""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.leaks.inputs.eval_sets import EvalItems
from evalcache.leaks.inputs.training_texts import TrainingReader
from evalcache.leaks.matching.corpus import CorpusResult
from evalcache.leaks.matching.scan_result import Cause, Leak
from evalcache.leaks.paraphrase import neighbours
from evalcache.leaks.paraphrase.neighbours import NearestPassages, Neighbour, Passage, Query
from evalcache.leaks.text.excerpts import Excerpt
from evalcache.leaks.text.words import split_words

# The regression's weight for each feature that `candidate_pairs` computes.
# `make bench ONLY=paraphrase` fits them again, and cross-validates them.
WEIGHTS = {
    "bias": -8.18, "cosine": 0.21, "over_crowd": 12.4, "over_rival": 6.92, "of_item": 0.9,
    "of_passage": 4.3, "shared_words": 1.7, "same_numbers": 1.27, "other_numbers": -3.74,
    "is_ending": 0.35,
}  # fmt: skip
# A pair with a higher likelihood is reported.
THRESHOLD = 0.5
# Only this many of an item's nearest passages are scored.
_MAX_CANDIDATES = 4
_LOWEST_COSINE = 0.4
# Words are compared by this many first letters, as a crude stemming.
_STEM_LETTERS = 5
# The cosine of unrelated texts, where there are too few texts to measure it.
_UNRELATED_COSINE = 0.35
# Two items with this cosine are repeats of each other.
_REPEAT_COSINE = 0.98
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_NUMBER_WORDS = {
    "two": "2", "twice": "2", "double": "2", "three": "3", "thrice": "3", "triple": "3",
    "four": "4", "five": "5", "six": "6", "seven": "7", "eight": "8", "nine": "9", "ten": "10",
    "eleven": "11", "twelve": "12", "fifteen": "15", "twenty": "20",
}  # fmt: skip


class Pair(NamedTuple):
    """An eval item and a nearby training passage, with the features that the regression reads."""

    item: int
    passage: Passage
    cosine: float
    features: dict[str, float]

    def likelihood(self, weights: Mapping[str, float] = WEIGHTS) -> float:
        """Return the estimated probability that the passage rewords the item."""
        return 1 / (1 + math.exp(-sum(weights[name] * x for name, x in self.features.items())))


class ParaphraseSearch:
    """The search for rewordings. Each eval set is scored by itself, from one embedding pass."""

    def __init__(self, items: EvalItems, model: str) -> None:
        self._embed = neighbours.load_model(model)
        named = (texts for each in items.sets for texts in items.identifying_texts(each).values())
        # A question that follows a context says little without it.
        texts = [
            "\n".join(dict.fromkeys(itertools.chain(*item.contexts, own)))
            for item, own in zip(items.text_items, named, strict=True)
        ]
        self._sets = [neighbours.queries_for(texts, each.items) for each in items.sets]

    def find(self, reader: TrainingReader, corpus_result: CorpusResult, *, removing: bool) -> None:
        """Add each item's likeliest rewording to `corpus_result`.

        With `removing`, the training data is read again to mark every row that has one.
        """
        if not (queries := [query for each in self._sets for query in each]):
            return
        found, window = NearestPassages(queries, self._embed), neighbours.window_size(queries)
        found.read(neighbours.passages(reader, corpus_result.files, window, "embedding"))
        reworded: dict[str, int] = {}
        start = 0
        for each in self._sets:
            own = slice(start, start + len(each))
            start = own.stop
            candidates = candidate_pairs(each, found.vectors[own], found.nearest[own])
            likely = [pair for pair in candidates if pair.likelihood() > THRESHOLD]
            for item, (text, place), cosine, _ in sorted(likely, key=Pair.likelihood, reverse=True):
                reworded.setdefault(text, item)
                leak = Leak(*place, Excerpt.of(text), None, round(cosine, 3))
                corpus_result.leaks.setdefault(Cause("paraphrase", item), leak)
        if removing and reworded:
            files = {source.path: file for source, file in corpus_result.files.items()}
            passages = neighbours.passages(reader, corpus_result.files, window, "sorting")
            for text, (path, row) in passages:
                # The model takes a text that an item only quotes for a rewording too.
                if text in reworded and row not in files[path].kept_with_warning:
                    files[path].remove(row, Cause("paraphrase", reworded[text]))


def candidate_pairs(
    queries: Sequence[Query], vectors: Any, nearest: Sequence[list[Neighbour]]
) -> Iterator[Pair]:
    """Yield each of one eval set's queries with its nearest passages, and their features.

    `vectors` and `nearest` have an entry for each query. Besides the cosine, the features are:

    - `over_crowd`: how much nearer the passage is than the query's more distant neighbours.
    - `over_rival`: how much nearer it is to this item than to any other item.
    - `of_item`, `of_passage`, `shared_words`: the rare words that the two share, as a share of each
      text's and as an amount.
    - `same_numbers`, `other_numbers`: the numbers that both have, and that only one has.
    - `is_ending`: whether the query is only the item's closing question.
    """
    texts = {query.text for query in queries}
    texts |= {each.passage.text for nearby in nearest for each in nearby}
    words = {text: split_words(text) for text in texts}
    stems = {text: {word[:_STEM_LETTERS] for word in each} for text, each in words.items()}
    numbers = {text: _numbers_in(text, each) for text, each in words.items()}
    counts = Counter(stem for each in stems.values() for stem in each)
    owners = np.array([query.item for query in queries])

    def rarity(some: set[str]) -> float:
        """Sum the stems' weights: near 0 for one in every text, and 1 for one in just one."""
        scale = math.log(len(texts) + 1)
        return math.fsum(1 - math.log(counts[stem]) / scale for stem in some)

    for query, own, nearby in zip(queries, vectors, nearest, strict=True):
        candidates = [each for each in nearby[:_MAX_CANDIDATES] if each.cosine > _LOWEST_COSINE]
        if not candidates:
            continue
        # The crowd leaves out the three nearest, as an item may have been reworded more than once.
        cosines = [each.cosine for each in nearby] + [_UNRELATED_COSINE] * neighbours.NEAREST_COUNT
        crowd = cosines[3 : neighbours.NEAREST_COUNT]
        to_queries = vectors @ np.stack([own, *(each.vector for each in candidates)], axis=1)
        # An item's repeats are no rivals for a passage.
        is_rival = (owners != query.item) & (to_queries[:, 0] < _REPEAT_COSINE)
        rivals = to_queries[is_rival, 1:].max(axis=0, initial=_UNRELATED_COSINE).tolist()
        for (cosine, passage, _), rival in zip(candidates, rivals, strict=True):
            a, b = query.text, passage.text
            shared = rarity(stems[a] & stems[b])
            both, either = numbers[a] & numbers[b], numbers[a] | numbers[b]
            features = {
                "bias": 1,
                "cosine": cosine,
                "over_crowd": cosine - statistics.fmean(crowd),
                "over_rival": cosine - rival,
                "of_item": shared / max(rarity(stems[a]), 1),
                "of_passage": shared / max(rarity(stems[b]), 1),
                "shared_words": math.log1p(shared),
                "same_numbers": len(both) / (len(either) + 1),
                "other_numbers": len(either - both) / (len(either) + 1),
                "is_ending": float(query.is_ending),
            }
            yield Pair(query.item, passage, cosine, features)


def _numbers_in(text: str, words: list[str]) -> set[str]:
    digits = {number.replace(",", "").removesuffix(".00") for number in _NUMBER.findall(text)}
    return digits | {_NUMBER_WORDS[word] for word in words if word in _NUMBER_WORDS}
