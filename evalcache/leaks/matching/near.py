"""Finds training rows that hold most of what sets an eval item apart.

A row is judged against the eval set alone. What other training rows hold plays no part, so more
copies can never mean fewer findings.
"""

import difflib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.matching.asks import Asks
from evalcache.leaks.matching.lookup import Lookup
from evalcache.leaks.matching.targets import MOST_HOLDERS, Targets, View
from evalcache.leaks.matching.texts import Texts
from evalcache.leaks.words import (
    GRAM,
    LONG_WORDS,
    SHORTEST_WORDS,
    Hashes,
    Places,
    distinct,
    grams_of,
    ranges,
)

_FEWEST_GRAMS = 4
_MOST_SHARE = 0.1
# Scattered edits break most n-grams. A row with this share of the words in whole ones is aligned.
_ALIGNED_SHARE = 0.25
_LONGEST_ALIGNED = 1000
# With a smaller share of distinctive n-grams, a text or its set fills in a template, and its
# siblings look like edits of it.
_OWN_SHARE = 2 / 3
# In running text, n-grams further apart than this are of two copies.
_WIDEST_GAP = 40
_SLACK = 32


class Candidate(NamedTuple):
    number: int
    view: View
    # Where the row has its n-grams, their share of all, and how many words they cover.
    places: Places
    share: float
    words: int
    has_most: bool
    has_an_end: bool
    has_some: bool


