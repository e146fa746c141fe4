"""Tells a row that asks an item's question from one that only has something the item quotes.

Both are compared as sets of bigrams: pairs of neighbouring words.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.matching.rules import PieceGroup
from evalcache.leaks.matching.targets import Targets
from evalcache.leaks.text.hashing import hash_words
from evalcache.leaks.text.words import LONG_WORDS, SHORTEST_WORDS

# Quotations, and blocks between tags or fences. They are not the item's own sentences.
_INSERTED = re.compile(
    r'"[^"]{20,}"|\u201c[^\u201d]{20,}\u201d|(?<!\w)[\'\u2018].{20,}?[\'\u2019](?!\w)'
    r"|(?s:\[(\w+)\].*?\[/\1\]|```.*?```)"
)
_SENTENCE_END = re.compile(r"(?<=[.?!:;\]])\s+|(?<=[.?!]\$)\s+|(?<=[\u3002\uff1f])|\n")
_LETTERS_IN_PROSE = 2 / 3
# A row copies a sentence if it has the first share of its bigrams, and edits it with the second.
_COPIED, _EDITED = 0.8, 0.35

Bigrams = set[tuple[int, int]]


class _Sentences(NamedTuple):
    """The bigrams of each of an item's own sentences: no quotation, diagram, table or code."""

    prose: list[Bigrams]
    # The sentences that ask: the last question, or else the first and the last sentence.
    asking: list[Bigrams]


class QuestionCheck:
    """Compares the words of a row with the sentences of an item's question."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._cache: dict[PieceGroup, _Sentences] = {}

    def is_copy_without_block(
        self, question: PieceGroup, words: Sequence[int], *, is_distinctive: bool
    ) -> bool:
        """Return whether `words` are the item without a long block, such as its diagram.

        An item that is not distinctive fills in a template, so all its sentences must be there.
        """
        prose, asking = self._sentences_of(question)
        in_row = set(itertools.pairwise(words))
        copied = [bigrams for bigrams in prose if _share(bigrams, in_row) >= _COPIED]
        size, total = _word_count(copied), _word_count(prose)
        if not is_distinctive:
            return size == total >= SHORTEST_WORDS
        has_question = size >= LONG_WORDS and any(bigrams in copied for bigrams in asking)
        return has_question or size >= max(_COPIED * total, SHORTEST_WORDS)

    def asks_the_same(self, question: PieceGroup, words: Sequence[int]) -> bool:
        """Return whether `words` hold the sentences that ask, perhaps with edits."""
        in_row = set(itertools.pairwise(words))
        return all(
            _share(bigrams, in_row) >= _EDITED for bigrams in self._sentences_of(question).asking
        )

    def _sentences_of(self, question: PieceGroup) -> _Sentences:
        if question not in self._cache:
            text = "\n".join(self._targets.pieces.texts[piece] for piece in question)
            found = _split_sentences(_INSERTED.sub(" ", text))
            if not found.asking:
                found = _split_sentences(text)
            if not found.asking:  # Code and formulas have no sentences, so the whole text asks.
                found = _Sentences([], _as_one_sentence(text))
            self._cache[question] = found
        return self._cache[question]


def _as_one_sentence(text: str) -> list[Bigrams]:
    bigrams = set(itertools.pairwise(hash_words([text]).values.tolist()))
    return [bigrams] if bigrams else []


def _word_count(sentences: list[Bigrams]) -> int:
    return sum(len(bigrams) + 1 for bigrams in sentences)


def _share(bigrams: Bigrams, in_row: Bigrams) -> float:
    return len(bigrams & in_row) / len(bigrams)


def _split_sentences(text: str) -> _Sentences:
    sentences = [each for each in map(str.strip, _SENTENCE_END.split(text)) if _is_prose(each)]
    hashes = hash_words(sentences)
    prose, questions = [], []
    for number, sentence in enumerate(sentences):
        bigrams = set(itertools.pairwise(np.frombuffer(hashes.text(number), np.uint64).tolist()))
        if not bigrams:
            continue
        prose.append(bigrams)
        if sentence.endswith(("?", "\uff1f")):
            questions.append(bigrams)
    first_and_last = prose if len(prose) <= 2 else [prose[0], prose[-1]]
    return _Sentences(prose, questions[-1:] or first_and_last)


def _is_prose(sentence: str) -> bool:
    letters = sum(map(str.isalpha, sentence)) + sentence.count(" ")
    is_code = sentence.endswith(";") or sentence.startswith(("//", "/*"))
    return not is_code and (sentence.endswith("?") or letters >= _LETTERS_IN_PROSE * len(sentence))
