"""Finds the question in a prompt, by removing the few-shot examples and instructions.

They are recognised by what most prompts of a set have in common. A *label* opens a line of a
template, such as "Question:" or "(B)". The *cue* is the label that ends a prompt, such as
"Answer:".
"""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from evalcache.leaks.inputs.item import Item
from evalcache.leaks.text.words import SHORTEST_WORDS, length_in_words

# The label of an option, such as "B." or "(b)".
_OPTION = r"\(?[A-Z][.)]|\([a-z]\)"
_LABEL = re.compile(
    rf"^[ \t#*]*({_OPTION}|[^\W\d][\w ]{{0,24}}[:\uff1a])(?:[ \t]+|$|(?<=\uff1a))", re.M
)
_BLANK_LINES = re.compile(r"\n[ \t]*\n\s*")
_SENTENCE_GAP = re.compile(r"((?<=[.?!:])[ \t]+|\s*\n\s*)")
_FEWEST_FOR_TEMPLATE = 4
# A label is part of the template if this share of the prompts has it.
_TEMPLATE_SHARE = 0.8
# Instructions of up to this many words are only labels.
_LABEL_WORDS = 2.5


def strip_templates(items: list[Item]) -> list[Item]:
    """Return the items with their questions freed from the set's examples and instructions."""
    places = [n for n, item in enumerate(items) if len(item.question) == 1]
    prompts = [items[n].question[0] for n in places]
    if len(set(prompts)) < _FEWEST_FOR_TEMPLATE:
        return items
    asked = _without_examples(prompts)
    stripped = _without_instructions(asked)
    items = list(items)
    for n, prompt, last, bare in zip(places, prompts, asked, stripped, strict=True):
        if bare != prompt and _stands_alone(bare, last):
            items[n] = dataclasses.replace(items[n], question=[bare], with_instructions=last)
        elif last != prompt:
            items[n] = dataclasses.replace(items[n], question=[last])
    return items


def _stands_alone(bare: str, instructed: str) -> bool:
    """Return whether a question can be searched for without its instructions.

    A short text needs them, unless it ends in "?" and they are only labels such as "Q:" and "A:".
    """
    length = length_in_words(bare)
    is_labelled = (
        bare.rstrip().endswith(("?", "\uff1f"))
        and length_in_words(instructed) <= length + _LABEL_WORDS
    )
    return length >= SHORTEST_WORDS or is_labelled


def split_prompts(prompts: Sequence[str]) -> Iterator[Item]:
    """Split the prompts that a harness built for one task back into items, at their labels."""
    asked = _without_examples(prompts)
    has_cue = asked != list(prompts)
    bare = _without_instructions(asked) if len(set(asked)) > 1 else asked
    counts = Counter(label for text in asked for label in set(_LABEL.findall(text)))
    labels = {label for label, count in counts.items() if count >= _TEMPLATE_SHARE * len(asked)}
    parts = [
        _split(text or whole, labels, has_cue) for text, whole in zip(bare, asked, strict=True)
    ]
    distinct_parts = {(tuple(texts), tuple(options)) for texts, options in parts}
    prompts_with = Counter(text for texts, _ in distinct_parts for text in set(texts))
    for (texts, options), whole in zip(parts, asked, strict=True):
        *before, question = texts or [whole]
        # Before a question that is enough by itself, a text that recurs is an example.
        if prompts_with[question] == 1 and length_in_words(question) >= SHORTEST_WORDS:
            before = [text for text in before if prompts_with[text] == 1]
        yield Item([question], [before] if before else [], options, with_instructions=whole)


def _split(prompt: str, labels: set[str], has_cue: bool) -> tuple[list[str], list[str]]:
    """Return a prompt's texts and its options.

    With no cue and no labels, only blank lines separate the examples, so it is split at those.
    """
    has_options = any(re.fullmatch(_OPTION, label) for label in labels)
    starts = [
        found
        for found in _LABEL.finditer(prompt)
        if found[1] in labels or (has_options and re.fullmatch(_OPTION, found[1]))
    ]
    ends = [found.start() for found in starts] + [len(prompt)]
    texts = [prompt[: ends[0]]]
    options: list[str] = []
    for found, end in zip(starts, ends[1:], strict=True):
        text = prompt[found.end() : end]
        if has_options and re.fullmatch(_OPTION, found[1]):
            options.append(text)
        else:
            texts.append(text)
    if not (has_cue or starts):
        texts = _BLANK_LINES.split(prompt)
    return [t.strip() for t in texts if t.strip()], [o.strip() for o in options if o.strip()]


def _without_examples(prompts: Sequence[str]) -> list[str]:
    """Cut the few-shot examples off each prompt. Each example has the cue before its answer."""
    endings = Counter(prompt.rstrip().rpartition("\n")[2] for prompt in prompts)
    [(line, count)] = endings.most_common(1) or [("", 0)]
    # A line that differs between prompts, such as "Output: 5", is an item's own.
    cue = _opening_label(line)
    is_open = count > max(len(prompts) / 2, 1) or (len(prompts) == 1 and line.endswith(cue))
    if not (cue and is_open) or re.fullmatch(_OPTION, cue):
        return list(prompts)
    # For each prompt, the paragraphs from its last example's answer on.
    tails = {}
    for prompt in prompts:
        starts = [found.start() for found in _LABEL.finditer(prompt) if found[1] == cue]
        if len(starts) < 2:
            continue
        if breaks := list(_BLANK_LINES.finditer(prompt, starts[-2], starts[-1])):
            tails[prompt] = [prompt[found.end() :] for found in breaks]
    # An answer may have paragraphs too, so a label that opens most questions is the better mark.
    openers = Counter(
        label for each in tails.values() for label in dict.fromkeys(map(_opening_label, each))
    )
    usual = {label for label, count in openers.items() if count >= _TEMPLATE_SHARE * len(tails)} - {
        "",
        cue,
    }

    def last_question(prompt: str) -> str:
        if prompt not in tails:
            return prompt
        for tail in tails[prompt]:
            if _opening_label(tail) in usual and _is_reused(tail, prompt):
                return tail
        return tails[prompt][0]

    return list(map(last_question, prompts))


def _opening_label(text: str) -> str:
    return found[1] if (found := _LABEL.match(text)) else ""


def _is_reused(tail: str, prompt: str) -> bool:
    """Return whether the label that opens a prompt's tail also occurs before it."""
    return _opening_label(tail) in prompt[: -len(tail)]


def _without_instructions(prompts: Sequence[str]) -> list[str]:
    """Remove the opening and closing sentences that most of the prompts share."""
    distinct = list(dict.fromkeys(prompts))
    sample = [
        _SENTENCE_GAP.split(prompt.strip()) for prompt in distinct[:: len(distinct) // 200 + 1]
    ]
    start = "".join(_common_start(sample))
    end = "".join(reversed(_common_start([parts[::-1] for parts in sample])))
    if not (start or end):
        return list(prompts)
    return [prompt.strip().removeprefix(start).removesuffix(end) for prompt in prompts]


def _common_start(prompts: list[list[str]]) -> list[str]:
    """Return the sentences, each with the space after it, that most of these begin with."""
    common: list[str] = []
    left = prompts
    for place in itertools.count(0, 2):
        counts = Counter((parts[place], parts[place + 1]) for parts in left if parts[place + 1 :])
        [(pair, count)] = counts.most_common(1) or [(("", ""), 0)]
        if count <= max(len(prompts) / 2, 1):
            break
        common += pair
        left = [parts for parts in left if tuple(parts[place : place + 2]) == pair]
    return common