class Near:
    """A posting is one distinctive n-gram of one view. A view's postings lie side by side."""

    def __init__(self, targets: Targets, sets: Sequence[range]) -> None:
        self._targets, self._asks = targets, Asks(targets)
        views, (values, bounds) = targets.views, targets.symbols
        pieces = np.array([piece for view in views for piece in view.pieces], np.intp)
        sizes = np.diff(bounds)[pieces]
        counts = np.maximum(sizes - GRAM + 1, 0)
        lengths = np.array([len(view.pieces) for view in views], np.intp)
        owners = np.repeat(np.repeat(np.arange(len(views)), lengths), counts)
        grams = grams_of(values, GRAM)[ranges(bounds[pieces], counts)]
        items = np.array([view.item for view in views], np.intp)[owners]
        originals = np.array(targets.originals)[items]
        # A shared passage is compared with other passages, and not with the items that have it.
        # Its hashes are therefore set apart while the items that hold each hash are counted.
        is_shared = np.array([bool(view.sharers) for view in views], bool)[owners]
        grams += is_shared
        keep, is_own = np.zeros((2, len(grams)), bool)
        for members in sets:
            own = slice(*items.searchsorted([members.start, members.stop]))
            count = len(set(targets.originals[members.start : members.stop]))
            most = max(1, min(MOST_HOLDERS, _MOST_SHARE * count))
            keep[own] = _distinctive(grams[own], owners[own], originals[own], most)
            kept = keep[own][~is_shared[own]]
            is_own[own] = kept.sum() >= _OWN_SHARE * len(kept)
        grams -= is_shared
        self._owners, self._places = owners[keep], ranges(np.cumsum(sizes) - sizes, counts)[keep]
        self._bounds = self._owners.searchsorted(np.arange(len(views) + 1))
        covered = np.cumsum(np.append(0, _covered(self._places, self._owners)))
        self._words = np.diff(covered[self._bounds])
        totals = np.bincount(owners, minlength=len(views))
        self._is_own = np.bincount(owners, keep & is_own, len(views)) >= _OWN_SHARE * totals
        self._is_question = np.array([view.is_question for view in views], bool)
        self._starts = (np.cumsum(sizes) - sizes)[np.cumsum(lengths) - lengths]
        self._aligned: dict[int, tuple[list[int], set[int], int]] = {}
        self._lookup = Lookup(grams[keep])

    def candidates(self, texts: Texts) -> Iterator[Candidate]:
        at, postings = self._lookup.find(grams_of(texts.values, GRAM))
        order = np.argsort(self._owners[postings] * len(texts.values) + at)
        at, postings = at[order], postings[order]
        if texts.flows:
            is_apart = np.diff(at, prepend=0) > _WIDEST_GAP
        else:
            row = texts.rows.searchsorted(at, "right")
            inside = at + GRAM <= texts.rows[row]
            at, postings, is_apart = (
                at[inside],
                postings[inside],
                np.diff(row[inside], prepend=0) != 0,
            )
        if not len(at):
            return
        is_first = is_apart | (np.diff(self._owners[postings], prepend=-1) != 0)
        starts = np.append(np.flatnonzero(is_first), len(at))
        views = self._owners[postings[is_first]]
        pairs = distinct((np.cumsum(is_first) - 1) * len(self._owners) + postings)
        copy, postings = np.divmod(pairs, len(self._owners))
        held = np.bincount(copy)
        words = np.bincount(copy, _covered(self._places[postings], copy))
        low, high = self._bounds[views], self._bounds[views + 1]
        has_most = (held >= _FEWEST_GRAMS) & (2 * held > high - low)
        from_an_end = np.minimum(postings - low[copy], high[copy] - 1 - postings)
        has_an_end = (np.bincount(copy, from_an_end <= GRAM) > 0) & self._is_question[views]
        has_an_end &= held >= _FEWEST_GRAMS
        has_some = self._is_question[views] & (words >= _ALIGNED_SHARE * self._words[views])
        for n in np.flatnonzero(has_most | has_an_end | has_some).tolist():
            yield Candidate(
                int(views[n]),
                self._targets.views[views[n]],
                at[starts[n] : starts[n + 1]],
                float(held[n] / (high[n] - low[n])),
                int(words[n]),
                bool(has_most[n]),
                bool(has_an_end[n]),
                bool(has_some[n]),
            )

    def is_near(self, found: Candidate, texts: Texts) -> bool:
        if found.view.kind == "answer":
            return found.has_most and found.words >= LONG_WORDS
        if found.has_most or self._is_edited(found, texts):
            return True
        return found.has_an_end and self._asks.lacks_a_block(
            found.view.asking, self._around(found, texts), is_own=self._is_own[found.number]
        )

    def is_a_copy(self, found: Candidate, texts: Texts) -> bool:
        """Else the row may have only what the item quotes, or a short question like it."""
        if found.view.kind == "answer" or found.view.sharers or found.words < SHORTEST_WORDS:
            return False
        return self._asks.asks_the_same(found.view.asking, self._around(found, texts))

    def _around(self, found: Candidate, texts: Texts) -> list[int]:
        reach = self._targets.sizes[found.view.item] + _SLACK
        low, high = texts.around(int(found.places[0]), int(found.places[-1]), reach)
        return list(texts.values[low:high].tolist())

    def _is_edited(self, found: Candidate, texts: Texts) -> bool:
        """Whether the row has the words in order and together, all but a few."""
        if not found.has_some:
            return False
        ours, telling, allowed = self._words_of(found.number)
        span = texts.around(int(found.places[0]), int(found.places[-1]), len(ours) + allowed)
        theirs = texts.values[slice(*span)].tolist()
        if not allowed or len({ours[place] for place in telling}.difference(theirs)) > allowed:
            return False
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=len(ours) > _LONGEST_ALIGNED)
        same = matcher.get_matching_blocks()[:-1]
        kept = {a + step for a, _, size in same for step in range(size)}
        added = same[-1].b + same[-1].size - same[0].b - len(kept) if same else 0
        lost = len(ours) - len(kept)
        return len(telling - kept) <= allowed and max(lost, added) <= max(
            allowed, _edits(len(ours))
        )

    def _words_of(self, number: int) -> tuple[list[int], set[int], int]:
        """A view's words, the places of the distinctive ones, and how many may be changed."""
        if number not in self._aligned:
            pieces = self._targets.views[number].pieces
            ours = np.frombuffer(b"".join(self._targets.words[p] for p in pieces), np.uint64)
            starts = (
                self._places[self._bounds[number] : self._bounds[number + 1]] - self._starts[number]
            )
            telling = set((starts[:, None] + np.arange(GRAM)).ravel().tolist())
            allowed = _edits(len(telling)) if self._is_own[number] else 1
            is_long = self._targets.length(pieces) >= SHORTEST_WORDS
            self._aligned[number] = ours.tolist(), telling, allowed * is_long
        return self._aligned[number]


def _edits(words: int) -> int:
    return max(1, (words - GRAM) // 3)


def _covered(places: Places, owners: Places) -> Places:
    """How many words each n-gram adds to those before it."""
    added: Places = np.minimum(np.diff(places, prepend=0), GRAM)
    added[np.diff(owners, prepend=-1) != 0] = GRAM
    return added


def _distinctive(grams: Hashes, views: Places, originals: Places, most: float) -> Places:
    """Marks the first place in each view of the n-grams that few items have."""
    order = np.argsort(grams)
    is_same = np.diff(grams[order], append=~grams[order[-1:]]) == 0
    repeats = np.sort(order[is_same | np.roll(is_same, 1)])
    _, group = np.unique(grams[repeats], return_inverse=True)
    size = len(repeats) + 1
    holders = np.bincount(distinct(originals[repeats] * size + group) % size)
    _, firsts = np.unique(views[repeats] * size + group, return_index=True)
    keep = np.ones(len(grams), bool)
    keep[repeats] = False
    keep[repeats[firsts]] = holders[group[firsts]] <= most
    return keep
