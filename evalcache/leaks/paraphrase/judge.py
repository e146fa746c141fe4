"""Tells a rewording of an eval item from a text that merely has the same topic."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.leaks.inputs.items import Items
from evalcache.leaks.matching.scan import Job
from evalcache.leaks.matching.training import Leak
from evalcache.leaks.paraphrase import neighbours
from evalcache.leaks.paraphrase.neighbours import Nearby, Neighbours, Passage, View
from evalcache.leaks.words import excerpt, words_of

# A logistic regression. `make bench ONLY=paraphrase` fits it again, and cross-validates it.
WEIGHTS = {
    "bias": -8.18, "cosine": 0.21, "over_crowd": 12.4, "over_rival": 6.92, "of_item": 0.9,
    "of_passage": 4.3, "shared_words": 1.7, "same_numbers": 1.27, "other_numbers": -3.74,
    "is_ending": 0.35,
}  # fmt: skip
THRESHOLD = 0.5
_JUDGED = 4
_LOWEST_COSINE = 0.4
_STEM = 5
# The cosine of unrelated texts, where there are too few texts to measure it.
_UNRELATED = 0.35
_SAME = 0.98
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_NUMBER_WORDS = {
    "two": "2", "twice": "2", "double": "2", "three": "3", "thrice": "3", "triple": "3",
    "four": "4", "five": "5", "six": "6", "seven": "7", "eight": "8", "nine": "9", "ten": "10",
    "eleven": "11", "twelve": "12", "fifteen": "15", "twenty": "20",
}  # fmt: skip


class Pair(NamedTuple):
    item: int
    passage: Passage
    cosine: float
    features: dict[str, float]

    def likelihood(self, weights: Mapping[str, float] = WEIGHTS) -> float:
        return 1 / (1 + math.exp(-sum(weights[name] * x for name, x in self.features.items())))


class Paraphrases:
    """Each eval set is judged by itself, against one pass over the training data."""

    def __init__(self, items: Items, model: str) -> None:
        self._embed = neighbours.load_model(model)
        self._sets = [neighbours.views_of(items.texts, each.items) for each in items.sets]
        self._reworded: set[str] = set()
        self._window = 0

    def rows_in(self, job: Job) -> set[int]:
        """The rows of a block that hold a text which `find` has judged a paraphrase."""
        found = neighbours.passages([job], self._window) if self._reworded else ()
        return {passage.place[1] for passage in found if passage.text in self._reworded}

    def find(self, jobs: Iterable[Job]) -> Iterator[tuple[int, Leak]]:
        """Every pair that is judged a paraphrase, an item's likeliest first."""
        if not (views := [view for each in self._sets for view in each]):
            return
        found = Neighbours(views, self._embed)
        self._window = neighbours.window_size(views)
        found.read(neighbours.passages(jobs, self._window))
        start = 0
        for each in self._sets:
            own = slice(start, start := start + len(each))
            judged = pairs(each, found.vectors[own], found.nearest[own])
            likely = [pair for pair in judged if pair.likelihood() > THRESHOLD]
            for pair in sorted(likely, key=Pair.likelihood, reverse=True):
                self._reworded.add(pair.passage.text)
                evidence = excerpt(pair.passage.text)
                yield pair.item, Leak(*pair.passage.place, evidence, None, round(pair.cosine, 3))


def pairs(views: Sequence[View], vectors: Any, nearest: Sequence[list[Nearby]]) -> Iterator[Pair]:
    texts = {view.text for view in views} | {n.passage.text for kept in nearest for n in kept}
    words = {text: words_of(text) for text in texts}
    stems = {text: {word[:_STEM] for word in each} for text, each in words.items()}
    numbers = {text: _numbers(text, each) for text, each in words.items()}
    counts = Counter(stem for each in stems.values() for stem in each)
    owners = np.array([view.item for view in views])

    def rarity(some: set[str]) -> float:
        """From 0 for a word of every text, to 1 for a word of just one."""
        scale = math.log(len(texts) + 1)
        return math.fsum(1 - math.log(counts[stem]) / scale for stem in some)

    for view, own, kept in zip(views, vectors, nearest, strict=True):
        if not (judged := [each for each in kept[:_JUDGED] if each.cosine > _LOWEST_COSINE]):
            continue
        # Not the very nearest: an item may have been reworded more than once.
        crowd = ([each.cosine for each in kept] + [_UNRELATED] * neighbours.KEPT)[
            3 : neighbours.KEPT
        ]
        to_views = vectors @ np.stack([own, *(each.vector for each in judged)], axis=1)
        # An item's repeats are no rivals for a passage.
        is_rival = (owners != view.item) & (to_views[:, 0] < _SAME)
        rivals = to_views[is_rival, 1:].max(axis=0, initial=_UNRELATED).tolist()
        for (cosine, passage, _), rival in zip(judged, rivals, strict=True):
            a, b = view.text, passage.text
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
                "is_ending": float(view.is_ending),
            }
            yield Pair(view.item, passage, cosine, features)


def _numbers(text: str, words: list[str]) -> set[str]:
    digits = {number.replace(",", "").removesuffix(".00") for number in _NUMBER.findall(text)}
    return digits | {_NUMBER_WORDS[word] for word in words if word in _NUMBER_WORDS}
