"""Tells a rewording of an eval item from a text that merely has the same topic."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evalcache.leaks.excerpts import Excerpt
from evalcache.leaks.inputs.items import Items
from evalcache.leaks.inputs.parts import Reader
from evalcache.leaks.matching.found import Leak
from evalcache.leaks.matching.training import Tally
from evalcache.leaks.paraphrase import neighbours
from evalcache.leaks.paraphrase.neighbours import Nearby, Neighbours, Passage, View
from evalcache.leaks.words import words_of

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
        named = (texts for each in items.sets for texts in items.naming(each).values())
        # A question that follows a context says little without it.
        texts = [
            "\n".join(dict.fromkeys(itertools.chain(*item.contexts, own)))
            for item, own in zip(items.parts, named, strict=True)
        ]
        self._sets = [neighbours.views_of(texts, each.items) for each in items.sets]

    def find(self, reader: Reader, tally: Tally, *, removing: bool) -> None:
        """Adds each item's likeliest paraphrase to the tally, and the rows that hold any."""
        if not (views := [view for each in self._sets for view in each]):
            return
        found, window = Neighbours(views, self._embed), neighbours.window_size(views)
        found.read(neighbours.passages(reader, tally.files, window, "embedding"))
        reworded: dict[str, int] = {}
        start = 0
        for each in self._sets:
            own = slice(start, start := start + len(each))
            judged = pairs(each, found.vectors[own], found.nearest[own])
            likely = [pair for pair in judged if pair.likelihood() > THRESHOLD]
            for item, (text, place), cosine, _ in sorted(likely, key=Pair.likelihood, reverse=True):
                reworded.setdefault(text, item)
                leak = Leak(*place, Excerpt.of(text), None, round(cosine, 3))
                tally.leaks.setdefault(("paraphrase", item), leak)
        if removing and reworded:
            files = {source.path: file for source, file in tally.files.items()}
            for text, (path, row) in neighbours.passages(reader, tally.files, window, "sorting"):
                # The model takes a text that an item only quotes for a rewording too.
                if text in reworded and row not in files[path].spared:
                    files[path].remove(row, ("paraphrase", reworded[text]))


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
