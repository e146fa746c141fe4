"""Tells a row that asks an item's question from one that only has something the item quotes."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks.matching.targets import Group, Targets
from evalcache.leaks.words import LONG_WORDS, SHORTEST_WORDS, to_symbols

# Quotations, and blocks between tags or fences.
_INSERTED = re.compile(
    r'"[^"]{20,}"|\u201c[^\u201d]{20,}\u201d|(?<!\w)[\'\u2018].{20,}?[\'\u2019](?!\w)'
    r"|(?s:\[(\w+)\].*?\[/\1\]|```.*?```)"
)
_SENTENCE_END = re.compile(r"(?<=[.?!:;\]])\s+|(?<=[.?!]\$)\s+|(?<=[\u3002\uff1f])|\n")
_LETTERS_IN_PROSE = 2 / 3
# The shares of its pairs of words that a row has of a sentence which it copies, or which it edits.
_COPIED, _EDITED = 0.8, 0.35

Pairs = set[tuple[int, int]]


class _Sentences(NamedTuple):
    """The pairs of words in what an item says itself: no quotation, diagram, table or code."""

    prose: list[Pairs]
    # Its last question, or else its first and last sentence.
    asking: list[Pairs]


class Asks:
    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._known: dict[Group, _Sentences] = {}

    def lacks_a_block(self, question: Group, words: Sequence[int], *, is_own: bool) -> bool:
        """Whether these words, though they are not most of an item, are the item without a part."""
        prose, asking = self._of(question)
        held = set(itertools.pairwise(words))
        copied = [pairs for pairs in prose if _share(pairs, held) >= _COPIED]
        size, total = (sum(len(pairs) + 1 for pairs in each) for each in (copied, prose))
        if not is_own:
            return size == total >= SHORTEST_WORDS
        has_question = size >= LONG_WORDS and any(pairs in copied for pairs in asking)
        return has_question or size >= max(_COPIED * total, SHORTEST_WORDS)

    def asks_the_same(self, question: Group, words: Sequence[int]) -> bool:
        held = set(itertools.pairwise(words))
        return all(_share(pairs, held) >= _EDITED for pairs in self._of(question).asking)

    def _of(self, question: Group) -> _Sentences:
        if question not in self._known:
            text = "\n".join(self._targets.texts[piece] for piece in question)
            found = _sentences(_INSERTED.sub(" ", text))
            found = found if found.asking else _sentences(text)
            # Code and formulas have no sentences, so all of such a text is what asks.
            self._known[question] = found if found.asking else _Sentences([], _whole(text))
        return self._known[question]


def _whole(text: str) -> list[Pairs]:
    pairs = set(itertools.pairwise(to_symbols([text]).values.tolist()))
    return [pairs] if pairs else []


def _share(pairs: Pairs, held: Pairs) -> float:
    return len(pairs & held) / len(pairs)


def _sentences(text: str) -> _Sentences:
    sentences = [each for each in map(str.strip, _SENTENCE_END.split(text)) if _is_prose(each)]
    symbols = to_symbols(sentences)
    prose, questions = [], []
    for number, sentence in enumerate(sentences):
        if pairs := set(
            itertools.pairwise(np.frombuffer(symbols.text(number), np.uint64).tolist())
        ):
            prose.append(pairs)
            questions += [pairs] * sentence.endswith(("?", "\uff1f"))
    return _Sentences(prose, questions[-1:] or prose[:1] + prose[1:][-1:])


def _is_prose(sentence: str) -> bool:
    letters = sum(map(str.isalpha, sentence)) + sentence.count(" ")
    is_code = sentence.endswith(";") or sentence.startswith(("//", "/*"))
    return not is_code and (sentence.endswith("?") or letters >= _LETTERS_IN_PROSE * len(sentence))
