"""Finds the passages that several questions of a set share.

The search for edited copies ignores what many items have, as that is usually a template. A shared
passage is the exception, so it is found here and searched for by itself.
"""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from evalcache.leaks.inputs.item import Item
from evalcache.leaks.text.words import LONG_WORDS, length_in_words

# Outside a context field, shared text is an instruction if it is shorter or has more questions.
_FEWEST_WORDS, _MOST_QUESTIONS = 25, 50
_SENTENCE_ENDS = ".?!:\u3002\uff01\uff1a\uff1f"

Passage = tuple[str, ...]
# For each passage, the numbers of the items that have it.
ItemsByPassage = dict[Passage, list[int]]


def with_passages(items: list[Item]) -> list[Item]:
    """Return the items of one set, each with the `passages` that it shares with others."""
    # Repeats of one item share nothing.
    distinct = {tuple(item.prompt): item for item in items}
    prompts, members = list(distinct), list(distinct.values())
    contexts = _shared_contexts(members)
    found: dict[tuple[str, ...], list[Passage]] = defaultdict(list)
    for passage, items_with in (contexts | _shared_sentences(members, contexts)).items():
        for number in items_with:
            found[prompts[number]].append(passage)
    if not found:
        return items
    return [dataclasses.replace(item, passages=found[tuple(item.prompt)]) for item in items]


def _shared_contexts(items: list[Item]) -> ItemsByPassage:
    """Return the long context fields that more than one item has."""
    items_with: ItemsByPassage = defaultdict(list)
    for number, item in enumerate(items):
        for context in item.contexts:
            items_with[tuple(context)].append(number)
    return {c: own for c, own in items_with.items() if len(own) > 1 and _length(c) >= LONG_WORDS}


def _shared_sentences(items: list[Item], known: ItemsByPassage) -> ItemsByPassage:
    """Return passages outside the `known` ones: sentences that exactly the same items have."""
    sentences = [_sentences(item, known) for item in items]
    counts = Counter(itertools.chain.from_iterable(sentences))
    most = min(_MOST_QUESTIONS, len(items) / 2)
    items_with: dict[str, list[int]] = {s: [] for s, count in counts.items() if 1 < count <= most}
    if items_with:
        for number, own in enumerate(sentences):
            for sentence in items_with.keys() & own:
                items_with[sentence].append(number)
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for sentence, numbers in items_with.items():
        together[tuple(numbers)].append(sentence)
    return {
        tuple(texts): list(numbers)
        for numbers, texts in together.items()
        if _length(texts) >= _FEWEST_WORDS
    }


def _sentences(item: Item, known: ItemsByPassage) -> Collection[str]:
    """Return an item's distinct sentences, other than those of the `known` passages."""
    texts = [item.with_instructions, *item.question]
    for group in (*item.contexts, *item.others):
        if tuple(group) not in known:
            texts += group
    text = "\n".join(texts)
    for end in _SENTENCE_ENDS:  # This is several times as quick as a regular expression.
        text = text.replace(end, "\n")
    return dict.fromkeys(map(str.strip, text.split("\n")))


def _length(texts: Iterable[str]) -> float:
    return length_in_words(" ".join(texts))
