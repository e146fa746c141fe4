"""Finds the passages that several questions of a set share.

The search for edited copies ignores what many items have, as that is usually a template. A shared
passage is the exception, so it is found here and searched for by itself.
"""

import dataclasses
import itertools
import re
from collections import defaultdict

from evalcache.leaks.inputs.layout import Item
from evalcache.leaks.words import LONG_WORDS, length_in_words

# Outside a context field, shared text is an instruction if it is shorter or has more questions.
_FEWEST_WORDS, _MOST_QUESTIONS = 25, 50
_SENTENCE_END = re.compile("[.?!:\n\u3002\uff01\uff1a\uff1f]")

Passage = tuple[str, ...]


def with_passages(items: list[Item]) -> list[Item]:
    keys = [tuple(item.posed) for item in items]
    # Repeats of one item share nothing.
    distinct = dict(zip(keys, items, strict=True))
    found: dict[tuple[str, ...], list[Passage]] = defaultdict(list)
    posed = list(distinct)
    for passage, holders in _shared(list(distinct.values())).items():
        for number in holders:
            found[posed[number]].append(passage)
    return [
        dataclasses.replace(item, passages=found[key]) if key in found else item
        for key, item in zip(keys, items, strict=True)
    ]


def _shared(items: list[Item]) -> dict[Passage, list[int]]:
    """Each passage, with the numbers of the items that have it."""
    contexts: dict[Passage, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        for context in item.contexts:
            contexts[tuple(context)].append(number)
    passages = {c: own for c, own in contexts.items() if own[1:] and _length(c) >= LONG_WORDS}

    sentences: dict[str, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        own = (context for context in item.contexts if tuple(context) not in passages)
        text = "\n".join(itertools.chain([item.framed], item.question, *own, *item.others))
        for sentence in dict.fromkeys(map(str.strip, _SENTENCE_END.split(text))):
            sentences[sentence].append(number)
    # The sentences that just the same items have are one passage.
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    most = min(_MOST_QUESTIONS, len(items) / 2)
    for sentence, holders in sentences.items():
        if 1 < len(holders) <= most:
            together[tuple(holders)].append(sentence)
    for numbers, texts in together.items():
        if _length(tuple(texts)) >= _FEWEST_WORDS:
            passages[tuple(texts)] = list(numbers)
    return passages


def _length(passage: Passage) -> float:
    return length_in_words(" ".join(passage))
