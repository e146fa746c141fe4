"""Finds the training rows that share distinctive n-grams with an eval item.

An n-gram is *distinctive* if few other items of the set have it. The rows are only candidates, and
`near` decides which of them are edited copies.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.matching.block_words import BlockWords
from evalcache.leaks.matching.hash_index import HashIndex
from evalcache.leaks.matching.rules import MAX_SHARING_ITEMS, NearTarget
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.text.hashing import Hashes, Indices, concat_ranges, ngram_hashes, sorted_unique
from evalcache.leaks.text.words import NGRAM_WORDS

_FEWEST_GRAMS = 4
# An n-gram is not distinctive if more than this share of a set's items have it.
_MOST_SHARE = 0.1
# Scattered edits break most n-grams. So a row whose matching n-grams cover this share of the words
# is aligned with the item, word by word.
_ALIGNED_SHARE = 0.25
# With a smaller share of distinctive n-grams, a text or its set fills in a template, and its
# siblings look like edits of it.
_DISTINCTIVE_SHARE = 2 / 3
# In running text, n-grams further apart than this belong to separate copies.
_WIDEST_GAP = 40


class Candidate(NamedTuple):
    """A row, or a stretch of running text, that shares some n-grams with a near target."""

    target_number: int
    target: NearTarget
    # Where the row has the target's distinctive n-grams, their share of all, and how many words
    # they cover.
    places: Indices
    share: float
    words: int
    # The row has over half of those n-grams.
    has_most: bool
    # It has the start or the end of a question, so it may be a copy without a long block.
    has_an_end: bool
    # It has enough of a question to be worth aligning word by word.
    has_some: bool


class NgramIndex:
    """The distinctive n-grams of all near targets, which are the searchable texts of the items.

    A *posting* is one distinctive n-gram of one target. A target's postings lie side by side.
    """

    def __init__(self, targets: Targets, sets: Sequence[range]) -> None:
        near_targets = self._near_targets = targets.near_targets
        values, bounds = targets.pieces.hashes
        # These arrays have an entry for each piece, and from `owners` on for each n-gram.
        pieces = np.array([piece for target in near_targets for piece in target.pieces], np.intp)
        sizes = np.diff(bounds)[pieces]
        counts = np.maximum(sizes - NGRAM_WORDS + 1, 0)
        lengths = np.array([len(target.pieces) for target in near_targets], np.intp)
        owners = np.repeat(np.repeat(np.arange(len(near_targets)), lengths), counts)
        grams = ngram_hashes(values, NGRAM_WORDS)[concat_ranges(bounds[pieces], counts)]
        items = np.array([target.item for target in near_targets], np.intp)[owners]
        originals = np.array(targets.originals)[items]
        # A shared passage is compared with other passages, and not with the items that have it.
        # Its hashes are therefore set apart while the items that hold each hash are counted.
        is_shared = np.array([bool(target.sharers) for target in near_targets], bool)[owners]
        grams += is_shared
        keep, set_is_distinctive = np.zeros((2, len(grams)), bool)
        for members in sets:
            own = slice(*items.searchsorted([members.start, members.stop]))
            count = len(set(targets.originals[members.start : members.stop]))
            most = max(1, min(MAX_SHARING_ITEMS, _MOST_SHARE * count))
            keep[own] = _distinctive_mask(grams[own], owners[own], originals[own], most)
            kept = keep[own][~is_shared[own]]
            set_is_distinctive[own] = kept.sum() >= _DISTINCTIVE_SHARE * len(kept)
        grams -= is_shared

        # For each posting: its target, and its position among the words of all targets.
        self._owners = owners[keep]
        self._places = concat_ranges(np.cumsum(sizes) - sizes, counts)[keep]
        # For each target: where its postings start, how many words they cover, whether most of its
        # n-grams are distinctive, whether it is a question, and where its words start.
        self._bounds = self._owners.searchsorted(np.arange(len(near_targets) + 1))
        covered = np.cumsum(np.append(0, _words_added(self._places, self._owners)))
        self._covered_words = np.diff(covered[self._bounds])
        totals = np.bincount(owners, minlength=len(near_targets))
        distinctive = np.bincount(owners, keep & set_is_distinctive, len(near_targets))
        self._is_distinctive = distinctive >= _DISTINCTIVE_SHARE * totals
        self._is_question = np.array([target.is_question for target in near_targets], bool)
        self._starts = (np.cumsum(sizes) - sizes)[np.cumsum(lengths) - lengths]
        self._index = HashIndex(grams[keep])

    def candidates(self, texts: BlockWords) -> Iterator[Candidate]:
        """Yield each row of a block, with each target of which it has enough n-grams to check."""
        at, postings = self._index.find(ngram_hashes(texts.values, NGRAM_WORDS))
        order = np.argsort(self._owners[postings] * len(texts.values) + at)
        at, postings = at[order], postings[order]
        if texts.is_running_text:
            is_apart = np.diff(at, prepend=0) > _WIDEST_GAP
        else:
            row = texts.row_starts.searchsorted(at, "right")
            inside = at + NGRAM_WORDS <= texts.row_starts[row]
            at, postings = at[inside], postings[inside]
            is_apart = np.diff(row[inside], prepend=0) != 0
        if not len(at):
            return

        # The hits of one target in one row form a group. From here on, each group is scored.
        is_first = is_apart | (np.diff(self._owners[postings], prepend=-1) != 0)
        starts = np.append(np.flatnonzero(is_first), len(at))
        numbers = self._owners[postings[is_first]]
        pairs = sorted_unique((np.cumsum(is_first) - 1) * len(self._owners) + postings)
        group, postings = np.divmod(pairs, len(self._owners))
        hits = np.bincount(group)
        words = np.bincount(group, _words_added(self._places[postings], group))
        low, high = self._bounds[numbers], self._bounds[numbers + 1]
        has_most = (hits >= _FEWEST_GRAMS) & (2 * hits > high - low)
        from_an_end = np.minimum(postings - low[group], high[group] - 1 - postings)
        is_question = self._is_question[numbers]
        hits_at_an_end = np.bincount(group, from_an_end <= NGRAM_WORDS)
        has_an_end = is_question & (hits_at_an_end > 0) & (hits >= _FEWEST_GRAMS)
        has_some = is_question & (words >= _ALIGNED_SHARE * self._covered_words[numbers])
        for n in np.flatnonzero(has_most | has_an_end | has_some).tolist():
            yield Candidate(
                target_number=int(numbers[n]),
                target=self._near_targets[numbers[n]],
                places=at[starts[n] : starts[n + 1]],
                share=float(hits[n] / (high[n] - low[n])),
                words=int(words[n]),
                has_most=bool(has_most[n]),
                has_an_end=bool(has_an_end[n]),
                has_some=bool(has_some[n]),
            )

    def distinctive_words(self, number: int) -> set[int]:
        """Return the indices of the words of a target that its distinctive n-grams cover."""
        places = self._places[self._bounds[number] : self._bounds[number + 1]]
        starts = places - self._starts[number]
        return set((starts[:, None] + np.arange(NGRAM_WORDS)).ravel().tolist())

    def is_distinctive(self, number: int) -> bool:
        """Return whether most n-grams of a target and of its set are distinctive."""
        return bool(self._is_distinctive[number])


def _words_added(places: Indices, owners: Indices) -> Indices:
    """Return how many words each n-gram adds to those that its owner's earlier n-grams cover."""
    added: Indices = np.minimum(np.diff(places, prepend=0), NGRAM_WORDS)
    added[np.diff(owners, prepend=-1) != 0] = NGRAM_WORDS
    return added


def _distinctive_mask(grams: Hashes, owners: Indices, originals: Indices, most: float) -> Indices:
    """Return a mask of the n-grams that at most `most` items have, each once per target."""
    order = np.argsort(grams)
    is_same = np.diff(grams[order], append=~grams[order[-1:]]) == 0
    repeats = np.sort(order[is_same | np.roll(is_same, 1)])
    _, group = np.unique(grams[repeats], return_inverse=True)
    # Two numbers are packed into one, in order to find the distinct pairs.
    size = len(repeats) + 1
    item_counts = np.bincount(sorted_unique(originals[repeats] * size + group) % size)
    _, firsts = np.unique(owners[repeats] * size + group, return_index=True)
    keep = np.ones(len(grams), bool)
    keep[repeats] = False
    keep[repeats[firsts]] = item_counts[group[firsts]] <= most
    return keep
