"""Finds edited copies: training rows that hold most of what sets an eval item apart.

A row is judged against the eval set alone. What other training rows hold plays no part, so more
copies can never mean fewer findings.
"""

import difflib
from collections.abc import Sequence
from typing import NamedTuple

from evalcache.leaks.matching.block_words import BlockWords
from evalcache.leaks.matching.ngram_index import Candidate, NgramIndex
from evalcache.leaks.matching.question_check import QuestionCheck
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.text.words import LONG_WORDS, NGRAM_WORDS, SHORTEST_WORDS

# Beyond this many words, difflib may skip the commonest ones, or it would be too slow.
_LONGEST_ALIGNED = 1000
# A copy may be this many words longer than its item.
_SLACK = 32


class _EditBudget(NamedTuple):
    """A target's words, the indices of the distinctive ones, and how many of those may change."""

    words: list[int]
    distinctive: set[int]
    allowed: int


class NearMatcher:
    """Judges the rows that `index.candidates` finds. `sets` has each eval set's item numbers."""

    def __init__(self, targets: Targets, sets: Sequence[range]) -> None:
        self.index = NgramIndex(targets, sets)
        self._targets = targets
        self._questions = QuestionCheck(targets)
        self._budgets: dict[int, _EditBudget] = {}

    def is_near(self, candidate: Candidate, texts: BlockWords) -> bool:
        """Return whether a candidate is close enough to be reported."""
        if candidate.target.kind == "answer":
            return candidate.has_most and candidate.words >= LONG_WORDS
        if candidate.has_most or self._is_edited(candidate, texts):
            return True
        return candidate.has_an_end and self._questions.is_copy_without_block(
            candidate.target.question,
            self._words_around(candidate, texts),
            is_distinctive=self.index.is_distinctive(candidate.target_number),
        )

    def is_copy(self, candidate: Candidate, texts: BlockWords) -> bool:
        """Return whether a reported row asks the item's question, and so should be removed.

        Otherwise the row may have only what the item quotes, or a short question like it.
        """
        target = candidate.target
        if target.kind == "answer" or target.sharers or candidate.words < SHORTEST_WORDS:
            return False
        return self._questions.asks_the_same(target.question, self._words_around(candidate, texts))

    def _words_around(
        self, candidate: Candidate, texts: BlockWords, reach: int | None = None
    ) -> list[int]:
        """Return the row's words near the shared n-grams. By default, the whole item would fit."""
        if reach is None:
            reach = self._targets.sizes[candidate.target.item] + _SLACK
        low, high = texts.around(int(candidate.places[0]), int(candidate.places[-1]), reach)
        return list(texts.values[low:high].tolist())

    def _is_edited(self, candidate: Candidate, texts: BlockWords) -> bool:
        """Return whether the row has the target's words in order and together, all but a few."""
        if not candidate.has_some:
            return False
        item_words, distinctive, allowed = self._edit_budget(candidate.target_number)
        if not allowed:
            return False
        row_words = self._words_around(candidate, texts, len(item_words) + allowed)
        # Aligning is slow, so first count the distinctive words that the row lacks altogether.
        if len({item_words[n] for n in distinctive}.difference(row_words)) > allowed:
            return False
        matcher = difflib.SequenceMatcher(
            None, item_words, row_words, autojunk=len(item_words) > _LONGEST_ALIGNED
        )
        same = matcher.get_matching_blocks()[:-1]
        kept = {a + step for a, _, size in same for step in range(size)}
        added = same[-1].b + same[-1].size - same[0].b - len(kept) if same else 0
        lost = len(item_words) - len(kept)
        most_changes = max(allowed, _allowed_edits(len(item_words)))
        return len(distinctive - kept) <= allowed and max(lost, added) <= most_changes

    def _edit_budget(self, number: int) -> _EditBudget:
        if number not in self._budgets:
            table, pieces = self._targets.pieces, self._targets.near_targets[number].pieces
            distinctive = self.index.distinctive_words(number)
            if table.length(pieces) < SHORTEST_WORDS:
                allowed = 0
            elif self.index.is_distinctive(number):
                allowed = _allowed_edits(len(distinctive))
            else:  # Items that fill in one template would pass for edits of each other.
                allowed = 1
            self._budgets[number] = _EditBudget(table.word_hashes(pieces), distinctive, allowed)
        return self._budgets[number]


def _allowed_edits(words: int) -> int:
    return max(1, (words - NGRAM_WORDS) // 3)
